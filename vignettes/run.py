"""Execute a vignette's Python blocks: ``python vignettes/run.py [--update] FILE.md ...``.

With ``--update``, what each block prints is written into the file, in a text block below it.
"""

import contextlib
import io
import re
import sys
from pathlib import Path

BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n.*?^```\n)?", re.DOTALL | re.MULTILINE)


def execute(path):
    """The vignette with fresh output, and that output alone."""
    namespace, printed = {"__name__": "vignette"}, []

    def run(block):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(block[1], str(path), "exec"), namespace)
        text = "".join(f"{line.rstrip()}\n" for line in output.getvalue().splitlines())
        printed.append(text)
        return f"```python\n{block[1]}```\n" + (f"\n```text\n{text}```\n" if text else "")

    return BLOCK.sub(run, path.read_text(encoding="utf-8")), "\n".join(filter(None, printed))


if __name__ == "__main__":
    for path in (Path(name) for name in sys.argv[1:] if name != "--update"):
        updated, output = execute(path)
        if "--update" in sys.argv:
            path.write_text(updated, encoding="utf-8")
        else:
            print(output, end="")
