"""The default interval: a t interval that allows for the worst bias that near ties could cause.

It is built on the hard-max fit whatever the estimator, since all four estimate the same
coefficients and a threshold's bias is the harder to bound. ``docs/intervals.md`` has the method and
its measured coverage.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import special
from scipy.linalg import block_diag

from qformula.arrays import Floats, sum_by
from qformula.engine.carry import CarryRule
from qformula.engine.induction import Induction, full_sample
from qformula.engine.least_squares import outer_products, packed_forms
from qformula.engine.problem import Decision, Key, Problem
from qformula.engine.resampling import block_sizes, run_all, stream
from qformula.engine.scores import jackknife_scores, pooled_sd, silent_directions
from qformula.intervals.bias_range import bias_vertices
from qformula.intervals.sensitivity import Sensitivity, expected_basis, sensitivity
from qformula.intervals.uncertainty import (
    BranchInterval,
    Inference,
    Uncertainty,
    apply,
    covariance_root,
    standardizer,
)
from qformula.settings import Settings

_PATIENT_DIRECTIONS = 8
_CHOICE_DRAWS = 64
_BUCKETS = 1024
_CELLS = 2**23


@dataclass(frozen=True)
class BiasAware(Uncertainty):
    shift: Floats  # (p,) the hard-max estimate less the one reported
    covariance: Floats  # (p, p) of the hard-max estimate
    biases: tuple[Floats, ...]  # (J, p) for each later branch: the extremes of its bias
    working: Floats  # (p, p) the covariance if each regression had equal variances
    concentration: Floats  # (j, p(p + 1)/2): how unevenly the units contribute to `working`

    @property
    def cells_per_contrast(self) -> int:
        return max(*self.concentration.shape, *map(len, self.biases))

    def _freedom(self, contrasts: Floats) -> Floats:
        """Satterthwaite's degrees of freedom: the effective number of units, less one."""
        contrasts = np.pad(contrasts, ((0, 0), (len(self.shift) - contrasts.shape[1], 0)))
        total = ((contrasts @ self.working) * contrasts).sum(axis=1)
        squares = ((outer_products(contrasts) @ self.concentration.T) ** 2).sum(axis=1)
        effective = np.divide(total**2, squares, out=np.full(len(total), 1e6), where=squares > 0)
        return np.clip(effective - 1, 1, 1e6)

    def _infer(self, contrasts: Floats, estimates: Floats, level: float) -> Inference:
        q = contrasts.shape[1]
        sd = np.sqrt(np.abs(((contrasts @ self.covariance[-q:, -q:]) * contrasts).sum(axis=1)))
        centre, slack = estimates + contrasts @ self.shift[-q:], np.zeros(len(contrasts))
        for vertices in self.biases:
            bias = apply(vertices, contrasts)
            centre = centre - (bias.max(axis=1) + bias.min(axis=1)) / 2
            slack += np.ptp(bias, axis=1) / 2
        scale, freedom = np.where(sd > 0, sd, 1), self._freedom(contrasts)
        half = sd * _critical_value(slack / scale, freedom, 1 - level)
        p_value = np.where(
            sd > 0, _tail(np.abs(centre) / scale, slack / scale, freedom), centre == 0
        )
        # The interval is stretched, if need be, to hold the estimate printed beside it.
        return Inference(
            sd,
            np.minimum(centre - half, estimates),
            np.maximum(centre + half, estimates),
            np.where(centre * estimates > 0, p_value, 1),
        )

    def _joint_p_value(self, contrasts: Floats, estimates: Floats) -> float:
        """Hotelling's test, with the non-centrality that the worst bias would give it."""
        scale = standardizer(contrasts @ self.covariance @ contrasts.T)
        if len(scale) < len(contrasts):  # more terms than clusters
            return np.nan
        centre, radius = scale @ (estimates + contrasts @ self.shift), 0.0
        for vertices in self.biases:
            bias = vertices @ (scale @ contrasts).T
            farthest = np.linalg.norm(bias[:, None] - bias, axis=2).argmax()
            middle = bias[list(divmod(farthest, len(bias)))].mean(axis=0)
            centre, radius = centre - middle, radius + np.linalg.norm(bias - middle, axis=1).max()
        d = len(contrasts)
        axes = standardizer(contrasts @ self.working @ contrasts.T) @ contrasts
        freedom = max(d, 1 / np.mean(1 / self._freedom(axes)))
        statistic = centre @ centre * (freedom - d + 1) / (freedom * d)
        return float(1 - special.ncfdtr(d, freedom - d + 1, radius**2, min(statistic, 1e6)))


