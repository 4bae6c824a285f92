"""A spreadsheet's totals row, which would pass for a subject with one absurd initial state."""

import re

import numpy as np
import pandas as pd

from qformula.arrays import Ints
from qformula.errors import DataError
from qformula.formula.table import Table
from qformula.formula.values import label
from qformula.process.spec import Process
from qformula.process.state import State

_NAMES = re.compile(r"\W*((grand |sub)?totals?|sum|mean|average|overall)\W*", re.IGNORECASE)
_ROUNDING = 1e-3  # a total may be written with fewer digits than its terms


def refuse_totals(
    process: Process, state: State, table: Table, subject: Ints, ids: pd.Index
) -> None:
    """A subject's only row is a total if its id says so, or if it adds up the other rows."""
    lone = np.flatnonzero(np.bincount(subject)[subject] == 1)
    if not len(lone) or table.n < 4:
        return
    matches, outlying = np.zeros(len(lone), dtype=int), np.zeros(len(lone), dtype=bool)
    for name in {process.time, *state.columns, *state.rewards}:
        if table.series(name).dtype.kind in "iuf":
            values = table.series(name).to_numpy(float, na_value=np.nan)
            values = np.where(np.isfinite(values), values, 0)
            own, runner_up = values[lone], np.partition(np.abs(values), -2)[-2]
            is_sum = (own != 0) & np.isclose(own, values.sum() - own, rtol=_ROUNDING, atol=0)
            matches += is_sum
            # Small whole numbers match a sum by chance, but not one beyond every other row.
            outlying |= is_sum & (np.abs(own) > runner_up)
    named = np.array([bool(_NAMES.fullmatch(str(cell))) for cell in ids[subject[lone]]])
    if len(found := lone[named | (outlying & (matches > 1))]):
        raise DataError(
            f"The row at index {table.index[found[0]]}, with {process.id} ="
            f" {label(ids[subject[found[0]]])}, summarises the other rows, and would count as a"
            " subject. Remove it."
        )
