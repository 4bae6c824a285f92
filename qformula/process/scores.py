"""Sums of the Bellman equation's scores, and the intervals that they give."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import linalg, special

from qformula.arrays import Floats, Ints, sum_by
from qformula.process.batches import Batch, Batches, sweep
from qformula.process.bellman import Solution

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
    log, transform = batches[0].log, linalg.block_diag(*(s.basis.transform for s in solutions))
    m, width = len(log.options.values), len(transform)
    sums, meat = np.zeros((2, m, log.n_clusters, width)), np.zeros((m, width, width))
    parts = sweep(partial(_sums, solutions, log.n_clusters), batches, "Summing the scores")
    for clusters, own, squares in parts:
        sums[:, :, clusters] += own
        meat += squares
    by_cluster, exposure = sums @ transform
    return ScoreSums(tuple(solutions), by_cluster, exposure, transform.T @ meat @ transform)


def _sums(
    solutions: Sequence[Solution], n_clusters: int, *batches: Iterable[Batch]
) -> tuple[Ints, Floats, Floats]:
    """A piece's clusters, their (2, options, clusters, K) scores and exposure, and its meat."""
    hats = [
        None if s.hat is None else s.basis.transform @ s.hat @ s.basis.transform.T
        for s in solutions
    ]
    m, width = len(solutions[0].basis.loadings), sum(s.basis.size for s in solutions)
    sums, meat = np.zeros((2, m, n_clusters, width)), np.zeros((m, width, width))
    seen = np.zeros(n_clusters, dtype=bool)
    for views in zip(*batches, strict=True):
        errors = [_inflated(*side) for side in zip(solutions, hats, views, strict=True)]
        for a, members, rows in views[0].groups:
            raws = [view.raw[rows].T for view in views]
            scores = np.empty((width, len(members)))
            for raw, error, out in zip(
                raws, errors, np.split(scores, [len(raws[0])]), strict=False
            ):
                np.multiply(raw, error[members], out=out)
            meat[a] += scores @ scores.T
            subject = views[0].moves.subject[members]
            starts = np.flatnonzero(np.diff(subject, prepend=-1))
            clusters, cluster = np.unique(subject[starts] % n_clusters, return_inverse=True)
            seen[clusters] = True
            for total, parts in zip(sums, ([scores], raws), strict=True):
                by_subject = np.vstack([np.add.reduceat(x, starts, axis=1) for x in parts])
                total[a, clusters] += sum_by(cluster, by_subject.T, len(clusters))
    return np.flatnonzero(seen), sums[:, :, seen], meat


def _inflated(solution: Solution, hat: Floats | None, batch: Batch) -> Floats:
    """Weighted residuals as if each had been left out, since a fit hugs isolated transitions."""
    residuals, weight = solution.residuals(batch), batch.moves.weight
    if hat is not None:
        for a, members, rows in batch.groups:
            raw = batch.raw[rows].T
            leverage = np.einsum("ji,ji->i", hat[a] @ raw, raw) * weight[members]
            residuals[members] /= 1 - np.minimum(leverage, solution.most_leverage)
    return residuals * weight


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
