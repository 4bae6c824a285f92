"""Weighted least squares and its sandwich, for a batch of count vectors at once.

Counts, case weights and clusters stay apart: counts enter a sandwich linearly, weights squared,
and a cluster sums its scores first.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import sparse

from qformula.arrays import Floats, Ints, Mask
from qformula.engine.problem import Problem, Regression

# A (B, t) tile of this many cells, and the few temporaries beside it, fit in a core's cache.
_TILE_CELLS = 2**16
_PRODUCT_CELLS = 2**22
# A whitened Gram matrix is near the identity, so an eigenvalue this small is a lost direction.
_LOST = 1e-10
_RIDGE = 1e-14

Target = Callable[[slice], Floats]  # rows to a (B, t) array, or (1, t) if the same for all


@dataclass(frozen=True)
class Batch:
    """B resamples of a problem, as counts of its units."""

    problem: Problem
    counts: Ints  # (B, units)
    rng: np.random.Generator | None = None  # needed only if a resample loses a direction

    def __len__(self) -> int:
        return len(self.counts)

    def tiles(self) -> Iterator[slice]:
        step = max(
            128, min(_TILE_CELLS // max(len(self), 32), _PRODUCT_CELLS // self.problem.width**2)
        )
        return (slice(start, start + step) for start in range(0, self.problem.n, step))

    def row_counts(self, rows: slice) -> Floats:
        """(B, t)."""
        clusters = self.problem.clusters
        return self.counts[:, rows if clusters is None else clusters[rows]].astype(float)

    def row_weights(self, rows: slice) -> Floats:
        """(B, t) counts times case weights."""
        weights = self.row_counts(rows)
        if self.problem.weights is not None:
            weights *= self.problem.weights[rows]
        return weights


@dataclass(frozen=True)
class Solution:
    coefficients: Floats  # (B, p)
    gram: Floats  # (B, p, p)
    restored: Mask  # (B,) whether the resample had lost a direction


@cache
def _triangle(p: int) -> tuple[Ints, Ints, Ints]:
    """The upper triangle's rows and columns, and where each (i, j) lies in it."""
    first, second = np.triu_indices(p)
    position = np.zeros((p, p), dtype=int)
    position[first, second] = position[second, first] = np.arange(len(first))
    return first, second, position


def outer_products(rows: Floats) -> Floats:
    """(t, p) to (t, p(p + 1)/2): each row's outer product, upper triangle only."""
    first, second, _ = _triangle(rows.shape[1])
    products = rows.T[first]
    products *= rows.T[second]
    return products.T


def symmetric(packed: Floats, p: int) -> Floats:
    return packed[:, _triangle(p)[2]]


def packed_forms(matrices: Floats) -> Floats:
    """(..., q, q) symmetric matrices M, packed so that x'Mx is a product with `outer_products`."""
    first, second, _ = _triangle(matrices.shape[-1])
    return matrices[..., first, second] * np.where(first == second, 1, 2)


def quadratic_forms(matrices: Floats, rows: Floats) -> Floats:
    """x'Mx for (B, q, q) covariance matrices and (t, q) rows: (B, t)."""
    forms = packed_forms(matrices) @ outer_products(rows).T
    return np.abs(forms, out=forms)  # rounding can dip below zero


