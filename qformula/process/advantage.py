"""A learned policy applied to states: Q-values, and the best action's lead with its interval."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from qformula.arrays import Floats, Mask, distinct_rows
from qformula.errors import DataError
from qformula.formula.table import Table
from qformula.process.iteration import Greedy
from qformula.process.overlap import Atlas, at_stake
from qformula.process.scores import ScoreSums, margin
from qformula.results.rule import RESULT_COLUMNS

_STATES_AT_ONCE = 512


@dataclass(frozen=True)
class Adviser:
    """A greedy policy, with the score sums of its own Bellman equation."""

    greedy: Greedy
    sums: ScoreSums
    clustered: bool
    level: float
    atlas: Atlas
    later_unseen: float  # the share of its later decisions for which the log has no such action
    stake: float
    discount: float

    def _parts(self, table: Table) -> list[Table]:
        self.greedy.basis.features.design.require_known_levels(
            table, self.greedy.options.treatments
        )
        starts = range(0, table.n, _STATES_AT_ONCE)
        return [table.subset(np.arange(s, min(s + _STATES_AT_ONCE, table.n))) for s in starts] or [
            table
        ]

    def _q(self, table: Table, phi: Floats) -> Floats:
        return np.where(
            self.greedy.open_to(table), self.greedy.centre + phi @ self.greedy.slopes, np.nan
        )

    def predict(self, table: Table) -> pd.DataFrame:
        options = self.greedy.options
        values = np.vstack([self._q(part, self.greedy.basis(part)) for part in self._parts(table)])
        return pd.DataFrame(
            values, table.index, pd.Index(options.labels, name=options.treatments[0])
        )

    def recommend(self, table: Table) -> pd.DataFrame:
        options = self.greedy.options
        (name,) = options.treatments
        if name in RESULT_COLUMNS:
            raise DataError(f"The treatment {name!r} has a result column's name. Rename it.")
        found = [self._advantage(part) for part in self._parts(table)]
        best, figures, standing = (np.concatenate(column) for column in zip(*found, strict=True))
        first, kind = distinct_rows(standing)
        sets = np.empty(len(first), dtype=object)
        for i, row in enumerate(first):
            sets[i] = tuple(options.labels[a] for a in np.flatnonzero(standing[row])) or None
        action = pd.Series(np.array([*options.labels, np.nan], dtype=object)[best]).infer_objects()
        results = (*figures.T, figures[:, 1] > 0, sets[kind])
        return pd.DataFrame(
            {name: action.array, **dict(zip(RESULT_COLUMNS, results, strict=True))}, table.index
        )

    def _advantage(self, table: Table) -> tuple[np.ndarray, Floats, Mask]:
        """The best action; (rows, 3) its lead and interval; (rows, options) those not ruled out.

        As in a trial, the best meets each of its k - 1 rivals at level 1 - alpha / (k - 1).
        """
        greedy, phi = self.greedy, self.greedy.basis(table)
        q = self._q(table, phi)
        available = ~np.isnan(q)
        best = np.where(available.any(axis=1), greedy.best(q, available), -1)
        allowed = greedy.options.allowed(table, greedy.gate).T & (best >= 0)[:, None]
        rivals, standing = available.sum(axis=1) - 1, allowed.copy()
        figures, unit = np.full((table.n, 3), np.inf), np.eye(q.shape[1])
        unseen, remote = self.atlas.at(table)
        for rival in range(q.shape[1]):
            if not len(rows := np.flatnonzero(available[:, rival] & (best != rival))):
                continue
            own, other = (unit[a, :, None] * phi[rows, None, :] for a in (best[rows], [rival]))
            # A contrast gives each subject no net weight, so their reach is taken from its halves.
            reach = self.sums.spread([own]).reach + self.sums.spread([other]).reach
            spread = replace(self.sums.spread([own - other]), reach=reach)
            half = margin(spread, 1 - (1 - self.level) / rivals[rows], self.clustered)[1]
            first = unseen[rows, best[rows]] * 1.0 + unseen[rows, rival]
            half = half + at_stake(first, self.later_unseen, self.stake, self.discount)
            half[remote[rows]] = np.inf
            lead = greedy.sign * (q[rows, best[rows]] - q[rows, rival])
            lead = np.where(np.abs(lead) <= greedy.resolution, 0, lead)
            figures[rows] = np.minimum(figures[rows], np.array([lead, lead - half, lead + half]).T)
            standing[rows, rival] = lead <= half
        # Against an action that the log never shows, the advantage is unknown.
        figures[(rivals < 1) | (allowed & ~available).any(axis=1)] = np.nan
        return best, figures, standing
