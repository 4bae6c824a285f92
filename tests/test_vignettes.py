"""Every vignette runs, and so do the examples in the README and the docs."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RUNNER = runpy.run_path(str(ROOT / "vignettes" / "run.py"))


@pytest.mark.parametrize("path", RUNNER["pages"](), ids=lambda path: path.name)
def test_runs_and_says_that_its_data_are_simulated(path):
    page, output = RUNNER["execute"](path)
    assert output.strip() or "qf.plot." in page
    assert "simulated" in page.casefold()


def test_a_failing_block_is_reported_at_its_line(tmp_path):
    page = tmp_path / "mine.md"
    page.write_text("# Mine\n\n```python\nx = 1\n1 / 0\n```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        RUNNER["execute"](page)
    assert (caught.traceback[-1].path, caught.traceback[-1].lineno + 1) == (page.resolve(), 5)
