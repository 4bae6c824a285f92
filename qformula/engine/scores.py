"""A full-sample fit as a linear function of its targets, and the noise that follows from that."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qformula.arrays import Floats, Ints
from qformula.engine.batch import Solution, mean_slope

_EXACT = 1e-10  # a leverage this near 1 is 1, and a share of the variance this small is none
# A cell shows too little noise if it has under this share of the pooled variance, and less in all
# than this many people would.
_QUIET, _FEW_PEOPLE = 0.2, 3


@dataclass(frozen=True)
class Linearised:
    """Every array is zero outside the regression."""

    lever: Floats  # (n, p) how the coefficients move with each person's target
    slope: Floats  # (n, p) how each person's fitted value moves with the coefficients
    residuals: Floats  # (n,)
    weights: Floats  # (n,)
    spread: Floats  # (n,) each target's standard deviation under the model, up to a constant
    target: Floats  # (n,)
    least_sd: float = 0  # 1 for yes-or-no targets, whose variance the binomial model fixes

    @classmethod
    def of(cls, solution: Solution) -> Linearised:
        equation, everyone = solution.equation, slice(None)
        regression = equation.regression
        weights = equation.batch.row_weights(everyone)[0] * regression.members
        instrument = equation.instrument(everyone)[0] if equation.instrument else regression.basis
        variance = mean_slope(regression, regression.basis @ solution.coefficients[0])
        target = equation.target(everyone)[0]
        yes_or_no = not (target[regression.members] % 1).any()
        return cls(
            (instrument * weights[:, None]) @ np.linalg.inv(solution.gram[0]).T,
            regression.basis if regression.floor is None else regression.basis * variance[:, None],
            equation.residuals(solution.coefficients, everyone)[0] * regression.members,
            weights,
            np.sqrt(variance) * regression.members,
            target,
            float(regression.floor is not None and (solution.separated[0] or yes_or_no)),
        )

    @cached_property
    def sd(self) -> float:
        """The residual standard deviation, or for a binomial fit the root of the dispersion."""
        count, used = np.count_nonzero(self.weights), self.spread > 0
        pearson = self.residuals[used] / self.spread[used]
        variance = self.weights[used] @ pearson**2 / self.weights.sum()
        return max(
            self.least_sd, float(np.sqrt(variance * count / max(1, count - self.lever.shape[1])))
        )

    @cached_property
    def _split(self) -> tuple[Floats, Floats]:
        loadings = self.lever * (self.sd * self.spread)[:, None]
        if not self.sd:
            return loadings, loadings[:0]
        sizes, axes = np.linalg.eigh(loadings.T @ loadings)
        sizes = np.sqrt(np.maximum(sizes, 1e-30 * sizes.max()))
        standard = (self.lever * self.residuals[:, None]) @ (axes / sizes)
        variances, directions = np.linalg.eigh(standard.T @ standard)
        is_silent, quiet = variances < _EXACT, variances < _QUIET
        if quiet.any() and self._has_ties():
            # Beside a covariate, a cell with no events has residuals that are small but not zero.
            sizes_of_cells = 1 / ((loadings @ (axes / sizes @ directions)) ** 4).sum(axis=0)
            is_silent |= quiet & (variances * sizes_of_cells < _FEW_PEOPLE)
        silent = directions[:, is_silent]
        root = ((axes * sizes) @ silent).T
        if len(root):
            loadings -= loadings @ (axes / sizes @ silent) @ root
        return loadings, root

    def _has_ties(self) -> bool:
        """Whether one value, such as no event, is common enough to fill a small cell."""
        counts = np.unique(self.target[self.weights > 0], return_counts=True)[1]
        return bool(counts.max() > max(1, 0.3 * counts.sum()))

    @property
    def silent(self) -> Floats:
        """(j, p): a root of the covariance due to cells that are fitted exactly, at the pooled
        variance. A cell with one person, or with equal outcomes, has no residuals, so a sandwich
        and a bootstrap would both take it to be known without error."""
        return self._split[1]

    @property
    def loadings(self) -> Floats:
        """(n, p): each other person's part in the error, if the model's variances were right."""
        return self._split[0]

    def jackknife(self, clusters: Ints | None) -> tuple[Floats, Floats]:
        """How far the coefficients move when each unit is left out: (units, p), for HC3 or CR3.

        Also gives a (j, p) root of the covariance of whatever else a single cluster determines,
        about which leaving it out says nothing.
        """
        if clusters is None:
            left = 1 - np.einsum("ij,ij->i", self.lever, self.slope)
            return self.lever * (self.residuals * _inverse(left))[:, None], self.lever[:0]
        order, sizes = np.argsort(clusters, kind="stable"), np.bincount(clusters)
        starts = np.cumsum(sizes) - sizes
        scores, alone = np.zeros((len(sizes), self.lever.shape[1])), [self.lever[:0]]
        for size in np.unique(sizes[sizes > 0]):  # clusters of one size are decomposed together
            members = np.flatnonzero(sizes == size)
            rows = order[starts[members, None] + np.arange(size)]
            axes, lever = np.linalg.qr(self.lever[rows])
            hat = axes.transpose(0, 2, 1) @ self.slope[rows] @ lever.transpose(0, 2, 1)
            left, singular, right = np.linalg.svd(np.eye(hat.shape[1]) - hat)
            along = np.einsum("gi,gij->gj", self.residuals[rows], axes @ left) * _inverse(singular)
            moves = right @ lever
            scores[members] = np.einsum("gj,gjp->gp", along, moves)
            alone.append(moves[singular < _EXACT] * self.sd * self.spread.max())
        root = np.concatenate(alone)
        if len(self.silent):
            root = root - root @ np.linalg.pinv(self.silent) @ self.silent
        return scores, root


def _inverse(values: Floats) -> Floats:
    return np.where(np.abs(values) < _EXACT, 0, 1 / np.where(values == 0, 1, values))
