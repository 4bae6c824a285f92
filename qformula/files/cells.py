"""What a column's cells mean: missing, numbers, truth, dates or text. Every format comes here."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from qformula.arrays import Floats, Ints, Mask
from qformula.errors import DataError
from qformula.files.dates import read_dates
from qformula.formula.values import label

# "None" is not here: it is a common name for a control arm.
_MISSING = ("", "NA", ".", "#N/A", "#NULL!")
# Missing in a column of numbers, though they could be labels in a column of text.
_NO_NUMBER = r"(?i:n/?a|nan|null|#n/a|#null!)"
_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#SPILL!", "#CALC!")
_SPACERS = " \xa0\u202f'\u2019"  # between thousands
_LONG = 10**15  # longer ids stay text, or different people would share one float


@dataclass(frozen=True)
class Source:
    """A file's columns as its format holds them, to be passed over once."""

    columns: Iterable[tuple[str, np.ndarray | pd.Series]]
    unit: str = "Row"  # what the file calls its rows
    numbers: Sequence[int] = ()  # each row's number, in formats that people type totals into
    point: bool = False  # whether 1.234 is known to be a decimal
    labels: Mapping[str, Mapping[Any, str]] = field(default_factory=dict)  # by column and code
    provenance: str = ""


class Missing:
    """The codes for a missing value. A number or a date matches however it is stored."""

    def __init__(self, codes: Any) -> None:
        self.by_column: Mapping[Any, Any] = {}
        if isinstance(codes, Mapping):
            self.by_column, codes = codes, ()
        listed = codes if isinstance(codes, Iterable) and not isinstance(codes, str) else [codes]
        given = [tidy(label(code)) for code in listed if code is not None]
        self.texts = {*_MISSING, *given}
        self.numbers = [number for code in given if (number := _number(code)) is not None]
        self.dates = [day for code in given if (day := _date(code)) is not None]

    def within(self, column: str) -> "Missing":
        return Missing(self.by_column[column]) if column in self.by_column else self

    def matches(self, text: str) -> bool:
        return text in self.texts or (bool(self.numbers) and _number(text) in self.numbers)


def tidy(text: str) -> str:
    """Without padding, and with accents stored as they are typed in a formula."""
    return unicodedata.normalize("NFC", text.strip())


def typed_columns(
    source: Source, missing: Missing, decimal: str | None, dates: str | None, text: Collection[str]
) -> tuple[dict[str, pd.Series], dict[str, tuple[str, str]]]:
    """Type each column. Where 1,234 could be read two ways, the file's other numbers decide.

    Also gives two spellings of one number, for each column that has any.
    """
    columns: dict[str, Any] = {}
    merged = {}
    undecided, shown = [], set()
    for name, values in source.columns:
        absent = missing.within(name)
        if name in text:
            cells = _Cells(name, np.asarray(values, dtype=object), absent)
            columns[name] = cells.as_text(cells.labels())
        elif isinstance(values.dtype, pd.CategoricalDtype):
            columns[name] = _factor(pd.Series(values), absent)
        elif values.dtype.kind in "iuf":
            columns[name] = _widened(np.asarray(values), absent)
        elif values.dtype.kind != "O":
            columns[name] = _without_dates(pd.Series(values), absent)
        else:
            cells = _Cells(name, np.asarray(values, dtype=object), absent)
            marks = [mark for mark in decimal or ".," if cells.are_numbers(mark)]
            if marks and (pair := cells.respelt()):
                merged[name] = pair
            if len(marks) == 1:
                shown.add(marks[0])
            elif marks and "," not in cells.joined and (source.point or "." not in cells.joined):
                marks = ["."]
            if len(marks) == 2:
                columns[name] = cells
                undecided.append(name)
            else:
                columns[name] = cells.numbers(marks[0]) if marks else cells.others(dates)
    for name in undecided:
        if len(shown) != 1:
            example = next(text for text in columns[name].texts if re.search("[.,]", text))
            raise DataError(
                f"In column {name!r}, {example!r} could be a decimal or thousands. Say which mark"
                " is the decimal one, '.' or ',', with the decimal option."
            )
        columns[name] = columns[name].numbers(*shown)
    return columns, merged


