"""Where the log says nothing about an action, judged without the formula.

A formula extrapolates with confidence, so its standard error cannot be trusted to show a hole in
the data. An action is unseen at a state if none of the state's many nearest neighbours took it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from qformula import limits
from qformula.arrays import Floats, Ints, Mask
from qformula.formula.syntax import names
from qformula.formula.table import Table, conform, describe
from qformula.formula.values import Factor, numbers
from qformula.process.log import Log

PROBES = 200
_EXPECTED = 12  # how often an action would occur among the neighbours, at its overall rate
_CELL = 5  # the fewest states, and subjects, that an atlas averages into one centre
_CELLS = 512  # the most centres
_SURVEYED = 4_000  # states from which an atlas learns what is unseen
_APART = 10  # standard deviations between a factor's levels, and to a missing value


@dataclass(frozen=True)
class Space:
    """States as points, in which nearness does not depend on units. It holds no rows.

    Each array is (columns + 1,). The last coordinate is constant, for a formula without a state.
    """

    columns: dict[str, dict[str, Any]]
    scale: Floats
    low: Floats
    high: Floats
    sieved: Mask

    @classmethod
    def of(cls, log: Log) -> Space:
        states = log.sample.states
        columns = {name: describe(states[name]) for name in log.state.columns}
        for name, column in columns.items():
            if isinstance(factor := states[name], Factor):
                column["levels"] = list(factor.levels)
        raw = _raw(columns, states)
        with_spread = [np.nanstd(x) if np.isfinite(x).any() else 0 for x in raw.T]
        is_factor = np.array(["levels" in column for column in columns.values()] + [True])
        scale = np.where(is_factor | ~np.greater(with_spread, 0), 1 / _APART, with_spread)
        # The range is rounded outwards, since its exact ends are somebody's values.
        step = 2 ** np.floor(np.log2(scale / 8))
        low, high = np.floor(np.fmin.reduce(raw) / step), np.ceil(np.fmax.reduce(raw) / step)
        in_sieves = {name for node in log.state.sieves for name in names(node)}
        sieved = np.array([name in in_sieves for name in columns] + [False]) & ~is_factor
        return cls(columns, scale, low * step, high * step, sieved)

    def raw(self, table: Table) -> Floats:
        return _raw(self.columns, table)

    def points(self, table: Table) -> Floats:
        return np.nan_to_num((self.raw(table) - self.low) / self.scale, nan=-_APART)

    def remote(self, table: Table) -> Mask:
        """Which states are far outside a sieve's data."""
        raw = self.raw(table)
        beyond = np.maximum(self.low - raw, raw - self.high) > (self.high - self.low) / 2
        return np.asarray((beyond & self.sieved).any(axis=1))


def _raw(columns: dict[str, dict[str, Any]], table: Table) -> Floats:
    """(rows, columns + 1)."""
    found = (conform(table[name], seen, name) for name, seen in columns.items())
    values = [column.codes if isinstance(column, Factor) else numbers(column) for column in found]
    raw = np.array([*values, np.zeros(table.n)], dtype=float).T
    return np.where(np.abs(raw) > limits.MAGNITUDE, np.nan, raw)


@dataclass(frozen=True)
class Atlas:
    """An `Overlap` by neighbourhood, for a learned policy, which must hold no rows."""

    space: Space
    centres: Floats  # (cells, columns + 1)
    unseen: Mask  # (cells, options) anywhere in the cell

    @cached_property
    def _nearest(self) -> KDTree:
        return _tree(self.centres)

    def cells(self, table: Table) -> Ints:
        return np.asarray(self._nearest.query(np.clip(self.space.points(table), -1e9, 1e9))[1])


class Overlap:
    def __init__(self, log: Log) -> None:
        sample, self._space = log.sample, Space.of(log)
        self._sample = sample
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

    def atlas(self) -> tuple[Atlas, Table]:
        """Also each cell's outermost state, where the log says least. That is not for keeping."""
        points, moves = self._all.data, self._sample.moves
        # With few subjects, cells that each spanned five of them would be too coarse to show holes.
        subjects = min(_CELL, len(np.unique(moves.subject)) // 4)
        fewest = max(_CELL, -(-len(points) // _CELLS))
        cells = list(_cells(points, moves.subject, np.arange(len(points)), fewest, subjects))
        centres = np.array([points[cell].mean(axis=0) for cell in cells])
        unseen, surveyed = self._unseen(centres), points[:: -(-len(points) // _SURVEYED)]
        np.logical_or.at(unseen, _tree(centres).query(surveyed)[1], self._unseen(surveyed))
        distance = np.linalg.norm(points - points.mean(axis=0), axis=1)
        outermost = moves.row[[cell[distance[cell].argmax()] for cell in cells]]
        return Atlas(self._space, centres, unseen), self._sample.states.take(outermost)

    def later_share(self, chances: Floats) -> float:
        """The share of a policy's later decisions that are unseen, from its chances at `later`."""
        return float(self._later_weights @ (chances * self._later_unseen).sum(axis=1))


def at_stake(first: Floats, later: Floats | float, stake: float, discount: float) -> Floats:
    """How far to move an interval's ends, from the shares of decisions that are unseen.

    Where the log is silent, a reward may be anywhere in the range of those that it shows.
    """
    return stake * (first + later * discount / (1 - discount))


def _cells(
    points: Floats, subject: Ints, rows: Ints, fewest: int, fewest_subjects: int
) -> Iterator[Ints]:
    """The rows of small cells, made by halving along the widest direction that allows it.

    A cell mixes subjects, or its centre would show one person's age or weight.
    """
    if len(rows) >= 2 * fewest:
        for j in np.argsort(-np.ptp(points[rows], axis=0)):
            x = points[rows, j]
            middle = np.median(x)
            for lower in (x <= middle, x < middle):
                halves = rows[lower], rows[~lower]
                if all(
                    len(half) >= fewest and len(np.unique(subject[half])) >= fewest_subjects
                    for half in halves
                ):
                    for half in halves:
                        yield from _cells(points, subject, half, fewest, fewest_subjects)
                    return
    yield rows


def _tree(points: Floats) -> KDTree:
    return KDTree(points, leafsize=32, balanced_tree=False, compact_nodes=False)