def _tail(statistic: Floats, bias: Floats, freedom: Floats) -> Floats:
    """P(|T + bias| > statistic), in standard errors."""
    return np.asarray(
        special.stdtr(freedom, bias - statistic) + special.stdtr(freedom, -bias - statistic)
    )


def _critical_value(bias: Floats, freedom: Floats, alpha: float) -> Floats:
    """Solve `_tail` = alpha by Newton's method, starting where the nearer tail alone is alpha."""
    value = np.maximum(bias - special.stdtrit(freedom, alpha), -special.stdtrit(freedom, alpha / 2))
    height = np.exp(-special.betaln(freedom / 2, 0.5)) / np.sqrt(freedom)
    for _ in range(50):
        density = sum(
            (1 + (value + b) ** 2 / freedom) ** (-(freedom + 1) / 2) for b in (bias, -bias)
        )
        step = (_tail(value, bias, freedom) - alpha) / (height * density)
        value = value + step
        if not (np.abs(step) > 1e-9 * value).any():
            break
    return value


@dataclass(frozen=True)
class _Noise:
    """One regression's own error, taking its target as given."""

    scores: Floats  # (units, p)
    unseen: Floats  # (p, p) covariance in directions where no residual shows the noise
    loadings: Floats  # (n, p) each person's part in the error, if variances were equal
    pooled: Floats  # (p, p) the part of that which is taken from the pooled variance


def _noise(point: Induction, key: Key) -> _Noise:
    problem = point.batch.problem
    regression, residuals = problem.regressions[key], point.residuals(key)
    scores, alone = jackknife_scores(problem, regression, residuals)
    silent, sd = (
        silent_directions(problem, regression, residuals),
        pooled_sd(problem, regression, residuals),
    )
    pooled = sd**2 * silent.T @ silent
    alone = alone - alone @ silent.T @ silent
    loadings = regression.basis * (sd * problem.case_weights)[:, None]
    if len(silent):
        loadings -= loadings @ silent.T @ silent
    return _Noise(scores, pooled + sd**2 * alone.T @ alone, loadings, pooled)


def bias_aware(
    point: Induction, settings: Settings, terms: Mapping[Key, Floats]
) -> dict[Key, BranchInterval]:
    """`terms` holds each branch's contrasts for the coefficients that will be printed."""
    problem, rule = point.batch.problem, CarryRule(observed=point.rule.observed)
    hard = point if point.rule.shrinkage is None else Induction(point.batch, rule).fit()
    rng = stream(settings.seed, 0)
    noise = {key: _noise(hard, key) for key in problem.regressions}
    draws = _simulate(problem, rule, noise, settings, rng)
    covariances = {key: np.atleast_2d(np.cov(draws[key].T, ddof=0)) for key in draws}
    later = {key: decision for key, decision in problem.decisions.items() if key[0] > 0}
    expected = {key: expected_basis(d, draws[key][:_CHOICE_DRAWS]) for key, d in later.items()}
    found = {}
    for key, decision in problem.decisions.items():
        reach = sensitivity(problem, key, expected, rule.observed)
        biases = []
        for other in (other for other in later if other[0] > key[0]):
            q = later[other].n_tailoring
            estimate = hard.solutions[other].coefficients[0, -q:]
            directions = _directions(decision, terms[key])
            biases.append(
                bias_vertices(
                    later[other],
                    estimate,
                    covariances[other][-q:, -q:],
                    reach.to_values[other[0]],
                    directions,
                    rng,
                )
            )
        shift = (hard.solutions[key].coefficients - point.solutions[key].coefficients)[0]
        spread = _concentration(problem, noise, reach)
        found[key] = BranchInterval(BiasAware(shift, covariances[key], tuple(biases), *spread))
    return found


