"""How an error at a later stage reaches an earlier stage's coefficients.

These are the derivatives of backward induction, with each person's best option smoothed into the
probability that it is estimated to be best.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qformula.arrays import Floats, sum_by
from qformula.engine.batch import full_sample
from qformula.engine.induction import Induction
from qformula.engine.logistic import class_scores
from qformula.engine.problem import Key, Problem
from qformula.engine.scores import Linearised

_NUDGE = 1e-3  # in the root mean square of the log odds


@dataclass(frozen=True)
class Sensitivity:
    """The derivatives of one branch's p coefficients."""

    to_values: dict[int, Floats]  # (n, p) by later stage: to each person's best Q-value
    to_coefficients: dict[Key, Floats]  # (p', p) by regression, the branch's own included


def sensitivity(
    problem: Problem,
    key: Key,
    fits: Mapping[Key, Linearised],
    expected: Mapping[Key, Floats],
    observed: bool,
) -> Sensitivity:
    """Follow the chain rule forward in time from the branch `key`.

    `expected` holds the (n, p) slope of each later branch's best Q-value in its coefficients.
    """
    to_target = fits[key].lever
    found = Sensitivity({}, {key: np.eye(to_target.shape[1])})
    for s in range(key[0] + 1, len(problem.stages)):
        to_value = to_target
        for other, imputation in problem.imputations.items():
            if other[0] == s:
                found.to_coefficients[other] = onward = imputation.recipients.T @ to_target
                to_value = to_value + fits[other].lever @ onward
        found.to_values[s] = to_value
        branches = [(s, b) for b in range(len(problem.stages[s].decisions))]
        for other in branches:
            through_fit = fits[other].slope.T @ to_value if observed else 0
            found.to_coefficients[other] = expected[other].T @ to_value - through_fit
        if s + 1 < len(problem.stages):
            own = problem.stages[s].own_target(observed, slice(None))
            to_target = to_value * (0 if own is None else own[:, None])
            for other in branches:
                to_target += fits[other].lever @ found.to_coefficients[other]
    return found


def nuisance_scores(point: Induction, earliest: int) -> dict[Key, Floats]:
    """(units, p) for each branch: the error that reaches it from the fitted propensities and
    chances of staying. The derivatives come from nudging those models and refitting."""
    problem, total = point.batch.problem, defaultdict[Key, Any](float)
    for key, classes in problem.nuisances.items():
        size = point.solutions[key].coefficients.shape[1]
        step = _NUDGE * np.sqrt(classes.regression.members.sum())
        nudges = {key: step * np.vstack([np.eye(size), -np.eye(size)])}
        fits = Induction(full_sample(problem, 2 * size), point.rule, nudges).fit(earliest)
        scores = sum_by(problem.units, class_scores(point.solutions[key], classes), problem.n_units)
        for branch in fits.solutions.keys() & problem.decisions.keys():
            up, down = np.split(fits.solutions[branch].coefficients, 2)
            total[branch] = total[branch] + scores @ (up - down) / (2 * step)
    return total
