"""Know a policy's training transitions again in another log, without keeping any of them.

Ids and times are left out: they are often recoded, and unrelated logs share them. A transition is
known by its state, action and reward; where those recur by chance, by a run of transitions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from qformula.arrays import Floats
from qformula.formula.values import Factor, label, numbers
from qformula.process.log import Log

_KEPT = 2_000
_LONGEST = 128
_BY_CHANCE = 0.005  # the share of an unrelated log's runs that may match
_VARIED = 0.8  # the least share of runs that occur once
_TOO_MUCH = 0.05
_FEWEST = 10


@dataclass(frozen=True, eq=False)
class Fingerprint:
    columns: tuple[str, ...]
    whole: int
    run: int
    marks: np.ndarray  # the lowest hashes among the runs that occur once
    stands_for: float  # how many of those runs each mark represents

    def is_in(self, log: Log) -> bool:
        """Whether enough of `log` was in the training data to flatter the policy."""
        hashes = _hashes(log, self.columns)
        runs = _runs(hashes, self.run)
        found = int(np.isin(self.marks, runs).sum())
        shared = found >= _FEWEST and found * self.stands_for > _TOO_MUCH * len(runs)
        return shared or _digest(hashes) == self.whole


def fingerprint(log: Log) -> Fingerprint:
    """A log so monotonous that even long runs recur is known again only as a whole."""
    columns = log.state.columns
    hashes, run = _hashes(log, columns), 1
    while run <= min(_LONGEST, log.n // _FEWEST):
        distinct, counts = np.unique(_runs(hashes, run), return_counts=True)
        once = distinct[counts == 1]
        # Good and Turing: runs seen twice tell how often one seen once would recur in new data.
        if 2 * (counts == 2).sum() <= _BY_CHANCE * len(once) and len(once) > _VARIED * log.n:
            marks = once[:_KEPT].copy()
            return Fingerprint(columns, _digest(hashes), run, marks, len(once) / len(marks))
        run *= 2
    return Fingerprint(columns, _digest(hashes), 1, hashes[:0].copy(), 0)


def _digest(hashes: np.ndarray) -> int:
    return int(pd.util.hash_array(hashes + np.arange(len(hashes), dtype=np.uint64)).sum())


def _hashes(log: Log, columns: tuple[str, ...]) -> np.ndarray:
    """One for each transition, in order."""
    moves = log.moves
    parts = [_of_labels(log.options.labels)[moves.action], _of_numbers(moves.reward)]
    for name in columns:
        if isinstance(column := log.table[name], Factor):
            parts.append(_of_labels([*column.levels, ""])[column.codes[moves.row]])
        else:
            parts.append(_of_numbers(numbers(column)[moves.row]))
    hashes = np.zeros(log.n, dtype=np.uint64)
    for part in parts:
        hashes = pd.util.hash_array(hashes) + part
    return np.asarray(pd.util.hash_array(hashes))


def _of_labels(cells: Sequence[object]) -> np.ndarray:
    return np.asarray(pd.util.hash_array(np.array([label(cell) for cell in cells], dtype=object)))


def _of_numbers(values: Floats) -> np.ndarray:
    """The leading twelve digits or so, since a trip through a text file may change the last."""
    return ((np.nan_to_num(values) + 0.0).view(np.uint64) + np.uint64(1 << 13)) >> np.uint64(14)


def _runs(hashes: np.ndarray, run: int) -> np.ndarray:
    """A hash of each `run` successive transitions; `run` is a power of two."""
    length = 1
    while length < run:
        hashes = pd.util.hash_array(pd.util.hash_array(hashes[:-length]) + hashes[length:])
        length *= 2
    return hashes
