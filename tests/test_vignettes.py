"""Every vignette runs, and so does the README's example."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
execute = runpy.run_path(str(ROOT / "vignettes" / "run.py"))["execute"]


@pytest.mark.parametrize(
    "path", [ROOT / "README.md", *sorted(ROOT.glob("vignettes/*.md"))], ids=lambda path: path.name
)
def test_runs_and_says_that_its_data_are_simulated(path):
    _, output = execute(path)
    assert output.strip()
    assert "simulated" in path.read_text(encoding="utf-8").casefold()
