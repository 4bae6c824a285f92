"""Sums of the Bellman equation's scores, and the intervals that they give."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special

from qformula.arrays import Floats, sum_by
from qformula.process.batches import Batch, Batches, sweep
from qformula.process.bellman import Solution
from qformula.process.store import add_up

_MOST_SHARE = 0.9


@dataclass(frozen=True)
class Spread:
    """The sampling error of k estimates."""

    by_cluster: Floats  # (clusters, k) each subject's summed scores
    reach: Floats  # (clusters, k) how much each subject's rewards move the estimate
    martingale: Floats  # (k,) the variance if subjects are alike
    prior: Floats  # (k,) the variance of what the ridge fills in for want of data

    def __add__(self, other: Spread) -> Spread:
        """Of the sum of estimates from different transitions."""
        return Spread(
            self.by_cluster + other.by_cluster,
            self.reach + other.reach,
            self.martingale + other.martingale,
            self.prior + other.prior,
        )

    def times(self, weight: Floats) -> Spread:
        square = weight**2
        return Spread(
            self.by_cluster * weight,
            self.reach * weight,
            self.martingale * square,
            self.prior * square,
        )


@dataclass(frozen=True)
class ScoreSums:
    """Scores of one or two solutions on the same transitions, side by side in K columns."""

    solutions: tuple[Solution, ...]
    by_cluster: Floats  # (options, clusters, K)
    exposure: Floats  # (options, clusters, K) the same sums, with 1 in place of each residual
    meat: Floats  # (options, K, K)

    def spread(self, loads: Sequence[Floats]) -> Spread:
        """Of the sum over solutions of sum(loads * slopes); `loads` are (k, options, L)."""
        directions = [
            s.direction(load).transpose(1, 2, 0)
            for s, load in zip(self.solutions, loads, strict=True)
        ]
        joint = np.concatenate(directions, axis=1)
        edges = np.cumsum([0, *(s.basis.size for s in self.solutions)])
        reach, prior = 0.0, 0.0
        for j, (solution, d) in enumerate(zip(self.solutions, directions, strict=True)):
            reach += np.abs(self.exposure[:, :, edges[j] : edges[j + 1]] @ d).sum(axis=0)
            prior += solution.prior_variance * ((solution.basis.pseudo_gram @ d) * d).sum(
                axis=(0, 1)
            )
        martingale = np.maximum(((self.meat @ joint) * joint).sum(axis=(0, 1)), 0)
        return Spread(
            (self.by_cluster @ joint).sum(axis=0), np.asarray(reach), martingale, np.asarray(prior)
        )


def sum_scores(solutions: Sequence[Solution], batches: Sequence[Batches]) -> ScoreSums:
    sums = partial(_sums, solutions, batches[0].log.n_clusters)
    return ScoreSums(tuple(solutions), *add_up(sweep(sums, batches, "Summing the scores")))


def _sums(
    solutions: Sequence[Solution], n_clusters: int, *batches: Iterable[Batch]
) -> tuple[Floats, Floats, Floats]:
    m, width = len(solutions[0].basis.loadings), sum(s.basis.size for s in solutions)
    by_cluster, exposure = np.zeros((2, m, n_clusters, width))
    meat = np.zeros((m, width, width))
    for views in zip(*batches, strict=True):
        moves = views[0].moves
        errors = [
            _inflated(s, view) * moves.weight for s, view in zip(solutions, views, strict=True)
        ]
        for g, (a, members, _) in enumerate(views[0].groups):
            phis = [view.groups[g][2] for view in views]
            scores = np.hstack(
                [phi * e[members, None] for phi, e in zip(phis, errors, strict=True)]
            )
            clusters, cluster = np.unique(moves.subject[members] % n_clusters, return_inverse=True)
            by_cluster[a, clusters] += sum_by(cluster, scores, len(clusters))
            exposure[a, clusters] += np.hstack([sum_by(cluster, x, len(clusters)) for x in phis])
            meat[a] += scores.T @ scores
    return by_cluster, exposure, meat


def _inflated(solution: Solution, batch: Batch) -> Floats:
    """Residuals as if each transition had been left out, since a fit hugs isolated ones."""
    residuals = solution.residuals(batch)
    if solution.hat is not None:
        for a, members, phi in batch.groups:
            leverage = (
                np.einsum("ij,ij->i", phi @ solution.hat[a], phi) * batch.moves.weight[members]
            )
            residuals[members] /= 1 - np.minimum(leverage, solution.most_leverage)
    return residuals


def margin(
    spread: Spread, level: float, clustered: bool, df: Floats | float = np.inf
) -> tuple[Floats, Floats]:
    """Standard errors and half-widths. `df` belongs to the martingale variance.

    The clustered variance and its degrees of freedom are Bell and McCaffrey's for a weighted mean
    of subjects; with equal shares they are n / (n - 1) and n - 1. Differences between subjects can
    only add variance, so the martingale interval is a floor.
    """
    upper = (1 + level) / 2
    error = np.sqrt(spread.martingale + spread.prior)
    half = special.stdtrit(df, upper) * error
    if not clustered:
        return error, half
    total = spread.reach.sum(axis=0)
    share = spread.reach / np.where(total > 0, total, 1)
    rest = 1 - np.minimum(share, _MOST_SHARE)
    odds = share**2 / rest
    inverse_df = (share**2).sum(axis=0) + odds.sum(axis=0) ** 2 - (odds**2).sum(axis=0)
    between = np.sqrt((spread.by_cluster**2 / rest).sum(axis=0) + spread.prior)
    wide = special.stdtrit(1 / np.clip(inverse_df, 1e-9, 1), upper) * between
    return np.where(wide > half, between, error), np.maximum(wide, half)
