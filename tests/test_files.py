"""Data files as people save them, model files, and the command line."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import qformula as qf
from qformula.cli import main

REFERENCE = Path(__file__).parent / "reference"
CLEAN = "id,arm,dose,ok\n007,None,1.5,TRUE\n010,drug a,,FALSE\n011,,-0.25,TRUE\n"
EXPECTED = pd.DataFrame(
    {
        "id": ["007", "010", "011"],
        "arm": ["None", "drug a", None],
        "dose": [1.5, np.nan, -0.25],
        "ok": [True, False, True],
    }
)


def read(tmp_path, text, **options):
    (tmp_path / "data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return qf.read_data(tmp_path / "data.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",,", ",NA,"),
        CLEAN.replace(",,", ",.,"),
        CLEAN.replace("1.5", '"1,5"').replace("-0.25", '"-0,25"'),
        "Trial 12, final export\n\n" + CLEAN.replace("\n", "\n,,,\n") + "\n\n",
        "Trial 12,,,\nExported,2 May,,\n" + CLEAN,
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("TRUE", "true").replace("FALSE", "False"),
    ],
)
def test_forms_of_one_file(tmp_path, text):
    pd.testing.assert_frame_equal(read(tmp_path, text), EXPECTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "Source: clinic\n", r"Line 5 has 1 cells, but the header \(line 1\) has 4"),
        (CLEAN.replace("1.5", "1,5"), "Line 2 has 5 cells"),
        (CLEAN.replace("ok", "arm"), "repeats 'arm'"),
        ("a;b\n1,234;1\n12;0\n", "'1,234' could be a decimal or thousands"),
        ("a,b\n", "at least one row"),
        ("", "at least one row"),
        ("dur\xe9e,b\n1,2\n".encode("cp1252"), "not utf-8 text"),
    ],
)
def test_files_that_are_refused(tmp_path, text, message):
    with pytest.raises(qf.DataError, match=message):
        read(tmp_path, text)


def test_options_settle_what_is_ambiguous(tmp_path):
    text = "dur\xe9e;b\n1,234;-99\n12;0\n".encode("cp1252")
    found = read(tmp_path, text, decimal=",", encoding="cp1252", missing=["-99"])
    pd.testing.assert_frame_equal(found, pd.DataFrame({"dur\xe9e": [1.234, 12], "b": [np.nan, 0]}))


MODEL = """
estimator = "soft-threshold"
rng = 1

[[stage]]
formula = "~ X1 * A1"
treatment = "A1"

[[stage]]
[[stage.branch]]
formula = "Y ~ X1 * A1 + X2 * A2"
treatment = "A2"
eligible = "R == 1"

[[stage.branch]]
formula = "Y ~ X1 * A1 + X2 * A2"
treatment = "A2"
eligible = "R == 0"
options = ["augment", "intensify", "switch"]
"""
DATA = str(REFERENCE / "sim_feasible_sets.csv")


def test_the_command_prints_the_summary(tmp_path):
    (tmp_path / "model.toml").write_text(MODEL)
    command = [sys.executable, "-m", "qformula", "fit", DATA, "--model", tmp_path / "model.toml"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    second = [qf.Stage("Y ~ X1 * A1 + X2 * A2", "A2", eligible=f"R == {r}") for r in (1, 0)]
    stages = [qf.Stage("~ X1 * A1", "A1"), second]
    fit = qf.qlearn(stages, pd.read_csv(DATA), estimator="soft-threshold", rng=1)
    assert printed == f"{fit.summary()}\n"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (MODEL.replace("estimator", "estimater"), "Did you mean 'estimator'?"),
        (MODEL.replace("eligible", "Eligible"), "Stage 2: Unknown key 'Eligible'"),
        (MODEL + "n_boot = 200\n", "Move it above the first [[stage]]"),
        (MODEL.replace('treatment = "A1"', ""), "Stage 1: The stage has no treatment"),
        (MODEL.replace('"A1"', "A1"), "not valid TOML"),
        (MODEL.replace('"A1"', "1"), "treatment must be a column's name"),
        (MODEL.replace('"R == 1"', "true"), "Write formulas and conditions as text"),
        ('[stage]\nformula = "Y ~ A1"\ntreatment = "A1"', "double brackets"),
        (None, "cannot be opened"),
    ],
)
def test_a_mistake_gets_a_message_and_exit_code_one(tmp_path, capsys, model, message):
    if model is not None:
        (tmp_path / "model.toml").write_text(model)
    assert main(["fit", DATA, "--model", str(tmp_path / "model.toml")]) == 1
    assert message in capsys.readouterr().err


def test_a_header_in_another_letter_case_gives_the_same_summary(tmp_path, capsys):
    (tmp_path / "model.toml").write_text(MODEL)
    pd.read_csv(DATA).rename(columns=str.lower).to_csv(tmp_path / "lower.csv", index=False)
    printed = []
    for data in (DATA, str(tmp_path / "lower.csv")):
        assert main(["fit", data, "--model", str(tmp_path / "model.toml")]) == 0
        printed.append(capsys.readouterr())
    assert printed[0].out == printed[1].out
    assert "reading the column 'x1' as 'X1'" in printed[1].err
