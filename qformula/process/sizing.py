"""Choose a sieve's size from the data.

An interval needs a basis whose bias is small beside its noise, which is a larger one than predicts
best. So a size is accepted only when the size below it already fits as well.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

import numpy as np
from scipy import special

from qformula.arrays import Floats
from qformula.formula.design import Design
from qformula.process.basis import Features, factorise, learn_basis, learn_design
from qformula.process.batches import Batch, Batches
from qformula.process.log import Log
from qformula.process.store import add_up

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
    log = batches[0].log
    features = factorise(smaller, log)[0]
    first = log.sample.states.take(log.sample.moves.row[:1])
    origin = np.r_[0, features(first)[0, 1:]]
    parts = [
        part.total(partial(_sums, fit, features, origin), "Sizing the basis")
        for part, fit in zip(batches, fits, strict=True)
    ]
    gram, total, *sums = add_up((grams[0], *found) for grams, found in parts)
    (fine, p), (rough, q) = _explained(gram, sums[0]), _explained(*sums[1:])
    n = sum(part.log.n for part in batches)
    if (
        p <= q
        or n <= p
        or fine - rough <= 1e-12 * n * max(log.rewards.sd, abs(log.rewards.centre) * 1e-6) ** 2
    ):
        return True
    ratio = ((fine - rough) / (p - q)) / max((total - fine) / (n - p), np.finfo(float).tiny)
    return bool(special.fdtrc(p - q, n - p, ratio) > _TEST_LEVEL)


def _sums(
    fit: Fitted, smaller: Features, origin: Floats, batches: Iterable[Batch]
) -> Sequence[Floats]:
    """The targets' sum of squares, their moments, and the smaller basis's Grams and moments."""
    m = len(smaller.shown)

    def of(batch: Batch) -> list[Floats]:
        target, coarse = fit.targets(batch), smaller(batch.states)
        # Each block has its own policy, and so its own level, which is not at issue.
        target = target - target.mean()
        coarse -= origin
        gram, moment = np.zeros((m, len(origin), len(origin))), np.zeros((m, len(origin)))
        for a, members, rows in batch.groups:
            gram[a], moment[a] = coarse[rows].T @ coarse[rows], target[members] @ coarse[rows]
        return [target @ target, batch.moments(target, m), gram, moment]

    return add_up(map(of, batches))


def _explained(gram: Floats, moment: Floats) -> tuple[float, float]:
    """The sum of squares that a regression for each action explains, and its degrees of freedom."""
    scale = np.sqrt(np.einsum("aii->ai", gram))
    scale = np.where(scale > 0, scale, 1)
    gram, moment = gram / scale[:, :, None] / scale[:, None, :], moment / scale
    inverse = np.linalg.inv(gram + 1e-9 * np.eye(gram.shape[1]))
    return float(np.einsum("ai,aij,aj", moment, inverse, moment)), float((inverse * gram).sum())
