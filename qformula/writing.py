"""Write a file whole or not at all."""

import os
import shutil
from os import PathLike
from pathlib import Path

from qformula.errors import QFormulaError


def writable(path: str | PathLike[str]) -> Path:
    """The file that `path` names, through any link. It need not exist, but its folder must."""
    target = Path(path).expanduser().resolve()
    if os.path.exists(target) and not os.path.isfile(target):
        raise QFormulaError(f"{path}: This is not an ordinary file. Give a file's name.")
    if not os.path.isdir(target.parent):
        raise QFormulaError(f"{path}: The file cannot be written: its folder does not exist.")
    return target


def write_whole(path: str | PathLike[str], content: bytes) -> None:
    """A failed or interrupted write leaves any earlier file as it was."""
    target = writable(path)
    draft = target.with_name(f".qformula-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise QFormulaError(f"{path}: The file cannot be written: {error.strerror}.") from None
    finally:
        if draft.exists():
            draft.unlink()
