"""Bellman residuals by subject and over time. They average zero in a steady Markov process."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from qformula.arrays import Floats
from qformula.process.estimator import Side
from qformula.process.log import Log, periods_of

_PERIODS = 5


@dataclass(frozen=True)
class Diagnostics:
    by_subject: pd.DataFrame
    by_time: pd.DataFrame
    subject_p: float  # of equal means
    time_p: float
    memory: float  # the correlation of successive residuals
    memory_p: float


def diagnose(log: Log, side: Side) -> Diagnostics:
    counts = np.bincount(np.concatenate([part.log.moves.step for part in side.batches]))
    period = periods_of(counts, _PERIODS)
    subjects, periods = np.zeros((3, len(log.ids))), np.zeros((3, _PERIODS))
    products = np.zeros(2)
    for solution, batches in zip(side.solutions, side.batches, strict=True):
        for batch in batches:
            moves = batch.moves
            e = solution.residuals(batch) * moves.weight
            for power in range(3):
                subjects[power] += np.bincount(moves.subject, e**power, len(log.ids))
                periods[power] += np.bincount(period[moves.step], e**power, _PERIODS)
            pairs = (e[:-1] * e[1:])[moves.next_row[:-1] == moves.row[1:]]
            products += [pairs.sum(), len(pairs)]
    n, _, squares = periods.sum(axis=1)
    # Without noise the residuals are rounding error, or the ridge's, and test nothing.
    noisy = squares / n > (1e-3 * max(log.rewards.sd, 1e-6 * abs(log.rewards.centre))) ** 2
    memory = products[0] / products[1] / (squares / n) if noisy and products[1] else np.nan
    steps = [np.flatnonzero((period == k) & (counts > 0)) + 1 for k in range(_PERIODS)]
    names = [(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0])) if len(s) else "" for s in steps]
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
