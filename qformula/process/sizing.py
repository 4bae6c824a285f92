"""Choose a sieve's size from the data.

An interval needs a basis whose bias is small beside its noise, which is a larger one than predicts
best. So a size is accepted only when the size below it already fits as well.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
from scipy import special

from qformula.arrays import Floats
from qformula.formula.design import Design
from qformula.process.basis import Batch, Batches, factorise, learn_basis, learn_design
from qformula.process.log import Log

_FIRST = 1.17  # times the published size
_RATIO = 1.35
_TEST_LEVEL = 0.02


class Fitted(Protocol):
    def targets(self, batch: Batch) -> Floats: ...


F = TypeVar("F", bound=Fitted)


@dataclass(frozen=True)
class Rung:
    """Blocks under a basis of one size, with the design of the size below."""

    growth: float
    batches: list[Batches]
    design: Design
    smaller: Design


@dataclass(frozen=True)
class Sized(Generic[F]):
    rung: Rung
    fits: list[F]  # one for each block
    settled: bool  # False if the data asked for a larger basis than they can support


def fit_sized(
    log: Log, blocks: Sequence[Log], fit: Callable[[int, Batches], F], start: Rung | None = None
) -> Sized[F]:
    """Fit each of `blocks` on a basis that is learned from `log`, and sized on all of them."""

    def rung_at(growth: float, design: Design, smaller: Design) -> Rung:
        basis = learn_basis(design, log)
        return Rung(growth, [Batches(basis, block) for block in blocks], design, smaller)

    rung = start or rung_at(_FIRST, learn_design(log, _FIRST), learn_design(log, _FIRST / _RATIO))
    while True:
        fits = [fit(k, part) for k, part in enumerate(rung.batches)]
        width = len(rung.design.products)
        if len(rung.smaller.products) >= width or _suffices(rung.smaller, rung.batches, fits):
            return Sized(rung, fits, True)
        larger = learn_design(log, rung.growth * _RATIO)
        if len(larger.products) <= width:
            return Sized(rung, fits, False)
        rung = rung_at(rung.growth * _RATIO, larger, rung.design)


def _suffices(smaller: Design, batches: Sequence[Batches], fits: Sequence[Fitted]) -> bool:
    """An F test: do the Bellman targets need the fitted basis, or would `smaller` do?"""
    basis, log = batches[0].basis, batches[0].log
    features, loadings = factorise(smaller, log)
    m, size = len(loadings), loadings.shape[1]
    grams = [np.zeros((m, k, k)) for k in (basis.size, size)]
    moments = [np.zeros((m, k)) for k in (basis.size, size)]
    total, n, origin = 0.0, 0, None
    for part, fit in zip(batches, fits, strict=True):
        for batch in part:
            target, coarse = fit.targets(batch), features(batch.states)
            # Each block has its own policy, and so its own level, which is not at issue.
            target = target - target.mean()
            origin = np.r_[0, coarse[0, 1:]] if origin is None else origin
            coarse = np.subtract(coarse, origin, order="C")
            total, n = total + target @ target, n + len(target)
            for a, members, phi in batch.groups:
                for gram, moment, x in zip(
                    grams, moments, (phi, coarse[batch.moves.row[members]]), strict=True
                ):
                    gram[a] += x.T @ x
                    moment[a] += target[members] @ x
    (fine, p), (rough, q) = (_explained(*sums) for sums in zip(grams, moments, strict=True))
    if (
        p <= q
        or n <= p
        or fine - rough <= 1e-12 * n * max(log.rewards.sd, abs(log.rewards.centre) * 1e-6) ** 2
    ):
        return True
    ratio = ((fine - rough) / (p - q)) / max((total - fine) / (n - p), np.finfo(float).tiny)
    return bool(special.fdtrc(p - q, n - p, ratio) > _TEST_LEVEL)


def _explained(gram: Floats, moment: Floats) -> tuple[float, float]:
    """The sum of squares that a regression for each action explains, and its degrees of freedom."""
    scale = np.sqrt(np.einsum("aii->ai", gram))
    scale = np.where(scale > 0, scale, 1)
    gram, moment = gram / scale[:, :, None] / scale[:, None, :], moment / scale
    inverse = np.linalg.inv(gram + 1e-9 * np.eye(gram.shape[1]))
    return float(np.einsum("ai,aij,aj", moment, inverse, moment)), float((inverse * gram).sum())
