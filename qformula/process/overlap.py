"""Where the log says nothing about an action, judged without the formula.

A formula extrapolates with confidence, so its standard error cannot be trusted to show a hole in
the data. An action is unseen at a state if none of the state's many nearest neighbours took it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from qformula.arrays import Floats, Ints, Mask
from qformula.formula.syntax import names
from qformula.formula.table import Table, conform, describe
from qformula.formula.values import Factor, numbers
from qformula.process.log import Log

PROBES = 200
_EXPECTED = 12  # how often an action would occur among the neighbours, at its overall rate
_CELL = 5  # the fewest states that an atlas averages into one centre
_APART = 10  # standard deviations between a factor's levels, and to a missing value


class Space:
    """States as points, in which nearness does not depend on units. It holds no rows."""

    def __init__(self, log: Log) -> None:
        sample = log.sample
        self._columns = {name: describe(sample.states[name]) for name in log.state.columns}
        for name, column in self._columns.items():
            if isinstance(factor := sample.states[name], Factor):
                column["levels"] = list(factor.levels)
        raw = self.raw(sample.states)
        with_spread = [np.nanstd(x) if np.isfinite(x).any() else 0 for x in raw.T]
        is_factor = np.array(["levels" in column for column in self._columns.values()] + [True])
        self.scale = np.where(is_factor | ~np.greater(with_spread, 0), 1 / _APART, with_spread)
        self._low, self._high = np.fmin.reduce(raw), np.fmax.reduce(raw)
        sieved = {name for node in log.state.sieves for name in names(node)}
        self._sieved = np.array([name in sieved for name in self._columns] + [False]) & ~is_factor

    def raw(self, table: Table) -> Floats:
        """(rows, columns + 1). The last is constant, for a formula without a state."""
        columns = (conform(table[name], seen, name) for name, seen in self._columns.items())
        values = [
            column.codes if isinstance(column, Factor) else numbers(column) for column in columns
        ]
        return np.array([*values, np.zeros(table.n)], dtype=float).T

    def points(self, table: Table) -> Floats:
        return np.nan_to_num((self.raw(table) - self._low) / self.scale, nan=-_APART)

    def remote(self, table: Table) -> Mask:
        """Which states are far outside a sieve's data."""
        raw = self.raw(table)
        beyond = np.maximum(self._low - raw, raw - self._high) > (self._high - self._low) / 2
        return np.asarray((beyond & self._sieved).any(axis=1))


@dataclass(frozen=True)
class Atlas:
    """An `Overlap` by neighbourhood, for a learned policy, which must hold no rows."""

    space: Space
    centres: KDTree
    unseen: Mask  # (centres, options)

    def at(self, table: Table) -> tuple[Mask, Mask]:
        """As `Overlap.at`."""
        nearest = self.centres.query(np.clip(self.space.points(table), -1e9, 1e9))[1]
        return self.unseen[nearest], self.space.remote(table)


class Overlap:
    def __init__(self, log: Log) -> None:
        sample, self._space = log.sample, Space(log)
        points = self._space.points(sample.states)[sample.moves.row]
        self._all = _tree(points)
        self._by_action = [
            _tree(points[sample.moves.action == a]) for a in range(len(log.action_counts))
        ]
        rates = np.maximum(log.action_counts, 1) / log.n
        self._neighbours = np.maximum(1.5 * np.sqrt(len(points)), _EXPECTED / rates)
        later = sample.moves.next_row
        picked, self._later_weights = self.probes(sample.states.take(later), np.ones(len(later)))
        self.later = sample.states.take(later[picked])
        self._later_unseen = self._unseen(self._space.points(self.later))

    def _unseen(self, points: Floats) -> Mask:
        """(rows, options)."""
        unseen = np.zeros((len(points), len(self._by_action)), dtype=bool)
        for a, tree in enumerate(self._by_action):
            distance = np.minimum(tree.query(points)[0], 1e9)
            away = distance > 0
            nearer = self._all.query_ball_point(
                points[away], distance[away] * (1 - 1e-9), return_length=True
            )
            unseen[away, a] = nearer > self._neighbours[a]
        return unseen

    def probes(self, table: Table, weights: Floats) -> tuple[Ints, Floats]:
        """A few rows and weights that stand for many, whatever their order."""
        if table.n <= PROBES:
            return np.arange(table.n), weights / weights.sum()
        raw = self._space.raw(table)
        order = np.argsort(
            np.nan_to_num(raw) @ (np.sqrt(np.arange(2, raw.shape[1] + 2)) / self._space.scale)
        )
        places = (np.arange(PROBES) + 0.5) / PROBES * weights.sum()
        return order[np.searchsorted(np.cumsum(weights[order]), places)], np.full(
            PROBES, 1 / PROBES
        )

    def at(self, table: Table) -> tuple[Mask, Mask]:
        """(rows, options): which actions are unseen. (rows,): which states are remote."""
        return self._unseen(self._space.points(table)), self._space.remote(table)

    def atlas(self) -> Atlas:
        centres = np.array(list(_centres(self._all.data)))
        return Atlas(self._space, _tree(centres), self._unseen(centres))

    def later_share(self, chances: Floats) -> float:
        """The share of a policy's later decisions that are unseen, from its chances at `later`."""
        return float(self._later_weights @ (chances * self._later_unseen).sum(axis=1))


def at_stake(first: Floats, later: Floats | float, stake: float, discount: float) -> Floats:
    """How far to move an interval's ends, from the shares of decisions that are unseen.

    Where the log is silent, a reward may be anywhere in the range of those that it shows.
    """
    return stake * (first + later * discount / (1 - discount))


def _centres(points: Floats) -> Iterator[Floats]:
    """The means of small cells, made by halving along the widest direction that allows it."""
    if len(points) >= 2 * _CELL:
        for j in np.argsort(-np.ptp(points, axis=0)):
            x = points[:, j]
            middle = np.median(x)
            for lower in (x <= middle, x < middle):
                if _CELL <= lower.sum() <= len(x) - _CELL:
                    yield from _centres(points[lower])
                    yield from _centres(points[~lower])
                    return
    yield points.mean(axis=0)


def _tree(points: Floats) -> KDTree:
    return KDTree(points, leafsize=32, balanced_tree=False, compact_nodes=False)
