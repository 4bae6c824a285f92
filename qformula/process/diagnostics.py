"""Bellman residuals by subject and over time. They average zero in a steady Markov process."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy import special

from qformula.arrays import Floats, Ints
from qformula.process.batches import Batch, sweep
from qformula.process.bellman import Solution
from qformula.process.estimator import Side
from qformula.process.log import Log, Spans, periods_of

_PERIODS = 5


@dataclass(frozen=True)
class Diagnostics:
    by_subject: pd.DataFrame
    by_time: pd.DataFrame
    subject_p: float  # of equal means
    time_p: float
    memory: float  # the correlation of successive residuals
    memory_p: float


def _sums(
    solution: Solution, spans: Spans, period: Ints, batches: Iterable[Batch]
) -> tuple[int, Floats, Floats, Floats]:
    """A piece's first subject; the residuals' powers by subject and by period; and their pairs."""
    found = [(b.moves, solution.residuals(b) * b.moves.weight) for b in batches]
    pairs = np.hstack([(e[:-1] * e[1:])[m.next_row[:-1] == m.row[1:]] for m, e in found])
    subject, step, e = map(np.hstack, zip(*((m.subject, m.step, e) for m, e in found), strict=True))
    return (
        int(subject[0]),
        np.array([np.bincount(subject - subject[0], e**k) for k in range(3)]),
        np.array([np.bincount(period[spans(step)], e**k, _PERIODS) for k in range(3)]),
        np.array([pairs.sum(), len(pairs)]),
    )


def diagnose(log: Log, side: Side) -> Diagnostics:
    counts = np.sum([part.log.by_span for part in side.batches], axis=0)
    period = periods_of(counts, _PERIODS)
    subjects, periods = np.zeros((3, len(log.ids))), np.zeros((3, _PERIODS))
    products = np.zeros(2)
    for solution, batches in zip(side.solutions, side.batches, strict=True):
        sums = sweep(partial(_sums, solution, log.spans, period), [batches], "Checking residuals")
        for first, by_subject, by_period, pairs in sums:
            subjects[:, first : first + by_subject.shape[1]] += by_subject
            periods += by_period
            products += pairs
    n, _, squares = periods.sum(axis=1)
    # Without noise the residuals are rounding error, or the ridge's, and test nothing.
    noisy = squares / n > (1e-3 * max(log.rewards.sd, 1e-6 * abs(log.rewards.centre))) ** 2
    memory = products[0] / products[1] / (squares / n) if noisy and products[1] else np.nan
    width, last = log.spans.width, max(part.log.steps[1] for part in side.batches) + 1
    names = []
    for k in range(_PERIODS):
        starts = np.flatnonzero((period == k) & (counts > 0)) * width
        ends = (starts[0] + 1, min(starts[-1] + width, last)) if len(starts) else ()
        names.append("-".join(map(str, dict.fromkeys(ends))))
    return Diagnostics(
        _means(subjects, log.ids),
        _means(periods, pd.Index(names, name="decisions")),
        _equal_means(subjects) if noisy else np.nan,
        _equal_means(periods) if noisy else np.nan,
        float(memory),
        float(2 * special.ndtr(-abs(memory) * np.sqrt(products[1]))),
    )


def _means(sums: Floats, index: pd.Index) -> pd.DataFrame:
    """From (3, groups) sums of the powers 0, 1 and 2."""
    n, total, squares = sums[:, sums[0] > 0]
    variance = np.maximum(squares - total**2 / n, 0) / np.where(n > 1, n - 1, np.nan)
    columns = {
        "transitions": n.astype(int),
        "mean_residual": total / n,
        "std_error": np.sqrt(variance / n),
    }
    return pd.DataFrame(columns, index=index[sums[0] > 0])


def _equal_means(sums: Floats) -> float:
    """The p-value of a one-way analysis of variance."""
    n, total, squares = sums[:, sums[0] > 0]
    within, groups = (squares - total**2 / n).sum(), len(n)
    if groups < 2 or n.sum() <= groups or within <= 0:
        return np.nan
    between = max((total**2 / n).sum() - total.sum() ** 2 / n.sum(), 0)
    ratio = between / (groups - 1) / (within / (n.sum() - groups))
    return float(special.fdtrc(groups - 1, n.sum() - groups, ratio))
