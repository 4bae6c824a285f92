"""The one backward induction. The point estimate is a batch of one; a bootstrap is other counts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from qformula.arrays import Floats, Ints, Mask
from qformula.engine import balancing
from qformula.engine.batch import Batch, Equation, Solution, mean
from qformula.engine.carry import CarryRule, carried_value, predictor, predictors
from qformula.engine.learners import Learned, fit_learner
from qformula.engine.least_squares import sandwich, solve, solve_given
from qformula.engine.logistic import fit_binomial, fit_classes, probabilities
from qformula.engine.problem import Key, Problem

_LEAST_UNSEEN = 0.05


def _backwards(problem: Problem, earliest: int) -> list[Key]:
    """The regressions in the order of fitting. An imputation serves only the stage before it."""
    needed = (k for k in problem.regressions if k[0] + (k in problem.decisions) > earliest)
    return sorted(needed, key=lambda key: (-key[0], key[1]))


@dataclass
class Induction:
    """A batch's fits, filled in from the last stage backwards.

    What people carry back is recomputed for each tile of rows, never stored, so that memory does
    not grow with resamples times people. `noise` holds errors to add to some fits' coefficients
    before anything uses them.
    """

    batch: Batch
    rule: CarryRule
    noise: Mapping[Key, Floats] = field(default_factory=dict)
    solutions: dict[Key, Solution] = field(default_factory=dict)
    learned: dict[Key, Learned] = field(default_factory=dict)
    _covariances: dict[Key, Floats] = field(default_factory=dict)

    def fit(self, earliest: int = 0) -> Induction:
        """Fit the models for treatment and retention, then the stages back to `earliest`."""
        problem, unweighted = self.batch.problem, self.batch
        for key, classes in problem.nuisances.items():
            self._keep(key, fit_classes(unweighted, classes))
        if problem.retention:
            self.batch = unweighted.weighted(self._so_far().staying_weights)
        for key in _backwards(problem, earliest):
            self._fit(key)
        return self

    def under(self, rule: CarryRule) -> Induction:
        """Every stage under another rule, keeping whatever of these fits no rule affects."""
        problem = self.batch.problem
        other = Induction(
            self.batch, rule, solutions={k: self.solutions[k] for k in problem.nuisances}
        )
        for key in _backwards(problem, 0):
            known = self.solutions.get(key)
            is_last = key[0] == len(problem.stages) - 1 and key in problem.decisions
            if is_last and key in self.learned:
                other.learned[key] = self.learned[key]
            elif is_last and known is not None:
                other.solutions[key] = known
            elif known is not None and known.equation.regression.floor is None:
                equation = replace(known.equation, target=partial(other._so_far().target, key))
                other.solutions[key] = solve_given(equation, known.gram, known.restored)
            else:
                other._fit(key)
        return other

    def _so_far(self) -> Induction:
        """The fits made until now. Were the next to refer to this whole record, of which it is a
        part, the cycle would keep a batch's counts in memory long after their use."""
        return replace(self, solutions=dict(self.solutions), learned=dict(self.learned))

    def _fit(self, key: Key) -> None:
        problem, later = self.batch.problem, self._so_far()
        equation = Equation(self.batch, problem.regressions[key], partial(later.target, key))
        decision = problem.decisions.get(key)
        if decision is not None and decision.flexible is not None:
            self.learned[key] = fit_learner(self.batch, decision, equation.target)
            return
        if decision is not None and problem.balance is not None:
            propensity = partial(later.propensity, key)
            if problem.balance == "dwols":
                weights = partial(balancing.overlap_weights, decision, propensity)
                equation = replace(equation, batch=self.batch.weighted(weights))
            else:
                equation = replace(
                    equation, instrument=partial(balancing.instrument, decision, propensity)
                )
        self._keep(key, self._solve(key, equation))

    def _solve(self, key: Key, equation: Equation) -> Solution:
        if equation.regression.floor is not None:
            return fit_binomial(equation)
        if len(self.batch) > 1 and key in self.batch.problem.nested:
            later, within = self.batch.problem.nested[key]
            if not (known := self.solutions[later]).restored.any():
                return solve_given(equation, within.T @ known.gram @ within, known.restored)
        return solve(equation)

    def _keep(self, key: Key, solution: Solution) -> None:
        if key in self.noise:
            solution.coefficients[:] += self.noise[key]
        self.solutions[key] = solution

    def _chances(self, key: Key, rows: slice) -> Floats:
        classes = self.batch.problem.nuisances[key]
        basis, allowed = classes.regression.basis[rows], classes.allowed[:, rows]
        fit = self.solutions[key]
        chances = probabilities(fit.coefficients, basis, allowed)
        if fit.separated.any():  # someone left out of a separated fit may do what it rules out
            unseen = fit.separated[:, None] & (self.batch.row_counts(rows) == 0)
            chances = np.maximum(chances, _LEAST_UNSEEN * unseen * allowed[:, None])
        return chances

    def propensity(self, key: Key, rows: slice) -> Floats:
        """(options, B or 1, t): the chance of each option at a branch."""
        source = self.batch.problem.propensities[key]
        return self._chances(source, rows) if isinstance(source, tuple) else source[:, None, rows]

    def staying_weights(self, rows: slice) -> Floats:
        """(B, t): one over the chance of staying, for those who stayed; zero for the rest."""
        problem, weights = self.batch.problem, np.ones((1, 1))
        for key in problem.retention:
            stayed = problem.nuisances[key].outcome[rows] == 1
            weights = weights * stayed / np.where(stayed, self._chances(key, rows)[1], 1)
        return weights

    def target(self, key: Key, rows: slice) -> Floats:
        """A branch regresses on its reward plus what the next stage carries back; an imputation,
        on what its own stage carries back."""
        decision = self.batch.problem.decisions.get(key)
        if decision is None:
            return self._known(key[0], rows)
        return self._plus_later(key[0], decision.response, rows)

    def q_values(self, key: Key, rows: slice) -> Floats:
        """(k, B, t) by slot; zero for people who have none."""
        if key in self.learned:
            return self.learned[key].q_values[:, :, rows]
        decision = self.batch.problem.decisions[key]
        values = predictors(decision, self.solutions[key].coefficients, rows)
        return mean(decision.regression, values) * (decision.shares[0, rows] > 0)

    def q_value(self, key: Key, slot: Ints, rows: slice) -> Floats:
        """(B, t) in each person's (B or 1, t) slot."""
        if key in self.learned:
            return np.take_along_axis(self.q_values(key, rows), slot[None], axis=0)[0]
        decision = self.batch.problem.decisions[key]
        value = predictor(decision, self.solutions[key].coefficients, slot, rows)
        return mean(decision.regression, value) * (decision.shares[0, rows] > 0)

    def covariance(self, key: Key) -> Floats:
        """(B, q, q) for a branch's tailoring coefficients, taking its target as given."""
        if key not in self._covariances:
            q = self.batch.problem.decisions[key].n_tailoring
            self._covariances[key] = sandwich(self.solutions[key], q)
        return self._covariances[key]

    def mishaps(self, s: int) -> Mask:
        """(B, 2): which resamples lost a cell, and which were separated, in a fit that stage `s`
        depends on."""
        imputations = self.batch.problem.imputations
        flags = [
            (solution.restored, solution.separated)
            for key, solution in self.solutions.items()
            if key[0] < 0 or key[0] > s or (key[0] == s and key not in imputations)
        ]
        return np.asarray(np.any(flags, axis=0)).T

    def _plus_later(self, s: int, reward: Floats, rows: slice) -> Floats:
        """A reward, plus what the stage after `s` carries back."""
        problem = self.batch.problem
        if s + 1 == len(problem.stages):
            return reward[None, rows]
        value = self._known(s + 1, rows)
        for key, imputation in problem.imputations.items():
            if key[0] == s + 1:
                value += self.solutions[key].coefficients @ imputation.recipients[rows].T
        if reward[rows].any():  # early stages often have none
            value += reward[rows]
        return value

    def _known(self, s: int, rows: slice) -> Floats:
        """(B, t): what stage `s` carries back for everyone who needs no imputation."""
        stage, parts = self.batch.problem.stages[s], []
        for b, decision in enumerate(stage.decisions):
            parts.append(self._chosen((s, b), rows))
            if self.rule.observed:  # the residual, but for the later stages' part, added below
                parts[-1] += decision.response[rows] - self._fitted((s, b), rows)
        value = sum(parts[1:], parts[0])
        own = stage.own_target(self.rule.observed, rows)
        if own is not None:
            value += self._plus_later(s, stage.passed_reward, rows) * own
        return value

    def _chosen(self, key: Key, rows: slice) -> Floats:
        """(B, t): a branch's fitted Q-values, reduced to one by the rule."""
        if self.rule.regime is not None:
            return self.q_value(key, self.rule.regime[key][:, rows], rows)
        if key in self.learned:
            return np.asarray(self.q_values(key, rows).max(axis=0))
        decision, shrink = self.batch.problem.decisions[key], self.rule.shrinkage
        covariance = self.covariance(key) if shrink else None
        value = carried_value(decision, self.solutions[key].coefficients, covariance, shrink, rows)
        if decision.regression.floor is None:
            return value
        return mean(decision.regression, value) * (decision.shares[0, rows] > 0)

    def _fitted(self, key: Key, rows: slice) -> Floats:
        """(B, t): the regression's fitted values; zero outside it."""
        decision = self.batch.problem.decisions[key]
        regression = decision.regression
        if key in self.learned:
            fitted = self.q_value(key, decision.received[None, rows], rows)
        else:
            fitted = mean(regression, self.solutions[key].coefficients @ regression.basis[rows].T)
        return np.asarray(fitted * regression.members[rows])
