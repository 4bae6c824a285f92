"""statsmodels spellings against patsy, R's missing values, and text that must never run."""

from pathlib import Path

import numpy as np
import pandas as pd
import patsy
import pytest
from numpy.testing import assert_allclose

import qformula as qf

DATA = pd.read_csv(Path(__file__).parent / "reference" / "formula_cases.csv").astype(
    dict.fromkeys(("arm", "sex"), object)
)
PLAIN = DATA.drop(columns=["C", "I", "Q"])  # patsy would take these for its functions
GRADES = ["low", "mid", "high"]
nan = np.nan


@pytest.mark.parametrize(
    "terms",
    [
        "C(arm) * x",
        "C(arm, Treatment('drug')) * x",
        "C(arm, Treatment(reference='placebo'))",
        "C(site, Treatment(10))",
        "C(arm, Treatment(-1))",
        "C(arm, levels=['placebo', 'drug', 'combo'])",
        "C(arm, Sum) + C(site, Helmert)",
        "C(arm, Poly) + C(site, Diff())",
        "Q('pain score') * A + np.log(Q('baseline.bmi'))",
        "center(x) * A + standardize(z)",
        "I(x ** 2) + np.power(z, 3) + np.sqrt(age) + np.abs(z)",
        "np.where(x > 3, z, 0) + np.maximum(x - 3, 0)",
        "I((x > 3) & (z > 0)) + I(~smoker)",
        "I((A == 1).astype(int)) * x + smoker.astype(float)",
        "I(age % 10) + I(age // 10 * 2) + I(2 * age % 7)",
        "(x + z + sex) ** 2",
        "bs(x, df=5, degree=2) + bs(z, knots=[0], include_intercept=True) - 1",
        "cr(x, df=4, constraints='center') + cc(z, df=3, constraints='center')",
        "te(cr(x, df=3), cr(z, df=3), constraints='center')",
    ],
)
def test_patsy_agrees(terms):
    theirs, basis = patsy.dmatrix(terms, PLAIN), qf.Basis(f"~ {terms}", DATA)
    new = DATA.iloc[[7, 3, 50]]
    for ours, expected in (
        (basis.matrix(DATA), theirs),
        (
            basis.matrix(new),
            patsy.build_design_matrices([theirs.design_info], PLAIN.loc[new.index])[0],
        ),
    ):
        # The same columns, in whatever order.
        assert_allclose(np.sort(ours, axis=1), np.sort(expected, axis=1), atol=1e-9)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("x > 1 & y > 1", [0, 0, nan, 0]),
        ("x > 1 | y > 1", [nan, 1, 1, nan]),
        ("!x > 1", [1, 0, nan, nan]),
        ("-x^2", [-1, -4, nan, nan]),
        ("2^-x", [0.5, 0.25, nan, nan]),
        ("x %in% c(2, NA)", [0, 1, 1, 1]),
        ("x %in% 1:2", [1, 1, 0, 0]),
        ("-x %% 3", [2, 1, nan, nan]),
        ("ifelse(x > 1, log(x - 1), y)", [nan, 0, nan, nan]),
        ("ifelse(x > 1, NA, 3)", [3, nan, nan, nan]),
        ("pmax(x, y, na.rm = TRUE)", [1, 2, 5, 0]),
        ("x - mean(x)", [-0.5, 0.5, nan, nan]),
        ("x - x.mean() + np.std(x)", [0, 1, nan, nan]),
        ("g == 'b'", [0, 1, nan, nan]),
        ("ifelse(g == 'a', 'lo', 'hi') == 'hi'", [0, 1, nan, nan]),
        ("as.numeric(code)", [10, 9, 10, nan]),
        ("as.numeric(factor(code))", [1, 2, 1, nan]),
        ("code == 9", [0, 1, 0, nan]),
        ("small * small", [4900, 900, 0, 1]),
        ("cut(x, c(1, 1.5, 2), include.lowest = TRUE, labels = FALSE)", [1, 2, nan, nan]),
        ("grade >= 'mid'", [0, 1, 1, 0]),
    ],
)
def test_expressions_follow_r(expression, expected):
    data = pd.DataFrame({
        "x": [1, 2, nan, nan], "y": [nan, 0, 5, 0], "g": ["a", "b", None, " "],
        "code": ["10", "9", "10", None], "small": np.int8([70, 30, 0, 1]),
        "grade": pd.Categorical([*GRADES, "low"], GRADES, ordered=True),
    })  # fmt: skip
    assert_allclose(qf.Basis(f"{expression} ~ 1", data).response(data), expected)


