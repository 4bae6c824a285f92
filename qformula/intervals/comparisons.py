"""How a branch's options compare for each person, given the noise in its coefficients.

Other values of the tailoring coefficients are written as steps from the estimate, in coordinates
where the estimate's errors are uncorrelated with variance 1.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from qformula.arrays import Floats, Ints
from qformula.engine.problem import Decision

TINY = 1e-300
_CELLS = 2**18


@dataclass(frozen=True)
class Comparisons:
    decision: Decision
    estimate: Floats  # (q,)
    root: Floats  # (q, q) the square root of its covariance

    def among(self, rows: Ints | slice) -> Ties:
        decision = self.decision
        contrasts = np.concatenate([0 * decision.contrasts[:1, rows], decision.contrasts[:, rows]])
        values, slopes = contrasts @ self.estimate, contrasts @ self.root
        if decision.offsets is not None:
            values[1:] += decision.offsets[1:, rows]
        in_use = decision.shares[:, rows] > 0
        spread = np.array([np.linalg.norm(slopes - slope, axis=2) for slope in slopes])
        return Ties(np.where(in_use, values, -np.inf), slopes, spread * in_use)

    def expected_basis(self) -> Floats:
        """(n, p): each person's basis, averaged over which option is estimated to be best."""
        basis, contrasts = self.decision.base.copy(), self.decision.contrasts
        step = max(1, _CELLS // len(self.decision.shares) ** 2)
        for start in range(0, len(basis), step):
            rows = slice(start, start + step)
            chances = self.among(rows).chances()[1:, :, None]
            basis[rows, -len(self.estimate) :] += (chances * contrasts[:, rows]).sum(axis=0)
        return basis


@dataclass(frozen=True)
class Ties:
    """t people's Q-values, relative to their first option, as linear functions of the step."""

    at_estimate: Floats  # (k, t); minus infinity in slots that are not in use
    slopes: Floats  # (k, t, q)
    spread: Floats  # (k, k, t) the standard error of each gap

    def chances(self, step: Floats | None = None) -> Floats:
        """(k, t): each option's chance of being estimated best. Exact for two options; for more,
        its contests with the others are taken to be independent."""
        in_use = np.isfinite(self.at_estimate)
        values = np.where(in_use, self.at_estimate, 0)
        values += 0 if step is None else self.slopes @ step
        leads = np.clip(values[:, None] - values, -30 * self.spread, 30 * self.spread)
        wins = special.ndtr(leads / (self.spread + TINY)).prod(axis=1) * in_use
        return np.asarray(wins / (wins.sum(axis=0) + TINY))

    def optimism(self, steps: Floats) -> tuple[Floats, Floats]:
        """At (J, q) steps: each person's (J, t) bias, and its (k, J, t) slope in each Q-value.

        One rival adds E(noise - gap)+ to the maximum, exactly. Several add about the root of the
        sum of squares: within 6% for up to eight tied options, and exact for a 2 x 2 factorial.
        """
        values = steps @ self.slopes.transpose(0, 2, 1) + self.at_estimate[:, None, :]
        best, top = np.zeros(values.shape[1:], dtype=int), values[0]
        for option in range(1, len(values)):
            best, top = (
                np.where(values[option] > top, option, best),
                np.maximum(top, values[option]),
            )
        rivals = np.arange(len(values) - 1)[:, None, None]
        after = rivals >= best  # rivals skip the best option's slot
        spread = self.spread[best, rivals + after, np.arange(values.shape[2])]
        z = np.minimum(top - np.where(after, values[1:], values[:-1]), 30 * spread) / (
            spread + TINY
        )
        upset = special.ndtr(-z)
        added = spread * (np.exp(-z * z / 2) / np.sqrt(2 * np.pi) - z * upset)
        bias = np.sqrt((added * added).sum(axis=0))
        pull = upset * added / (bias + TINY)
        slope = (np.arange(len(values))[:, None, None] == best) * -pull.sum(axis=0)
        slope[1:] += pull * after
        slope[:-1] += pull * ~after
        return bias, slope
