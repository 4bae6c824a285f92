"""Missing values in an average: people like them stand in for those who lack one.

People are alike if they are in the same group at a stage, had the same treatments before, and,
where it is known, have the same treatment now. Where no such person has a value, the likeness is
loosened step by step. Simply leaving them out would change the mix of responders.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from qformula.arrays import Floats, Ints, Mask, sum_by
from qformula.trial.prepare import Trial


def likeness(trial: Trial, s: int) -> list[Ints]:
    """Each person's cell at stage `s`, from the finest to the one that holds everyone."""
    path = np.zeros(trial.table.n, dtype=int)
    for t in range(s):
        path = _crossed(_crossed(path, trial.assigned[t]), _own(trial, t))
    before, group = trial.previous(s), trial.assigned[s]
    alike = _crossed(path, group)
    cells = (_crossed(alike, _own(trial, s)), alike, _crossed(before, group), before, 0 * before)
    return [np.unique(cell, return_inverse=True)[1] for cell in cells]


def _own(trial: Trial, s: int) -> Ints:
    return np.asarray(np.max([branch.received for branch in trial.branches[s]], axis=0))


def _crossed(first: Ints, second: Ints) -> Ints:
    return np.unique(first * (np.ptp(second) + 1) + second, return_inverse=True)[1]


def stranded(trial: Trial, s: int) -> Mask:
    """People on a known course of treatment, none of whom has a reward at stage `s`."""
    cells = likeness(trial, s)[0]
    recorded = np.bincount(cells, ~np.isnan(trial.rewards[s]))[cells]
    return np.asarray((_own(trial, s) >= 0) & (recorded == 0))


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
