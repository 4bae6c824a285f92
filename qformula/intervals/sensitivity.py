"""How an error at a later stage reaches an earlier stage's coefficients.

These are the derivatives of backward induction, with each person's best option smoothed into the
probability that it is estimated to be best.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from qformula.arrays import Floats
from qformula.engine.carry import gaps
from qformula.engine.problem import Decision, Key, Problem

_TILE_ROWS = 2**12


@dataclass(frozen=True)
class Sensitivity:
    """The derivatives of one branch's p coefficients."""

    to_values: dict[int, Floats]  # (n, p) by later stage: to each person's best Q-value
    to_coefficients: dict[Key, Floats]  # (p', p) by regression, the branch's own included


def expected_basis(decision: Decision, draws: Floats) -> Floats:
    """(n, p): the basis under the best option, averaged over (B, p) draws of the coefficients."""
    basis = decision.base.copy()
    for start in range(0, len(basis), _TILE_ROWS):
        rows = slice(start, start + _TILE_ROWS)
        above_first = np.array(gaps(decision, draws, rows))
        wins = (above_first > 0) & (above_first == above_first.max(axis=0))
        shares = (wins / np.maximum(wins.sum(axis=0), 1)).mean(axis=1)
        basis[rows, -decision.n_tailoring :] += np.einsum(
            "kt,ktq->tq", shares, decision.contrasts[:, rows]
        )
    return basis


def sensitivity(
    problem: Problem, key: Key, expected: Mapping[Key, Floats], observed: bool
) -> Sensitivity:
    """Follow the chain rule forward in time from the branch `key`."""
    weights = problem.case_weights[:, None]
    to_target = weights * problem.regressions[key].basis
    found = Sensitivity({}, {key: np.eye(to_target.shape[1])})
    for s in range(key[0] + 1, len(problem.stages)):
        to_value = to_target
        for other, imputation in problem.imputations.items():
            if other[0] == s:
                found.to_coefficients[other] = onward = imputation.recipients.T @ to_target
                to_value = to_value + weights * imputation.regression.basis @ onward
        found.to_values[s] = to_value
        own = problem.stages[s].own_target(observed, slice(None))
        to_target = to_value * (0 if own is None else own[:, None])
        for b, decision in enumerate(problem.stages[s].decisions):
            basis = decision.regression.basis
            carried = expected[s, b] - basis if observed else expected[s, b]
            found.to_coefficients[s, b] = onward = carried.T @ to_value
            to_target += weights * basis @ onward
    return found
