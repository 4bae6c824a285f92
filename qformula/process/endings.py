"""How episodes end. The end of follow-up is never an ending: only `terminal` makes one."""

import numpy as np

from qformula.arrays import Floats, Ints, Mask
from qformula.errors import DataError
from qformula.process.spec import Process

_FEWEST = 20  # rows at one step that are enough for a rate of loss of their own


def marks_transition(
    process: Process, flagged: Mask, acted: Mask, reward: Floats, of_state: bool
) -> bool:
    """Whether a terminal row is the last transition, or else the state that follows it.

    `of_state` says that the condition reads only columns of the state.
    """
    if process.terminal_marks is not None:
        return process.terminal_marks == "transition"
    rewards = reward[flagged & acted]
    if not len(rewards) or (of_state and not rewards.any()):
        return False
    if rewards.any() and 2 * len(rewards) > flagged.sum():
        return True
    raise DataError(
        f"Of the {flagged.sum():,} rows where {process.terminal} holds, {len(rewards):,} have an"
        f" action and a reward{'' if rewards.any() else ' of zero'}, so they can be read two ways."
        " Give terminal_marks='state' if nothing is decided in those rows, or"
        " terminal_marks='transition' if each is an episode's last decision."
    )


def ending_weights(step: Ints, at_risk: Mask, kept: Mask) -> Floats:
    """The weight of an ending at each row: the share of continuing transitions that are kept.

    A transition that continues is lost without its next state, which an ending does not need.
    Unweighted, endings would be too common: at the last step of follow-up they alone remain.
    """
    if kept[at_risk].all():
        return np.ones(len(step))
    totals = np.bincount(step, at_risk)
    group = np.where(totals[step] >= _FEWEST, step + 1, 0)
    totals, retained = np.bincount(group, at_risk), np.bincount(group, at_risk & kept)
    overall = retained.sum() / totals.sum()
    return np.where(totals >= _FEWEST, retained / np.maximum(totals, 1), overall)[group]