class _Cells:
    """A column's distinct cells: text, and the numbers or dates that a format stored as such."""

    def __init__(self, name: str, cells: np.ndarray, missing: Missing) -> None:
        self.missing = missing
        self.codes: Ints
        self.codes, distinct = pd.factorize(cells)
        self.distinct = np.array(
            [tidy(cell) if type(cell) is str else _stored(cell) for cell in distinct], dtype=object
        )
        is_text = np.array([type(cell) is str for cell in self.distinct], dtype=bool)
        self.is_stored = ~is_text
        self.is_text: Mask = is_text & ~pd.Index(self.distinct, object).isin(missing.texts)
        self.texts = self.distinct[self.is_text]
        # One pattern run over the whole column is many times faster than one run for each cell.
        self.joined = "\0".join([*self.texts, ""])
        if "#" in self.joined and (errors := [text for text in self.texts if text in _ERRORS]):
            raise DataError(
                f"Column {name!r} holds the spreadsheet error {errors[0]!r}. Repair its formula, or"
                " if the value is simply unknown, give that text as the missing option."
            )

    def are_numbers(self, decimal: str) -> bool:
        return (
            all(isinstance(cell, float) for cell in self.distinct[self.is_stored])
            and self.joined.count("\0") == len(self.texts)
            and bool(_COLUMN[decimal].fullmatch(self.joined))
        )

    def numbers(self, decimal: str) -> pd.Series:
        values = np.full(len(self.distinct) + 1, np.nan)  # the last is for the code -1
        values[:-1][self.is_stored] = self.distinct[self.is_stored]
        values[:-1][self.is_text] = _floats(self.joined, decimal)
        return _widened(values[self.codes], self.missing)

    def respelt(self) -> tuple[str, str] | None:
        """Two decimals that differ only by final zeros, as the ids 1.1 and 1.10 do."""
        if not (padded := re.findall(r"(?<![^\0])[0-9]+[.,][0-9]*[1-9]0+(?=\0)", self.joined)):
            return None
        known = set(self.texts)
        return next(
            ((text.rstrip("0"), text) for text in padded if text.rstrip("0") in known), None
        )

    def labels(self) -> pd.Series:
        """The distinct cells that are not missing, as text, by position."""
        texts = pd.Series([label(cell) for cell in self.distinct], dtype=object)
        texts = texts[np.array([not self.missing.matches(text) for text in texts], dtype=bool)]
        if self.missing.dates:
            texts = texts[np.array([_date(t) not in self.missing.dates for t in texts], dtype=bool)]
        return texts

    def as_text(self, texts: pd.Series) -> pd.Series:
        spread = np.full(len(self.distinct) + 1, None)
        spread[texts.index] = texts
        return pd.Series(spread[self.codes])

    def others(self, dates: str | None) -> pd.Series:
        """Truth values, dates, or else text."""
        texts = self.labels()
        values: Any = None
        if all(text.casefold() in ("true", "false") for text in texts):
            values = (texts.str.casefold() == "true").astype("boolean")
        elif all(isinstance(cell, date) for cell in self.distinct[texts.index]):
            with suppress(ValueError):  # before pandas 3, a year such as 9999 is out of bounds
                values = pd.to_datetime(pd.Series(self.distinct[texts.index], texts.index))
        else:
            values = read_dates(texts, dates)
        if values is None:
            return self.as_text(texts)
        column = _without_dates(values, self.missing).reindex(self.codes).reset_index(drop=True)
        return column.astype(bool) if column.dtype == "boolean" and not column.hasnans else column


def _stored(cell: Any) -> Any:
    """A cell that is not text, as a float or a date if it is one, and otherwise as text."""
    if isinstance(cell, int | Decimal) and not isinstance(cell, bool) and -_LONG < cell < _LONG:
        return float(cell)
    return cell if isinstance(cell, float | date) else str(cell)


def _pattern(decimal: str) -> str:
    """A number. Leading zeros mark a code, such as 007, and so do more digits than a float has."""
    point, between = re.escape(decimal), f"[{'.,'.replace(decimal, '')}{_SPACERS}]"
    grouped = rf"[1-9][0-9]{{0,2}}(?:{between}[0-9]{{3}}){{1,4}}"
    whole = rf"0|[1-9][0-9]{{0,14}}+|[1-9][0-9]++(?={point})|{grouped}"
    digits = rf"(?:{whole})(?:{point}[0-9]*+)?|{point}[0-9]++"
    return rf"[-+\u2212]?(?:(?:{digits})(?:[eE][-+]?[0-9]++)?|(?i:inf|infinity))"


_COLUMN = {mark: re.compile(rf"(?a)(?:(?:{_pattern(mark)}|{_NO_NUMBER})\0)*+") for mark in ".,"}


def _floats(joined: str, decimal: str) -> Floats:
    """The numbers in text that `_COLUMN` has matched."""
    plain = str.maketrans(f"{decimal}\u2212", ".-", ".,".replace(decimal, "") + _SPACERS)
    text = re.sub(rf"\0{_NO_NUMBER}(?=\0)", "\0nan", f"\0{joined}").translate(plain)
    return np.array(text.split("\0")[1:-1], dtype=object).astype(float)


def _number(text: str) -> float | None:
    """One cell as a number, with either mark taken as the decimal one."""
    plain = text.replace(",", ".") + "\0"
    return float(_floats(plain, ".")[0]) if _COLUMN["."].fullmatch(plain) else None


def _date(text: str) -> datetime | None:
    """One cell as a date, if it is written as 2024-03-01 is."""
    with suppress(ValueError):
        return datetime.fromisoformat(text) if "-" in text else None
    return None


def _without_dates(column: pd.Series, missing: Missing) -> pd.Series:
    if column.dtype.kind != "M" or not missing.dates:
        return column
    # As objects, since before pandas 3 a code such as 9999-12-31 fits in no column of dates.
    return column.mask(column.dt.tz_localize(None).astype(object).isin(missing.dates))


def _widened(values: np.ndarray, missing: Missing) -> pd.Series:
    """Numbers in 64 bits: integers if all are whole and present."""
    if values.dtype.kind == "f" and values.itemsize < 8:
        # Stata's usual float holds 0.1 as 0.10000000149, which `dose == 0.1` would never match.
        distinct, codes = np.unique(values, return_inverse=True)
        values = np.where(
            distinct == np.rint(distinct), distinct, distinct.astype(str).astype(float)
        )[codes]
    absent = np.isin(values, missing.numbers)
    if values.dtype.kind in "iu" and np.abs(values.astype(float)).max() >= _LONG:
        return pd.Series(pd.array(values)).mask(absent) if absent.any() else pd.Series(values)
    values = np.where(absent, np.nan, values.astype(float))
    whole = (np.abs(values) < _LONG) & (values == np.rint(values))
    return pd.Series(values.astype(np.int64) if whole.all() else values)


def _factor(values: pd.Series, missing: Missing) -> pd.Series:
    """A declared factor keeps its levels and their order."""
    levels = [tidy(level) if isinstance(level, str) else level for level in values.cat.categories]
    kept = pd.Index([level for level in dict.fromkeys(levels) if not missing.matches(label(level))])
    codes = np.append(kept.get_indexer(levels), -1)[values.cat.codes]
    return pd.Series(pd.Categorical.from_codes(codes, kept, values.cat.ordered))
