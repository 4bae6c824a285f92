"""A file's text."""

import gzip
import zlib
from os import PathLike
from pathlib import Path

from qformula.errors import DataError


def read_text(path: str | PathLike[str], encoding: str = "utf-8") -> str:
    try:
        opener = gzip.open if Path(path).suffix == ".gz" else open
        with opener(path, "rt", encoding=encoding) as file:
            return str(file.read()).removeprefix("\ufeff")
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"The file cannot be opened: {reason}.") from None
    except LookupError:
        raise DataError(f"Unknown encoding {encoding!r}. Try 'cp1252' or 'utf-16'.") from None
    except UnicodeError:
        raise DataError(
            f"This is not {encoding} text. Save it as UTF-8 (in Excel, 'CSV UTF-8'), or for a data"
            " file give its encoding, such as cp1252 or utf-16."
        ) from None
