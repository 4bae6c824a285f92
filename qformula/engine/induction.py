"""The one backward induction. The point estimate is a batch of one; a bootstrap is other counts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from qformula.arrays import Floats, Mask
from qformula.engine.carry import CarryRule, carried_value
from qformula.engine.least_squares import Batch, Solution, sandwich, solve
from qformula.engine.problem import Key, Problem


@dataclass
class Induction:
    """A batch's fits, filled in from the last stage backwards.

    What people carry back is recomputed for each tile of rows, never stored, so that memory does
    not grow with resamples times people. `noise` holds (B, p) errors to add to some regressions'
    coefficients before they are carried back.
    """

    batch: Batch
    rule: CarryRule
    noise: Mapping[Key, Floats] = field(default_factory=dict)
    solutions: dict[Key, Solution] = field(default_factory=dict)
    _covariances: dict[Key, Floats] = field(default_factory=dict)

    def fit(self, earliest: int = 0) -> Induction:
        """Fit the stages from the last back to `earliest`."""
        problem = self.batch.problem
        for key in sorted(problem.regressions, key=lambda key: (-key[0], key[1])):
            if key[0] > earliest or (key[0] == earliest and key in problem.decisions):
                solution = solve(self.batch, problem.regressions[key], partial(self.target, key))
                if key in self.noise:
                    solution.coefficients[:] += self.noise[key]
                self.solutions[key] = solution
        return self

    def target(self, key: Key, rows: slice) -> Floats:
        """A branch regresses on its reward plus what the next stage carries back; an imputation,
        on what its own stage carries back."""
        decision = self.batch.problem.decisions.get(key)
        if decision is None:
            return self._known(key[0], rows)
        return self._plus_later(key[0], decision.response, rows)

    def residuals(self, key: Key) -> Floats:
        """(n,) for a batch of one; zero outside the regression."""
        regression = self.batch.problem.regressions[key]
        fitted = regression.basis @ self.solutions[key].coefficients[0]
        return (self.target(key, slice(None))[0] - fitted) * regression.members

    def covariance(self, key: Key) -> Floats:
        """(B, q, q) for a branch's tailoring coefficients, taking its target as given."""
        if key not in self._covariances:
            decision, target = self.batch.problem.decisions[key], partial(self.target, key)
            self._covariances[key] = sandwich(
                self.batch, decision.regression, target, self.solutions[key], decision.n_tailoring
            )
        return self._covariances[key]

    def restored(self, s: int) -> Mask:
        """(B,): which resamples lost a cell in a regression that stage `s` depends on."""
        decisions = self.batch.problem.decisions
        flags = [
            solution.restored
            for key, solution in self.solutions.items()
            if key[0] > s or (key[0] == s and key in decisions)
        ]
        return np.asarray(np.any(flags, axis=0))

    def _plus_later(self, s: int, reward: Floats, rows: slice) -> Floats:
        """A reward, plus what the stage after `s` carries back."""
        problem = self.batch.problem
        if s + 1 == len(problem.stages):
            return reward[None, rows]
        value = self._known(s + 1, rows)
        for key, imputation in problem.imputations.items():
            if key[0] == s + 1:
                value += self.solutions[key].coefficients @ imputation.recipients[rows].T
        value += reward[rows]
        return value

    def _known(self, s: int, rows: slice) -> Floats:
        """(B, t): what stage `s` carries back for everyone who needs no imputation."""
        stage, shrink = self.batch.problem.stages[s], self.rule.shrinkage
        parts = []
        for b, decision in enumerate(stage.decisions):
            coefficients = self.solutions[s, b].coefficients
            covariance = self.covariance((s, b)) if shrink else None
            parts.append(carried_value(decision, coefficients, covariance, shrink, rows))
            if self.rule.observed:  # the residual, but for the later stages' part, added below
                parts[-1] -= coefficients @ decision.regression.basis[rows].T
                parts[-1] += decision.response[rows]
        value = sum(parts[1:], parts[0])
        own = stage.own_target(self.rule.observed, rows)
        if own is not None:
            value += self._plus_later(s, stage.passed_reward, rows) * own
        return value


def full_sample(problem: Problem) -> Batch:
    """Everyone counted once."""
    return Batch(problem, np.ones((1, problem.n_units), dtype=np.uint8))