def _simulate(
    problem: Problem,
    rule: CarryRule,
    noise: Mapping[Key, _Noise],
    settings: Settings,
    rng: np.random.Generator,
) -> dict[Key, Floats]:
    """Draws of every branch's coefficients: normal errors, passed through backward induction.

    The draws come in opposite pairs and have exactly the right covariance, so only the part of the
    error that the maximum bends is subject to chance, and the last stage's is not at all.
    """
    scores = np.hstack([part.scores for part in noise.values()])
    covariance = scores.T @ scores + block_diag(*(part.unseen for part in noise.values()))
    pairs = max(settings.n_boot // 2, 2 * len(covariance))
    # Rewards may be in very different units, which a root of the correlations does not mind.
    sd = np.sqrt(np.diag(covariance)) + 1e-300
    root = covariance_root(covariance / sd / sd[:, None]) * sd
    half = np.linalg.qr(rng.standard_normal((pairs, len(sd))))[0] * np.sqrt(pairs) @ root
    errors = np.stack([half, -half], axis=1).reshape(2 * pairs, -1)
    widths = np.cumsum([part.scores.shape[1] for part in noise.values()])[:-1]
    blocks = np.split(errors, np.cumsum(block_sizes(problem, len(errors)))[:-1])
    tasks = [
        (problem, rule, dict(zip(noise, np.hsplit(block, widths), strict=True))) for block in blocks
    ]
    fits = run_all(_propagate, tasks, settings.n_jobs)
    return {key: np.vstack([fit[key] for fit in fits]) for key in problem.decisions}


def _propagate(
    problem: Problem, rule: CarryRule, errors: Mapping[Key, Floats]
) -> dict[Key, Floats]:
    fits = Induction(full_sample(problem, len(errors[0, 0])), rule, errors).fit()
    return {key: fits.solutions[key].coefficients for key in problem.decisions}


def _directions(decision: Decision, terms: Floats) -> Floats:
    """Where to push the bias: along each coefficient, and for a spread of the trial's patients.

    Any other contrast's range is read off the extremes that these give.
    """
    p, q = decision.base.shape[1], decision.n_tailoring
    gaps = decision.contrasts.reshape(-1, q)
    # The first is the average treatment effect; each next is the patient least like those so far.
    average = decision.contrasts[0].mean(axis=0)
    lengths = np.linalg.norm(gaps, axis=1)
    gaps = gaps[lengths > 0] / lengths[lengths > 0, None]
    chosen, likeness = [average], np.abs(gaps @ average) / (np.linalg.norm(average) + 1e-300)
    while len(chosen) <= _PATIENT_DIRECTIONS and likeness.min() < 0.98:
        chosen.append(gaps[likeness.argmin()])
        likeness = np.maximum(likeness, np.abs(gaps @ chosen[-1]))
    return np.vstack([terms, decision.base.mean(axis=0), np.pad(chosen, ((0, 0), (p - q, 0)))])


def _concentration(
    problem: Problem, noise: Mapping[Key, _Noise], reach: Sensitivity
) -> tuple[Floats, Floats]:
    """The working covariance, and a root of the sum of squares of the units' parts in it.

    Units beyond a thousand or so share buckets, which caps the degrees of freedom where they have
    ceased to matter.
    """
    p = next(iter(reach.to_coefficients.values())).shape[1]
    size = p * (p + 1) // 2
    n_buckets = min(problem.n_units, _BUCKETS, _CELLS // size)
    bucket = (np.arange(problem.n) if problem.clusters is None else problem.clusters) % n_buckets
    working, parts = np.zeros((p, p)), np.zeros((n_buckets, size))
    for key, onward in reach.to_coefficients.items():
        loadings = noise[key].loadings @ onward
        working += loadings.T @ loadings + onward.T @ noise[key].pooled @ onward
        for start in range(0, problem.n, _CELLS // size):
            rows = slice(start, start + _CELLS // size)
            parts += sum_by(bucket[rows], outer_products(loadings[rows]), n_buckets)
    return working, np.asarray(np.linalg.qr(parts * packed_forms(np.ones((p, p))), mode="r"))
