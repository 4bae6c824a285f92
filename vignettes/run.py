"""Execute a page's Python blocks: ``python vignettes/run.py [--update] [FILE.md ...]``.

The blocks run from top to bottom, in a scratch folder that holds a copy of ``data/``. With
``--update``, what each block prints is written into the page, in a text block below it, and a
picture that is linked just below a block is redrawn from that block's first figure.
"""

import contextlib
import io
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MARK = "\n<!-- executed -->\n"
BLOCK = re.compile(
    r"^```python\n(?P<code>.*?)^```\n(?:\n```text\n.*?^```\n)?"
    r"(?P<link>\n!\[[^\]]*\]\((?P<picture>[^)]+)\)\n)?",
    re.DOTALL | re.MULTILINE,
)


def pages():
    """The README, every vignette, and the docs that are marked as executed."""
    docs = [page for page in sorted(ROOT.glob("docs/*.md")) if MARK in page.read_text("utf-8")]
    return [ROOT / "README.md", *docs, *sorted(ROOT.glob("vignettes/*.md"))]


def open_figures():
    if (pyplot := sys.modules.get("matplotlib.pyplot")) is None:
        return []
    figures = [pyplot.figure(number) for number in pyplot.get_fignums()]
    pyplot.close("all")
    return figures


def execute(path, pictures=None):
    """The page with fresh output, and that output alone.

    `pictures` says which figures to save beside the page: "linked" ones, or "all".
    """
    path, namespace, printed = path.resolve(), {"__name__": "vignette"}, []
    os.environ.setdefault("MPLBACKEND", "agg")

    def run(block):
        lines_before = "\n" * block.string.count("\n", 0, block.start("code"))
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(lines_before + block["code"], str(path), "exec"), namespace)
        text = "".join(f"{line.rstrip()}\n" for line in output.getvalue().splitlines())
        printed.append(text)
        shown = f"```python\n{block['code']}```\n" + (f"\n```text\n{text}```\n" if text else "")
        figures = open_figures()
        if block["link"]:
            shown, linked = shown + block["link"], figures.pop(0)
            if pictures:
                linked.savefig(path.parent / block["picture"], dpi=110)
        for number, figure in enumerate(figures if pictures == "all" else (), 1):
            name = f"{path.stem}-{len(printed)}-{number}.png"
            figure.savefig(path.parent / name, dpi=110)
            shown += f"\n![A figure drawn by the code above]({name})\n"
        return shown

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shutil.copytree(ROOT / "data", "data")
        page = BLOCK.sub(run, path.read_text(encoding="utf-8"))
    return page, "\n".join(filter(None, printed))


if __name__ == "__main__":
    update = "--update" in sys.argv
    for path in [Path(name) for name in sys.argv[1:] if name != "--update"] or pages():
        updated, output = execute(path, "linked" if update else None)
        if update:
            path.write_text(updated, encoding="utf-8")
        else:
            print(output, end="")
