"""A file's text."""

from os import PathLike
from pathlib import Path

from qformula.errors import DataError


def read_text(path: str | PathLike[str], encoding: str = "utf-8") -> str:
    try:
        return Path(path).read_text(encoding=encoding).removeprefix("\ufeff")
    except OSError as error:
        raise DataError(f"The file cannot be opened: {error.strerror}.") from None
    except LookupError:
        raise DataError(f"Unknown encoding {encoding!r}. Try 'cp1252' or 'utf-16'.") from None
    except UnicodeError:
        raise DataError(
            f"This is not {encoding} text. Save it as UTF-8 (in Excel, 'CSV UTF-8'), or for a data"
            " file give its encoding, such as cp1252 or utf-16."
        ) from None
