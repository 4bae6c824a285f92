"""How an error at a later stage reaches an earlier stage's coefficients.

These are the derivatives of backward induction, with each person's best option smoothed into the
probability that it is estimated to be best.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from qformula.arrays import Floats
from qformula.engine.problem import Key, Problem


@dataclass(frozen=True)
class Sensitivity:
    """The derivatives of one branch's p coefficients."""

    to_values: dict[int, Floats]  # (n, p) by later stage: to each person's best Q-value
    to_coefficients: dict[Key, Floats]  # (p', p) by regression, the branch's own included


def sensitivity(
    problem: Problem, key: Key, expected: Mapping[Key, Floats], observed: bool
) -> Sensitivity:
    """Follow the chain rule forward in time from the branch `key`.

    `expected` holds each later branch's (n, p) basis, averaged over which option may be best.
    """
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
