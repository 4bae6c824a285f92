"""Missing values in an average: people like them stand in for those who lack one.

Where nobody in their cell of `Trial.likeness` has a value, the likeness is loosened step by step.
Simply leaving them out would change the mix of responders.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from qformula.arrays import Floats, Ints, Mask, sum_by
from qformula.trial.prepare import Trial


def stranded(trial: Trial, s: int) -> Mask:
    """People on a known course of treatment, none of whom has a reward at stage `s`."""
    cells = trial.likeness[s][0]
    recorded = np.bincount(cells, ~np.isnan(trial.rewards[s]))[cells]
    return np.asarray((trial.received(s) >= 0) & (recorded == 0))


def _totals(values: Floats, cells: Ints) -> Floats:
    """(B, n): the total of each person's cell."""
    return sum_by(cells, values.T, int(cells.max()) + 1)[cells].T


def _steps(
    known: Mask, among: Mask, levels: Sequence[Ints], weights: Floats
) -> Iterator[tuple[Ints, Floats, Floats]]:
    """At each level: the cells, the known people's shares of their cell's mean, and how many
    people each of them stands for."""
    known = np.broadcast_to(known & among, weights.shape)
    for cells in levels:
        if not (weights * (among & ~known)).any():
            return
        have = _totals(weights * known, cells)
        scale = np.where(have > 0, have, 1)
        stands_for = np.where(have > 0, _totals(weights * among, cells) / scale, 1) * known
        yield cells, weights * known / scale, stands_for
        known = known | (among & (have > 0))


def filled(
    values: Floats, known: Mask, among: Mask, levels: Sequence[Ints], weights: Floats
) -> Floats:
    """(B, n) values for all of `among`. Those who lack one get their cell's mean, and the others'
    departures from it are scaled up, so that the spread still shows the mean's uncertainty."""
    values = values * (known & among)
    for cells, shares, stands_for in _steps(known, among, levels, weights):
        mean = _totals(shares * values, cells) * among
        values = mean + stands_for * (values - mean)
    return values


def stand_in_weights(known: Mask, among: Mask, levels: Sequence[Ints], weights: Floats) -> Floats:
    """(B, n): how many of `among` each known person stands for; zero for the rest."""
    total = np.ones(weights.shape) * (known & among)
    for _, _, stands_for in _steps(known, among, levels, weights):
        total *= stands_for
    return total
