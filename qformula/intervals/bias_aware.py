"""The default interval: a t interval that allows for the worst bias that near ties could cause.

It is built on the hard-max fit whatever the estimator, since all four estimate the same
coefficients and a threshold's bias is the harder to bound. ``docs/intervals.md`` has the method and
its measured coverage; rerun ``benchmarks/coverage.py`` after changing a constant here.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import special

from qformula.arrays import Floats
from qformula.engine.carry import CarryRule
from qformula.engine.induction import Induction
from qformula.engine.problem import Key
from qformula.engine.resampling import stream
from qformula.engine.scores import jackknife_scores, pooled_sd, silent_directions
from qformula.intervals.bias_range import BiasRange, bias_range, directions
from qformula.intervals.comparisons import Comparisons
from qformula.intervals.freedom import Freedom
from qformula.intervals.sensitivity import sensitivity
from qformula.intervals.uncertainty import (
    BranchInterval,
    Inference,
    Uncertainty,
    covariance_root,
    standardizer,
)
from qformula.settings import Settings

# Before the last stage a standard error depends on who is near a tie, which no sample size settles.
_MOST_FREEDOM = 150


@dataclass(frozen=True)
class BiasAware(Uncertainty):
    shift: Floats  # (p,) the hard-max estimate less the one reported
    covariance: Floats  # (p, p) of the hard-max estimate
    biases: tuple[BiasRange, ...]  # one for each later branch
    freedom: Freedom

    @property
    def cells_per_contrast(self) -> int:
        return max(*self.freedom.squares.shape, *(len(bias.vertices) for bias in self.biases))

    def _degrees(self, contrasts: Floats) -> Floats:
        return np.minimum(self.freedom(contrasts), _MOST_FREEDOM if self.biases else np.inf)

    def _infer(self, contrasts: Floats, estimates: Floats, level: float) -> Inference:
        q = contrasts.shape[1]
        sd = np.sqrt(np.abs(((contrasts @ self.covariance[-q:, -q:]) * contrasts).sum(axis=1)))
        centre, slack = estimates + contrasts @ self.shift[-q:], np.zeros(len(contrasts))
        for bias in self.biases:
            correction, allowance = bias.along(contrasts)
            centre, slack = centre - correction, slack + allowance
        scale, degrees = np.where(sd > 0, sd, 1), self._degrees(contrasts)
        half = sd * _critical_value(slack / scale, degrees, 1 - level)
        p_value = np.where(sd > 0, _tail(np.abs(centre) / scale, slack / scale, degrees), 0)
        # The interval is stretched, if need be, to hold the estimate printed beside it.
        return Inference(
            sd,
            np.minimum(centre - half, estimates),
            np.maximum(centre + half, estimates),
            np.where(np.sign(centre) * np.sign(estimates) > 0, p_value, 1),
        )

    def _joint_p_value(self, contrasts: Floats, estimates: Floats) -> float:
        """Hotelling's test, with the non-centrality that the worst bias would give it."""
        d, scale = len(contrasts), standardizer(contrasts @ self.covariance @ contrasts.T)
        if len(scale) < d:  # more terms than clusters
            return np.nan
        centre, slack = scale @ (estimates + contrasts @ self.shift), 0.0
        for bias in self.biases:
            correction, allowance = bias.jointly(scale @ contrasts)
            centre, slack = centre - correction, slack + allowance
        axes = standardizer(contrasts @ self.freedom.total @ contrasts.T) @ contrasts
        degrees = 1 / np.mean(1 / self.freedom(axes))
        denominator = max(1, degrees - d + 1)
        statistic = centre @ centre * denominator / (degrees * d)
        return float(1 - special.ncfdtr(d, denominator, slack**2, min(statistic, 1e6)))


def _tail(statistic: Floats, bias: Floats, degrees: Floats) -> Floats:
    """P(|T + bias| > statistic), in standard errors."""
    return np.asarray(
        special.stdtr(degrees, bias - statistic) + special.stdtr(degrees, -bias - statistic)
    )


def _critical_value(bias: Floats, degrees: Floats, alpha: float) -> Floats:
    """Solve `_tail` = alpha by Newton's method, from a value that is known to be no larger."""
    value = np.maximum(bias - special.stdtrit(degrees, alpha), -special.stdtrit(degrees, alpha / 2))
    height = np.exp(-special.betaln(degrees / 2, 0.5)) / np.sqrt(degrees)
    for _ in range(50):
        density = sum(
            (1 + (value + b) ** 2 / degrees) ** (-(degrees + 1) / 2) for b in (bias, -bias)
        )
        step = (_tail(value, bias, degrees) - alpha) / (height * density)
        value = value + step
        if not (np.abs(step) > 1e-9 * value).any():
            break
    return value


@dataclass(frozen=True)
class _Noise:
    """One regression's own error, taking its target as given."""

    scores: Floats  # (units, p)
    pooled: Floats  # (p, p) covariance of the cells that are fitted exactly
    alone: Floats  # (p, p) covariance of whatever else a single cluster determines
    loadings: Floats  # (n, p) each person's part in the error, if all had equal noise


def _noise(point: Induction, key: Key) -> _Noise:
    problem = point.batch.problem
    arguments = (problem, problem.regressions[key], point.residuals(key))
    (scores, alone), sd = jackknife_scores(*arguments), pooled_sd(*arguments)
    silent = silent_directions(*arguments)
    loadings = problem.regressions[key].basis * (sd * problem.case_weights)[:, None]
    if len(silent):
        alone, loadings = (x - x @ silent.T @ silent for x in (alone, loadings))
    return _Noise(scores, sd**2 * silent.T @ silent, sd**2 * alone.T @ alone, loadings)


def bias_aware(
    point: Induction, settings: Settings, terms: Mapping[Key, Floats]
) -> dict[Key, BranchInterval]:
    """`terms` holds each branch's contrasts for the coefficients that will be printed."""
    problem, rule = point.batch.problem, CarryRule(observed=point.rule.observed)
    hard = point if point.rule.shrinkage is None else Induction(point.batch, rule).fit()
    rng = stream(settings.seed, 0)
    noise = {key: _noise(hard, key) for key in problem.regressions}
    later: dict[Key, Comparisons] = {}
    expected: dict[Key, Floats] = {}
    found = {}
    for key, decision in reversed(problem.decisions.items()):
        reach = sensitivity(problem, key, expected, rule.observed)
        sources = [(noise[other], step) for other, step in reach.to_coefficients.items()]
        scores = reduce(np.add, (source.scores @ step for source, step in sources))
        pooled = reduce(np.add, (step.T @ source.pooled @ step for source, step in sources))
        alone = reduce(np.add, (step.T @ source.alone @ step for source, step in sources))
        covariance = scores.T @ scores + pooled + alone
        freedom = Freedom.of(problem, (source.loadings @ step for source, step in sources), pooled)
        biases = tuple(
            bias_range(
                later[other], reach.to_values[other[0]], directions(decision, terms[key]), rng
            )
            for other in later
            if other[0] > key[0]
        )
        estimate, q = hard.solutions[key].coefficients[0], decision.n_tailoring
        shift = estimate - point.solutions[key].coefficients[0]
        found[key] = BranchInterval(BiasAware(shift, covariance, biases, freedom))
        if key[0] > 0:
            later[key] = Comparisons(decision, estimate[-q:], covariance_root(covariance[-q:, -q:]))
            expected[key] = later[key].expected_basis()
    return found
