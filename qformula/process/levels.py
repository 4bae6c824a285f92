"""A row of each level of a discrete column, so that no sample can miss a rare one."""

from collections.abc import Hashable, Mapping

import numpy as np

from qformula.arrays import Ints
from qformula.formula.values import Column, Factor, as_factor, take
from qformula.process.ordering import Sheet


def codes(column: Column) -> np.ndarray:
    """Numbers that are equal where the column's cells are."""
    return column if isinstance(column, np.ndarray) else as_factor(column).codes


def first_rows(sheet: Sheet, name: str, rows: Ints, most: int) -> dict[Hashable, int] | None:
    """The position of each level among `rows`. None if they plainly show over `most` numbers."""
    column = sheet.table[name]
    values = codes(column)[rows]
    if isinstance(column, np.ndarray) and len(np.unique(values[: 2 * most])) > most:
        return None
    first = rows[np.unique(values, return_index=True)[1]]
    if isinstance(column, Factor):
        keys = take(column, first).labels().tolist()
    else:
        keys = [None if np.isnan(x) else x for x in codes(column)[first].tolist()]
    return dict(zip(keys, (sheet.start + first).tolist(), strict=True))


class Examples:
    """The first row of each level of each column, until it has shown more than `most` levels."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._found: dict[str, dict[Hashable, int] | None] = {}

    def add(self, later: Mapping[str, dict[Hashable, int] | None]) -> None:
        for name, rows in later.items():
            known = self._found.get(name, {})
            known = None if known is None or rows is None else rows | known
            self._found[name] = known if known is not None and len(known) <= self._most else None

    def positions(self) -> dict[str, Ints]:
        found = self._found.items()
        return {name: np.array(sorted(x.values()), int) for name, x in found if x is not None}
