"""Delimited text, as coordinators export it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from os import PathLike

import numpy as np
import pandas as pd

from qformula.errors import DataError, listing, located
from qformula.files.text import read_text

_SEPARATORS = (",", ";", "\t", "|")
# "None" is not here: it is a common name for a control arm.
_MISSING = ("", "NA", ".")
# Missing in a column of numbers, though they could be labels in a column of text.
_MISSING_NUMBERS = ("na", "n/a", "nan", "null", "#n/a", "#null!")
_PLAIN = str.maketrans(",\u2212", ".-")
_SAMPLE_LINES = 200


def read_data(
    path: str | PathLike[str],
    *,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    missing: Iterable[str] = (),
) -> pd.DataFrame:
    """Read a delimited text file with a header row.

    Title lines above the header, empty rows and padding are skipped. Blanks, ``NA`` and ``.`` are
    missing. A column is numeric if all of it is numbers, unless leading zeros mark them as codes.

    Parameters
    ----------
    separator
        Found among comma, semicolon, tab and bar unless given.
    decimal
        ``"."`` or ``","``. Needed only when a number such as ``1,234`` could be read either way.
    encoding
        The file's text encoding.
    missing
        More codes for a missing value, such as ``["-99"]``.
    """
    with located(str(path)):
        if decimal not in (None, ".", ",") or (separator is not None and len(separator) != 1):
            raise DataError("decimal must be '.' or ',', and separator a single character.")
        text = read_text(path, encoding)
        if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's own hint
            separator, text = separator or declared[1], text[declared.end() - 1 :]
        try:
            separator = separator or max(_SEPARATORS, key=lambda mark: _regularity(text, mark))
            header, columns = _cells(text, separator)
        except csv.Error as error:
            raise DataError(f"This is not delimited text ({error}). Save it as CSV.") from None
        marks = {*_MISSING, *map(str, [missing] if isinstance(missing, str) else missing)}
        distinct = {
            name: _distinct(cells, marks) for name, cells in zip(header, columns, strict=True)
        }
        decimal = decimal or _decimal_mark(
            {name: cells for name, (_, cells) in distinct.items()}, separator
        )
        return pd.DataFrame({name: _typed(*column, decimal) for name, column in distinct.items()})


def _regularity(text: str, separator: str) -> tuple[bool, float, int]:
    """The true separator splits the header too, and the most lines into equally many cells."""
    sample = islice(csv.reader(io.StringIO(text), delimiter=separator), _SAMPLE_LINES)
    rows = [row for row in sample if "".join(row).strip()]
    width, count = max(Counter(map(len, rows)).items(), key=lambda pair: pair[::-1], default=(0, 0))
    return width > 1, count / max(len(rows), 1), width


def _cells(text: str, separator: str) -> tuple[list[str], list[np.ndarray]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=False)
    lines = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    filled = [sum(bool(cell.strip()) for cell in row) for _, row in lines[:_SAMPLE_LINES]]
    if len(lines) < 2:
        raise DataError("The file needs a header row and at least one row of data.")
    # A title fills a cell or two. The header fills about as many as the fullest row does.
    start = next(
        i for i, count in enumerate(filled) if count >= max(max(filled) - 1, min(2, max(filled)))
    )
    (header_line, header), body = lines[start], lines[start + 1 :]
    header = [name.strip() for name in header]
    while not header[-1]:
        header.pop()
    for line, row in body:
        if len(row) < len(header) or "".join(row[len(header) :]).strip():
            raise DataError(
                f"Line {line} has {len(row)} cells, but the header (line {header_line}) has"
                f" {len(header)}. Remove notes and totals, and quote cells that hold {separator!r}."
            )
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise DataError(f"The header (line {header_line}) repeats {listing(repeated)}. Rename one.")
    if not body:
        raise DataError("The file needs a header row and at least one row of data.")
    grid = np.array([row[: len(header)] for _, row in body], dtype=object)
    kept = [j for j, name in enumerate(header) if name or "".join(grid[:, j]).strip()]
    return [header[j] or f"column_{j + 1}" for j in kept], [grid[:, j] for j in kept]


def _distinct(cells: np.ndarray, missing: set[str]) -> tuple[np.ndarray, list[str | None]]:
    """Each row's code, and the distinct cells: None where missing."""
    codes, found = pd.factorize(cells)
    return codes, [None if (text := cell.strip()) in missing else text for cell in found]


def _number_pattern(decimal: str) -> re.Pattern[str]:
    mark = re.escape(decimal)
    return re.compile(
        rf"[-+\u2212]?(?:(?:(?:0|[1-9][0-9]*)(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:[eE][-+]?[0-9]+)?|[Ii]nf)"
    )


def _all_numbers(cells: Iterable[str | None], decimal: str) -> bool:
    is_number = _number_pattern(decimal).fullmatch
    return all(
        cell is None or is_number(cell) or cell.casefold() in _MISSING_NUMBERS for cell in cells
    )


def _decimal_mark(columns: dict[str, list[str | None]], separator: str) -> str:
    """The mark that some number shows to be decimal. In 1,234 or 1.234 it might group thousands."""
    seen: dict[str, tuple[str, str]] = {}
    for mark in ".,":
        for name, cells in columns.items():
            marked = [cell for cell in cells if cell and mark in cell]
            if marked and _all_numbers(cells, mark):
                grouped = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}").fullmatch
                if (mark, separator) == (".", ",") or not all(map(grouped, marked)):
                    return mark
                seen[mark] = name, marked[0]
    if seen:
        name, cell = next(iter(seen.values()))
        raise DataError(
            f"In column {name!r}, {cell!r} could be a decimal or thousands. Say which mark is the"
            " decimal one, '.' or ',', with the decimal option."
        )
    return "."


def _typed(codes: np.ndarray, cells: list[str | None], decimal: str) -> pd.Series:
    folded = [None if cell is None else cell.casefold() for cell in cells]
    # Ids too long for a float stay text, or different people would share one.
    if _all_numbers(cells, decimal) and not any(c and c.isdigit() and len(c) > 15 for c in cells):
        values = np.array([
            np.nan if cell is None or cell in _MISSING_NUMBERS else float(cell.translate(_PLAIN))
            for cell in folded
        ])  # fmt: skip
        whole = all(cell and cell.lstrip("+-").isdigit() for cell in cells)
        return pd.Series(values[codes].astype(int if whole else float))
    if set(folded) <= {"true", "false", None}:
        truth = np.array(
            [None if cell is None else cell == "true" for cell in folded], dtype=object
        )
        return pd.Series(truth[codes], dtype="boolean" if None in folded else bool)
    return pd.Series(np.array(cells, dtype=object)[codes])