def solve(batch: Batch, regression: Regression, target: Target) -> Solution:
    """Regress `target` on the basis, once for each resample."""
    p = regression.basis.shape[1]
    packed, moments = np.zeros((len(batch), p * (p + 1) // 2)), np.zeros((len(batch), p))
    for rows in batch.tiles():
        weights, basis, y = batch.row_weights(rows), regression.basis[rows], target(rows)
        packed += weights @ outer_products(basis)
        if len(y) == 1:  # the same for every resample, so cheaper to fold into the basis
            moments += weights @ (basis * y.T)
        else:
            moments += np.multiply(weights, y, out=weights) @ basis
    gram = symmetric(packed, p)
    # Solving for a generic vector too shows which matrices are singular, at almost no cost.
    sides = np.stack([moments, np.broadcast_to(np.cos(np.arange(1, p + 1) ** 2), moments.shape)], 2)
    solved = np.linalg.solve(gram + _RIDGE * np.eye(p), sides)
    coefficients, restored = solved[:, :, 0].copy(), np.zeros(len(batch), dtype=bool)
    suspects = np.flatnonzero(~(np.abs(solved[:, :, 1]).max(axis=1) < 1e5))
    if len(suspects):
        restored[suspects] = _restore(batch, regression, target, suspects, gram, moments)
        coefficients[suspects] = np.linalg.solve(gram[suspects], moments[suspects, :, None])[..., 0]
    return Solution(coefficients, gram, restored)


def _restore(
    batch: Batch,
    regression: Regression,
    target: Target,
    suspects: Ints,
    gram: Floats,
    moments: Floats,
) -> Mask:
    """Lend each resample one random member of every cell that it lost; updates its sums in place.

    The lent person is alone in their cell and is fitted exactly, so nothing that the resample
    could estimate changes. One person's noise is more than the whole cell's, which errs wide.
    Dropping these resamples would fail when many cells are small, and holding the cell at its
    estimate would shorten the interval.
    """
    eigenvalues, vectors = np.linalg.eigh(gram[suspects])
    lost = eigenvalues < _LOST
    if not lost.any():
        return np.zeros(len(suspects), dtype=bool)
    assert batch.rng is not None, "the full sample cannot lose a direction"
    basis, weights = regression.basis, batch.problem.case_weights
    lent: list[tuple[int, int]] = []
    for resample, directions, mask in zip(suspects, vectors, lost, strict=True):
        reach = basis @ directions[:, mask]  # (n, lost) zero for everyone who was drawn
        candidates = np.flatnonzero((reach**2).sum(axis=1) * weights > _LOST)
        reach = reach[candidates]
        for _ in range(mask.sum()):
            odds = np.cumsum((reach**2).sum(axis=1) * weights[candidates])
            pick = np.searchsorted(odds, batch.rng.random() * odds[-1])
            lent.append((resample, candidates[pick]))
            reach = reach - np.outer(reach @ reach[pick], reach[pick]) / (reach[pick] @ reach[pick])
    resamples, people = np.array(lent).T
    for person in np.unique(people):
        borrowers, row = resamples[people == person], basis[person] * weights[person]
        y = np.broadcast_to(target(slice(person, person + 1)), (len(batch), 1))
        gram[borrowers] += np.outer(row, basis[person])
        moments[borrowers] += y[borrowers] * row
    return np.asarray(lost.any(axis=1))


def sandwich(
    batch: Batch, regression: Regression, target: Target, solution: Solution, q: int
) -> Floats:
    """The (B, q, q) HC1 covariance of the last q coefficients; CR1 with clusters."""
    problem, p = batch.problem, regression.basis.shape[1]
    packed, size = np.zeros((len(batch), p * (p + 1) // 2)), np.zeros(len(batch))
    scores = np.zeros((0 if problem.clusters is None else problem.n_units, p, len(batch)))
    for rows in batch.tiles():
        counts, basis = batch.row_counts(rows), regression.basis[rows]
        size += counts @ regression.members[rows].astype(float)
        residuals = solution.coefficients @ basis.T
        residuals -= target(rows)
        if problem.weights is not None:
            basis = basis * problem.weights[rows, None]
        if problem.clusters is None:
            residuals *= residuals
            packed += np.multiply(residuals, counts, out=counts) @ outer_products(basis)
        else:
            present, local = np.unique(problem.clusters[rows], return_inverse=True)
            scores[present] += (_by_cluster(basis, local) @ residuals.T).reshape(
                len(present), p, -1
            )
    if problem.clusters is None:
        meat, units = symmetric(packed, p), size
    else:
        scores = np.ascontiguousarray(scores.transpose(2, 1, 0))
        meat = (scores * batch.counts[:, None, :]) @ scores.transpose(0, 2, 1)
        units = batch.counts[:, np.unique(problem.clusters[regression.members])].sum(1, float)
    correction = (
        units / np.maximum(units - 1, 1) * np.maximum(size - 1, 1) / np.maximum(size - p, 1)
    )
    bread = np.linalg.solve(solution.gram, np.eye(p)[None, :, p - q :])
    return np.asarray(bread.transpose(0, 2, 1) @ meat @ bread * correction[:, None, None])


def _by_cluster(basis: Floats, clusters: Ints) -> sparse.csc_array:
    """The (clusters x p, t) matrix that takes residuals to each cluster's scores."""
    t, p = basis.shape
    positions = (clusters[:, None] * p + np.arange(p)).ravel()
    return sparse.csc_array((basis.ravel(), positions, np.arange(t + 1) * p))
