"""Inverse-probability weights along each person's path through the trial."""

from collections.abc import Sequence

import numpy as np

from qformula.arrays import Floats, Mask
from qformula.engine.induction import Induction
from qformula.engine.problem import Key
from qformula.trial.eligibility import NOT_ELIGIBLE
from qformula.trial.prepare import Trial
from qformula.values.missing import stand_in_weights, stranded


def received_chance(trial: Trial, fits: Induction, key: Key) -> Floats:
    """(B or 1, n): the chance of the option received; zero where it is not known."""
    received = trial.branches[key[0]][key[1]].received
    chances = fits.propensity(key, slice(None))
    return np.take_along_axis(chances, np.maximum(received, 0)[None, None], axis=0)[0] * (
        received >= 0
    )


def inverse_chance(trial: Trial, fits: Induction, s: int) -> Floats:
    """(B or 1, n) at stage `s`: 1 for those who faced no decision; 0 where it is not known."""
    inverse: Floats = (trial.assigned[s] == NOT_ELIGIBLE)[None] * 1.0
    for b in range(len(trial.branches[s])):
        chance = received_chance(trial, fits, (s, b))
        inverse = inverse + (chance > 0) / np.where(chance > 0, chance, 1)
    return inverse


def complete_weights(
    trial: Trial,
    fits: Induction,
    first: int,
    among: Mask,
    needs: Sequence[Mask],
    *,
    by_course: bool = False,
) -> Floats:
    """(B, n): weights for those of `among` who have every reward from stage `first` on, and each
    stage's `needs`, so that they stand for the rest. With `by_course`, nobody stands for people
    who were treated differently."""
    weights = fits.batch.row_weights(slice(None)) * among
    for s, needed in enumerate(needs, first):
        known = needed & ~np.isnan(trial.rewards[s])
        among = among & ~stranded(trial, s) if by_course else among
        weights = weights * stand_in_weights(known, among, trial.likeness[s], weights)
        among = among & known
    return weights
