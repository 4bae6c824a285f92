"""Each independent unit's contribution to a full-sample regression's error."""

import numpy as np

from qformula.arrays import Floats
from qformula.engine.problem import Problem, Regression

_EXACT = 1e-10  # a leverage this near 1 is 1, and a share of the variance this small is none


def silent_directions(problem: Problem, regression: Regression, residuals: Floats) -> Floats:
    """Orthonormal (j, p) directions that rest only on people who are fitted exactly.

    A cell with one person, or with equal outcomes, has no residuals. Sandwiches and bootstraps
    would both take it to be known without error.
    """
    scores = regression.basis * (problem.case_weights * residuals)[:, None]
    variances, directions = np.linalg.eigh(scores.T @ scores)
    return np.asarray(directions.T[variances < _EXACT * variances.mean()])


def pooled_sd(problem: Problem, regression: Regression, residuals: Floats) -> float:
    """The residual standard deviation."""
    freedom = max(1, regression.members.sum() - regression.basis.shape[1])
    return float(np.sqrt(problem.case_weights @ residuals**2 / freedom))


def jackknife_scores(
    problem: Problem, regression: Regression, residuals: Floats
) -> tuple[Floats, Floats]:
    """How far the coefficients move when each unit is left out: (units, p), for HC3 or CR3.

    Also gives the (j, p) directions that a single cluster determines, about which leaving it out
    says nothing.
    """
    root = np.sqrt(problem.case_weights)
    basis, residuals = regression.basis * root[:, None], residuals * root
    p = basis.shape[1]
    if problem.clusters is None:
        return basis * (residuals * _inflation(np.einsum("ij,ij->i", basis, basis)))[
            :, None
        ], basis[:0]
    order = np.argsort(problem.clusters, kind="stable")
    sizes = np.bincount(problem.clusters)
    starts = np.cumsum(sizes) - sizes
    scores, alone = np.zeros((len(sizes), p)), []
    for size in np.unique(sizes):  # clusters of one size are decomposed together
        clusters = np.flatnonzero(sizes == size)
        rows = order[starts[clusters, None] + np.arange(size)]
        left, singular, right = np.linalg.svd(basis[rows], full_matrices=False)
        along = np.einsum("gi,gij->gj", residuals[rows], left) * singular * _inflation(singular**2)
        scores[clusters] = np.einsum("gj,gjp->gp", along, right)
        alone.append(right[1 - singular**2 < _EXACT])
    return scores, np.concatenate(alone)


def _inflation(leverage: Floats) -> Floats:
    return np.where(1 - leverage < _EXACT, 0, 1 / np.maximum(1 - leverage, _EXACT))
