"""How much bias a later stage's maximum can put into an earlier stage's coefficients.

The largest of several noisy Q-values overstates the best true one, most of all when they tie. How
near to ties they are is uncertain, so the bias is bounded over a confidence ellipsoid for the later
stage's tailoring coefficients. Points of the ellipsoid are written as steps u from the estimate, in
coordinates where it is a ball.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from qformula.arrays import Floats, Ints, distinct_rows, sum_by
from qformula.engine.least_squares import outer_products, symmetric
from qformula.engine.problem import Decision
from qformula.intervals.uncertainty import covariance_root

ELLIPSOID_LEVEL = 0.95
_STEPS = 1.2 * 0.65 ** np.arange(8)  # in standard errors
_SEARCH_ROWS = 1000
_CELLS = 2**16
_TINY = 1e-300


@dataclass(frozen=True)
class Ties:
    """t people's Q-values, relative to their first option, as linear functions of the step."""

    at_estimate: Floats  # (k, t); minus infinity in slots that are not in use
    slopes: Floats  # (k, t, q)
    spread: Floats  # (k, k, t) the standard error of each gap

    @classmethod
    def of(cls, decision: Decision, rows: Ints, estimate: Floats, root: Floats) -> Ties:
        contrasts = np.concatenate([0 * decision.contrasts[:1, rows], decision.contrasts[:, rows]])
        values, slopes = contrasts @ estimate, contrasts @ root
        if decision.offsets is not None:
            values[1:] += decision.offsets[1:, rows]
        in_use = decision.shares[:, rows] > 0
        spread = np.array([np.linalg.norm(slopes - slope, axis=2) for slope in slopes])
        return cls(np.where(in_use, values, -np.inf), slopes, spread * in_use)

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
            spread + _TINY
        )
        upset = special.ndtr(-z)
        added = spread * (np.exp(-z * z / 2) / np.sqrt(2 * np.pi) - z * upset)
        bias = np.sqrt((added * added).sum(axis=0))
        pull = upset * added / (bias + _TINY)
        slope = (np.arange(len(values))[:, None, None] == best) * -pull.sum(axis=0)
        slope[1:] += pull * after
        slope[:-1] += pull * ~after
        return bias, slope


def bias_vertices(
    decision: Decision,
    estimate: Floats,
    covariance: Floats,
    to_values: Floats,
    directions: Floats,
    rng: np.random.Generator,
) -> Floats:
    """(2c, p): an earlier branch's bias where it is largest and smallest along c directions.

    `estimate` and `covariance` are the later branch's, for its q tailoring coefficients, and
    `to_values` is the earlier branch's (n, p) sensitivity to each person's best Q-value.
    """
    rows, influence = _merge_alike(decision, to_values)
    if not len(rows):
        return np.zeros((1, to_values.shape[1]))
    root = covariance_root(covariance)
    radius = np.sqrt(special.chdtri(len(estimate), 1 - ELLIPSOID_LEVEL))
    some, scale = _sample(np.linalg.norm(influence, axis=1), rng)
    ties = Ties.of(decision, rows[some], estimate, root)
    aims = np.vstack([directions, -directions]) @ (influence[some].T * scale)
    chunk = max(1, _CELLS // (3 * ties.at_estimate.size))
    steps = np.vstack(
        [_climb(ties, aims[i : i + chunk], radius) for i in range(0, len(aims), chunk)]
    )
    vertices = np.zeros((len(steps), influence.shape[1]))
    tile = max(16, _CELLS // (len(steps) * len(decision.shares)))
    for i in range(0, len(rows), tile):
        bias, _ = Ties.of(decision, rows[i : i + tile], estimate, root).optimism(steps)
        vertices += bias @ influence[i : i + tile]
    return vertices


def _merge_alike(decision: Decision, to_values: Floats) -> tuple[Ints, Floats]:
    """One row for each distinct set of contrasts, with the summed influence of all who share it."""
    rows = np.flatnonzero((decision.shares[1] > 0) & to_values.any(axis=1))
    parts = [*decision.contrasts[:, rows].transpose(0, 2, 1), decision.shares[:, rows]]
    traits = np.vstack(parts + ([] if decision.offsets is None else [decision.offsets[1:, rows]]))
    first, kind = distinct_rows(traits.T)
    return rows[first], sum_by(kind, to_values[rows], len(first))


def _sample(importance: Floats, rng: np.random.Generator) -> tuple[Ints, Floats]:
    """Rows to search on, and their inverse sampling weights. The result is scored on all rows."""
    if len(importance) <= _SEARCH_ROWS:
        return np.arange(len(importance)), np.ones(len(importance))
    chance = np.minimum(1, _SEARCH_ROWS * importance / importance.sum())
    some = np.flatnonzero(rng.random(len(chance)) < chance)
    return some, 1 / chance[some]


def _climb(ties: Ties, aims: Floats, radius: float) -> Floats:
    """For each of (c, t) weightings of people, the step within `radius` with the most bias.

    The bias peaks sharply at ties, so the ascent starts from three places: the estimate, the point
    that ties everyone, and the point that ties those who count positively.
    """
    towards_ties = [_tying_step(ties, weights) for weights in (np.abs(aims), np.maximum(aims, 0))]
    steps = _within(np.vstack([0 * towards_ties[0], *towards_ties]), radius)
    aims = np.tile(aims, (3, 1))
    best, best_steps = np.full(len(aims), -np.inf), steps.copy()
    for length in (*_STEPS * radius / 2, 0):
        bias, slope = ties.optimism(steps)
        total = (aims * bias).sum(axis=1)
        better = total > best
        best[better], best_steps[better] = total[better], steps[better]
        uphill = ((slope[1:] * aims) @ ties.slopes[1:]).sum(axis=0)
        uphill /= np.linalg.norm(uphill, axis=1, keepdims=True) + _TINY
        steps = _within(steps + length * uphill, radius)
    start = best.reshape(3, -1).argmax(axis=0)
    return np.asarray(best_steps.reshape(3, len(start), -1)[start, np.arange(len(start))])


def _tying_step(ties: Ties, weights: Floats) -> Floats:
    """(c, q): the ridge fit that brings the weighted people's gaps nearest to zero."""
    q = ties.slopes.shape[2]
    weights = weights / (weights.sum(axis=1, keepdims=True) + _TINY)
    gram, moments = 1e-3 * np.eye(q), np.zeros((len(weights), q))
    for gap, slopes, spread in zip(ties.at_estimate, ties.slopes, ties.spread[0], strict=True):
        scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
        unit = slopes * scale[:, None]
        gram = gram + symmetric(weights @ outer_products(unit), q)
        moments -= (weights * np.where(spread > 0, gap, 0) * scale) @ unit
    return np.asarray(np.linalg.solve(gram, moments[:, :, None])[:, :, 0])


def _within(steps: Floats, radius: float) -> Floats:
    return np.asarray(
        steps * radius / np.maximum(np.linalg.norm(steps, axis=1, keepdims=True), radius)
    )
