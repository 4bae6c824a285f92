"""The sieve estimate of a fixed policy's Q-function: a linear solve of its Bellman equation."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from qformula.arrays import Floats
from qformula.errors import DataError
from qformula.process.basis import Basis
from qformula.process.batches import Batch, Batches
from qformula.process.policies import Policy
from qformula.process.spec import Method

_RIDGE = 0.02  # pseudo-observations for each basis function, times (1 - discount)
_SLIGHT = 1e-3  # of that, for a formula without a sieve, which has no empty corners to steady
_PUBLISHED_RIDGE = 1e-9
_MOST_LEVERAGE = 0.99


@dataclass(frozen=True)
class Solution:
    """Q(x, a) = centre + phi(x) @ slopes[:, a]."""

    basis: Basis
    policy: Policy
    centre: float
    slopes: Floats  # (L, options)
    bread: Floats  # (p, p) the inverse of the Bellman matrix, which is not symmetric
    hat: Floats | None  # (options, L, L) for each transition's leverage
    most_leverage: float
    prior_variance: float  # of the ridge's pseudo-observations, times their squared weight

    def targets(self, batch: Batch) -> Floats:
        """(transitions,): the reward plus the next state's discounted value."""
        value = self.centre + (batch.times(self.slopes) * self.policy(batch.states)).sum(axis=1)
        return batch.moves.reward + batch.moves.discount * value[batch.moves.next_row]

    def residuals(self, batch: Batch) -> Floats:
        return self.targets(batch) - self.centre - batch.taken(batch.times(self.slopes))

    def direction(self, loads: Floats) -> Floats:
        """How the scores move sum(loads * slopes). Both are (queries, options, L)."""
        stacked = self.basis.loadings.reshape(-1, len(self.bread))
        return np.asarray(loads.reshape(len(loads), -1) @ stacked @ self.bread @ stacked.T).reshape(
            loads.shape
        )


def _sums(
    basis: Basis, policy: Policy, centre: float, batches: Iterable[Batch]
) -> tuple[Floats, Floats]:
    """By action, the sums of phi times the response (L,), and times the next state's u (L, p)."""
    m, size, p = basis.loadings.shape
    moment = np.zeros((m, size))
    pairs: dict[tuple[int, int], Floats] = {}  # by the action, and the policy's next
    for batch in batches:
        moves, chances, raw = batch.moves, policy(batch.states), batch.raw.T
        # Centred rewards make the ridge shrink towards a constant, not towards zero.
        moment += batch.moments(moves.weight * (moves.reward - centre * (1 - moves.discount)), m)
        for a, members, _ in batch.groups:
            here, following = moves.row[members], moves.next_row[members]
            carried = chances[following] * moves.discount[members, None]  # whose weights are one
            for b in np.flatnonzero(carried.any(axis=0)).tolist():
                k = np.flatnonzero(carried[:, b])
                later = raw.take(following[k], axis=1, mode="clip")
                later *= carried[k, b]
                pairs[a, b] = (
                    pairs.get((a, b), 0) + raw.take(here[k], axis=1, mode="clip") @ later.T
                )
    onward = np.zeros((m, size, p))
    for (a, b), product in pairs.items():
        onward[a] += basis.transform.T @ product @ basis.transform @ basis.loadings[b]
    return moment, onward


def solve(batches: Batches, policy: Policy, method: Method) -> Solution:
    basis, log = batches.basis, batches.log
    p, centre = basis.loadings.shape[2], log.rewards.centre
    sums = partial(_sums, basis, policy, centre)
    (_, gram), (moment, onward) = batches.total(sums, "Solving for the value")
    stacked = basis.loadings.reshape(-1, p)
    usual = _RIDGE * (1 - log.process.discount)
    strength = 1 if log.state.sieves else _SLIGHT
    ridge = _PUBLISHED_RIDGE if method.published else strength * usual
    regression = basis.combine(gram) + ridge * basis.penalty
    try:
        bread = np.asarray(np.linalg.inv(regression - stacked.T @ onward.reshape(-1, p)), float)
    except np.linalg.LinAlgError:
        raise DataError("The log cannot identify this policy's value. Use fewer terms.") from None
    slopes = (basis.loadings @ (bread @ (moment.ravel() @ stacked))).T
    if method.published:
        return Solution(basis, policy, centre, slopes, bread, None, 0, 0)
    hat = basis.loadings @ np.linalg.inv(regression) @ basis.loadings.transpose(0, 2, 1)
    # Where the ridge stands in for data, Q may lie surprise / sqrt(usual) from its constant.
    prior_variance = (ridge * log.rewards.surprise) ** 2 / usual
    most_leverage = _MOST_LEVERAGE if log.state.sieves else 1 - ridge / 10
    return Solution(basis, policy, centre, slopes, bread, hat, most_leverage, prior_variance)
