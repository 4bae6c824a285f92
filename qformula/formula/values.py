"""What an expression evaluates to: R's numbers, logicals and factors, with missing values.

A value has one entry per row, or a single entry that stands for every row (a constant, or a
treatment set to one option), so numpy's broadcasting does R's recycling.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qformula.arrays import Floats, Ints, Mask
from qformula.errors import DataError, FormulaError, listing


@dataclass(frozen=True)
class Logical:
    """TRUE, FALSE and NA, held as 1, 0 and NaN."""

    truth: Floats


@dataclass(frozen=True)
class Factor:
    """Labels, held as positions in `levels`; -1 is missing."""

    codes: Ints
    levels: tuple[str, ...]
    ordered: bool = False
    text: bool = False  # plain text, which nobody has declared to be a factor
    contrasts: str | None = None
    reference: str | None = None

    def labels(self) -> np.ndarray:
        return np.array([*self.levels, None], dtype=object)[self.codes]

    def lookup(self, per_level: Sequence[float]) -> Floats:
        """Give each row its level's number."""
        return np.array([*per_level, np.nan])[self.codes]

    def present(self) -> tuple[str, ...]:
        """The levels that occur."""
        counts = np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:]
        return tuple(level for level, count in zip(self.levels, counts, strict=True) if count)

    def with_levels(self, levels: Sequence[str]) -> Factor:
        """The same labels under other levels; labels that are left out become missing."""
        position = {level: code for code, level in enumerate(levels)}
        recode = np.array([*(position.get(level, -1) for level in self.levels), -1])
        return replace(self, codes=recode[self.codes], levels=tuple(levels))

    def led_by(self, levels: Sequence[str]) -> Factor:
        """The same labels, with remembered `levels` first so that their codes are unchanged."""
        return self.with_levels(tuple(dict.fromkeys((*levels, *self.levels))))


@dataclass(frozen=True)
class Matrix:
    """A basis such as a spline: (rows, k) numbers and k column suffixes."""

    values: Floats
    suffixes: tuple[str, ...]


@dataclass(frozen=True)
class Vector:
    """A list of constants, from ``c(...)`` or ``a:b``: never a column."""

    items: tuple[Any, ...]


Column = Floats | Logical | Factor
Value = Column | Matrix | Vector


def label(value: object) -> str:
    """A cell as a level's label; 1 and 1.0 are the same level."""
    if isinstance(value, float | np.floating):
        return f"{value + 0.0:.15g}"
    return str(value)


def constant(value: object) -> Column:
    """One cell as a value that stands for every row."""
    if value is None or isinstance(value, bool | np.bool_):
        return Logical(np.array([np.nan if value is None else value], dtype=float))
    if isinstance(value, int | float | np.number):
        return np.array([value], dtype=float)
    return Factor(np.zeros(1, dtype=int), (label(value),), text=True)


def from_labels(codes: Ints, labels: Sequence[str]) -> Factor:
    """Text as a factor, with levels in code-point order (R's C locale)."""
    levels = sorted({text for text in labels if text.strip()})  # a blank cell is missing
    return Factor(codes, tuple(labels), text=True).with_levels(levels)


def is_missing(value: Value) -> Mask:
    if isinstance(value, Factor):
        return value.codes < 0
    if isinstance(value, Matrix):
        return np.asarray(np.isnan(value.values).any(axis=1))
    return np.isnan(numbers(value))


def numbers(value: Value) -> Floats:
    """The value as numbers, TRUE counting 1."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, Logical):
        return value.truth
    if isinstance(value, Factor):
        raise DataError(
            f"it holds labels ({listing(value.present(), 4)}) where numbers are needed."
            ' Compare with a label, as in x == "yes", or convert with as.numeric().'
        )
    raise FormulaError("a list or a basis stands where one number per row is needed.")


def as_factor(value: Value) -> Factor:
    """The value as labels; numbers keep their numeric order."""
    if isinstance(value, Factor):
        return value
    x = numbers(value)
    if isinstance(value, Logical):
        return Factor(np.where(np.isnan(x), -1, x).astype(int), ("False", "True"))
    distinct = np.unique(x[~np.isnan(x)])
    labels = tuple(label(number) for number in distinct)
    codes = np.where(np.isnan(x), -1, np.searchsorted(distinct, x))
    return Factor(codes, labels).with_levels(tuple(dict.fromkeys(labels)))


def take(value: Any, rows: Any) -> Any:
    """Some rows of a column or a basis."""
    if isinstance(value, Factor):
        return replace(value, codes=value.codes[rows])
    if isinstance(value, Logical):
        return Logical(value.truth[rows])
    if isinstance(value, Matrix):
        return Matrix(value.values[rows], value.suffixes)
    return value[rows]


def items(value: Value) -> tuple[Any, ...]:
    """The entries of a list or a column, as Python values with None for missing."""
    if isinstance(value, Vector):
        return value.items
    if isinstance(value, Factor):
        return tuple(value.labels())
    kind = bool if isinstance(value, Logical) else float
    return tuple(None if np.isnan(x) else kind(x) for x in numbers(value))


def scalar(value: Any) -> Any:
    """A function's setting, such as ``df = 3``, as a Python value. Defaults pass through."""
    if not isinstance(value, np.ndarray | Logical | Factor | Matrix | Vector):
        return value
    entries = items(value)
    if len(entries) != 1:
        raise FormulaError("a setting must be one value, not a column or a list.")
    return entries[0]


def whole_number(value: Any, name: str, least: int, most: int) -> int:
    number = scalar(value)
    if not isinstance(number, int | float) or not least <= number <= most or number % 1:
        raise FormulaError(f"{name} must be a whole number from {least} to {most:,}.")
    return int(number)
