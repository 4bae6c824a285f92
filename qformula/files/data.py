"""A data file of any format, as a frame."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from qformula.errors import DataError, located, require_choice
from qformula.files.cells import Missing, Source, typed_columns
from qformula.files.dates import ORDERS
from qformula.files.delimited import read_delimited
from qformula.files.footers import refuse_footers
from qformula.files.labels import labelled
from qformula.files.parquet import read_parquet
from qformula.files.statistical import read_statistical
from qformula.files.text import accessing
from qformula.files.workbook import read_xls, read_xlsx
from qformula.keywords import spell_checked
from qformula.settings import require_count


@dataclass(frozen=True)
class _Format:
    name: str
    start: bytes  # a pattern for the file's first bytes
    read: Callable[..., Source]
    options: tuple[str, ...]


def _statistical(name: str, start: bytes, reader: str, *options: str) -> _Format:
    return _Format(name, start, partial(read_statistical, reader, name), ("codes", *options))


_TEXT = _Format("delimited text", b"", read_delimited, ("separator", "encoding", "footer"))
_PARQUET = _Format("Parquet", rb"PAR[1E][\x00-\x08\x15]", read_parquet, ())
# Names mislead: many a database exports tab-separated text as .xls.
_FORMATS = (
    _Format("Excel", rb"PK\x03\x04", read_xlsx, ("sheet", "footer")),
    _Format("Excel", rb"\xd0\xcf\x11\xe0", read_xls, ("sheet", "footer")),
    _PARQUET,
    _statistical("SAS", rb"\0{12}\xc2\xea\x81\x60", "read_sas7bdat", "encoding", "catalog"),
    _statistical("SAS transport", rb"HEADER RECORD\*{7}LIB", "read_xport", "encoding", "catalog"),
    _statistical("SPSS", rb"\$FL[23]|.{8}ENCRYPTEDSAV", "read_sav", "encoding"),
    _statistical("SPSS portable", rb".{,200}SPSS PORT FILE", "read_por"),
    _statistical("Stata", rb"<stata_dta>|[h-s][\x01\x02]\x01", "read_dta", "encoding"),
)
_NOT_DATA = {
    rb"(\xef\xbb\xbf)?\s*<(?i:\?xml|!doctype|html|table)[\s>]": "a web page or XML",
    rb"\0{12}\xc2\xea\x81\x63": "a SAS catalog, which belongs in the catalog option",
    rb"\*\*COMPRESSED\*\*": "a PROC CPORT file, which only SAS can read",
}


@spell_checked
def read_data(
    path: str | PathLike[str],
    *,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    missing: Iterable[str | float] | str | float | Mapping[str, Any] = (),
    dates: str | None = None,
    sheet: str | None = None,
    footer: int | None = None,
    codes: bool | Collection[str] = False,
    catalog: str | PathLike[str] | None = None,
    text: Collection[str] = (),
) -> pd.DataFrame:
    """Read delimited text, or an Excel, Parquet, SAS, SPSS or Stata file.

    The contents decide the format, whatever the name. Titles above the header, empty rows and
    padding are skipped. Blanks, ``NA``, ``.`` and a file's declared missing codes are missing. A
    column is numeric if all of it is numbers, unless leading zeros mark them as codes. Value labels
    become a factor's levels, in the order of their codes.

    Parameters
    ----------
    path
        A file, or a folder of Parquet files.
    separator
        Between a text file's cells. Found among comma, semicolon, tab and bar unless given.
    decimal
        ``"."`` or ``","``. Needed only when a number such as ``1,234`` could be read either way.
    encoding
        Of a text file, if not UTF-8; or of a SAS, SPSS or Stata file that misstates its own.
    missing
        More codes or value labels that mean missing in every column, such as ``[-99, "Refused"]``;
        or each column's own, such as ``{"age": 999, "pain": [8, 9]}``.
    dates
        ``"dmy"``, ``"mdy"`` or ``"ymd"``, for dates such as ``01/02/2024``. Those that could be
        read in two ways are otherwise left as text, and so are the likes of ``01-13-24``, which
        may be ids.
    sheet
        The name of a workbook's sheet. Needed only when several hold tables.
    footer
        How many rows of totals or notes lie below the table in a text file or a sheet. By default
        a row that looks like one is refused; 0 says that every row is data.
    codes
        Columns that keep their codes in place of their value labels, or True for all. Use it for a
        labelled outcome or score that is to be a number.
    catalog
        The ``.sas7bcat`` file that holds a SAS file's value labels.
    text
        Columns to keep as text although they look like numbers, such as ids 1.1 and 1.10.

    Returns
    -------
    pandas.DataFrame
    """
    if not isinstance(path, str | PathLike):
        raise DataError(f"path must be a file's name, not {type(path).__name__}.")
    given = {
        "separator": separator, "encoding": encoding, "sheet": sheet, "footer": footer,
        "codes": None if codes is False else codes, "catalog": catalog,
    }  # fmt: skip
    options = {name: value for name, value in given.items() if value is not None}
    file = Path(path).expanduser()
    with located(str(path)):
        _check(decimal, dates, options)
        kind = _format(file)
        if foreign := [name for name in options if name not in kind.options]:
            raise DataError(
                f"The {foreign[0]} option does not apply to this file, which is {kind.name}. Leave"
                " it out."
            )
        source, absent = kind.read(file, **options), Missing(missing)
        text = [text] if isinstance(text, str) else list(text)
        columns, merged = typed_columns(source, absent, decimal, dates, text)
        for name in text:
            require_choice("column in text", name, columns)
        for name in absent.by_column:
            require_choice("column in missing", name, columns)
        for name in (columns.keys() & source.labels.keys()) - set(text):
            columns[name] = labelled(columns[name], source.labels[name], absent.within(name))
        frame = pd.DataFrame(columns, copy=False)
        if frame.empty:
            raise DataError("The file needs at least one row of data.")
        if source.numbers and footer is None:
            refuse_footers(frame, source)
    if merged:  # harmless in a measurement, but `require_distinct_ids` refuses it in an id
        frame.attrs["merged"] = merged
    if source.provenance:
        frame.attrs["provenance"] = source.provenance
    return frame


def _check(decimal: Any, dates: Any, options: dict[str, Any]) -> None:
    separator = options.get("separator", ",")
    if decimal not in (None, ".", ",") or not (
        isinstance(separator, str) and re.fullmatch(r'[^"\r\n\0]', separator)
    ):
        raise DataError("decimal must be '.' or ',', and separator a single character.")
    if dates is not None:
        require_choice("order of dates", dates, ORDERS)
    require_count("footer", options.get("footer", 0), 0, 1000)


def _format(path: Path) -> _Format:
    with accessing():
        if path.is_dir():
            return _PARQUET
        if not path.is_file():  # a pipe can be read only once
            return _TEXT
        with path.open("rb") as file:
            start = file.read(256)
    for pattern, what in _NOT_DATA.items():
        if re.match(pattern, start):
            raise DataError(f"This is {what}. Give the data as CSV, or in another of the formats.")
    return next((kind for kind in _FORMATS if re.match(kind.start, start, re.DOTALL)), _TEXT)