def test_a_written_intercept_may_be_crossed():
    assert list(qf.Basis("~ (1 + x) * A", DATA).matrix(DATA)) == ["Intercept", "x", "A", "x:A"]


def test_bases_are_labelled_frames():
    basis = qf.Basis("y ~ x + sex + A + A:(z + sex) + I(age * A)", DATA, treatment="A")
    new = DATA.drop(columns=["A", "y"]).iloc[[5, 0]]
    main, tailoring = basis.bases(new)
    assert list(main) == ["Intercept", "x", "sex[T.M]"]
    assert list(tailoring) == ["Intercept", "age", "z", "sex[T.M]"]
    assert list(main.index) == list(tailoring.index) == [5, 0]
    assert_allclose(tailoring, np.column_stack([[1, 1], new["age"], new["z"], new["sex"] == "M"]))


def test_a_centred_treatment_keeps_its_effect():
    fits = [
        qf.qlearn(qf.Stage(f"y ~ x * {a}", "trt"), DATA)
        for a in ("trt", "I(trt - np.mean(trt))", "scale(trt)")
    ]
    for fit in fits[1:]:
        assert_allclose(fit.predict(DATA[:1]), fits[0].predict(DATA[:1]))


def test_one_new_patient_is_coded_as_in_the_fit():
    terms = "as.numeric(factor(arm)) + cut(age, quantile(age), include.lowest = TRUE)"
    terms += " + factor(site) + poly(x, 2)"
    basis = qf.Basis(f"~ {terms} + interaction(sex, smoker) + I(scale(x) * scale(x))", DATA)
    for row in range(5):
        pd.testing.assert_frame_equal(
            basis.matrix(DATA.iloc[[row]]), basis.matrix(DATA).iloc[[row]]
        )


def test_a_column_called_intercept_is_just_a_column():
    data = DATA.rename(columns={"x": "Intercept"})
    assert list(qf.Basis("y ~ Intercept", data).matrix(data)) == ["Intercept", "`Intercept`"]


def test_own_functions():
    basis = qf.Basis(
        "~ hinge(x, at = 3)", DATA, functions={"hinge": lambda x, at: np.maximum(x - at, 0)}
    )
    assert_allclose(basis.matrix(DATA).iloc[:, 1], np.maximum(DATA["x"] - 3, 0))
    with pytest.raises(qf.FormulaError, match="from that row alone"):
        qf.Basis("~ centre(x)", DATA, functions={"centre": lambda x: x - x.mean()})


@pytest.mark.parametrize(
    "attack",
    [
        "open('{path}', 'w')",
        "I(__import__('pathlib').Path('{path}').touch())",
        "np.save('{path}', x)",
        "x.tofile('{path}')",
        "{{open('{path}', 'w')}}",
        "eval(\"open('{path}', 'w')\")",
    ],
)
def test_text_is_never_run(attack, tmp_path):
    text = attack.format(path=(tmp_path / "ran").as_posix())
    with pytest.raises(qf.FormulaError):
        qf.Basis(f"y ~ {text}", DATA)
    named = pd.DataFrame(
        {"y": DATA["y"], text: DATA["x"], "g": np.where(DATA["smoker"], text, "no")}
    )
    assert qf.Basis("y ~ .", named).matrix(named).shape == (120, 3)
    assert not list(tmp_path.iterdir())


def test_random_text_is_read_or_refused():
    rng = np.random.default_rng(0)
    words = ["x", "z", "arm", "smoker", "xna", "1", "0", "2", "'a'", "NA", ".", "c(1, 2)", "()"]
    calls = [
        "I",
        "log",
        "ns",
        "poly",
        "factor",
        "cut",
        "ifelse",
        "scale",
        "C",
        "c",
        "offset",
        "",
        "te",
    ]
    operators = [" + ", " - ", "*", ":", "/", "^", " %in% ", " == ", " & ", ", ", " > "]

    def text(depth):
        if depth == 0 or rng.random() < 0.3:
            return rng.choice(words)
        if rng.random() < 0.5:
            return f"{rng.choice(calls)}({text(depth - 1)})"
        return text(depth - 1) + rng.choice(operators) + text(depth - 1)

    read = 0
    for _ in range(1500):
        try:
            read += (
                len(
                    qf.Basis(
                        f"y ~ {text(4)}", DATA[["y", "x", "z", "arm", "smoker", "xna"]]
                    ).matrix(DATA)
                )
                == 120
            )
        except qf.QFormulaError:
            continue
    assert read > 300
