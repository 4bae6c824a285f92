"""How episodes end. The end of follow-up is never an ending: only `terminal` makes one."""

import numpy as np
from scipy import special

from qformula.arrays import Floats, Ints, Mask
from qformula.errors import DataError
from qformula.formula.evaluate import Evaluator
from qformula.formula.syntax import deparse, parse
from qformula.formula.table import Table
from qformula.process.clock import GAP
from qformula.process.spec import Process

SEVERAL = 5  # too many endings for all to be lost by chance
_FEWEST = 20  # rows at one step that are enough for a rate of loss of their own
_SHORTFALL = 0.05  # endings may be kept this much less often than other transitions
_CHANCE = 0.001  # or by more, if chance explains it


def marks_transition(
    process: Process, flagged: Mask, acted: Mask, reward: Floats, of_state: bool
) -> bool:
    """Whether a terminal row is the last transition, or else the state that follows it.

    `of_state` says that the condition reads only columns of the state.
    """
    if process.terminal_marks is not None:
        return process.terminal_marks == "transition"
    rewards = reward[flagged & acted]
    if not len(rewards) and (unearned := np.count_nonzero(np.nan_to_num(reward[flagged]))):
        raise DataError(
            f"{unearned:,} rows where {process.terminal} holds have a reward"
            f" ({deparse(process.sides[0])!r}) but no action, so it would not count. Add it to the"
            " reward of the row before, or give terminal_marks='state' to leave it out."
        )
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


def require_timed(process: Process, whole: Table, untimed: Mask) -> None:
    """An ending without a time would be dropped, and its subject would seem to live on."""
    if process.terminal is None or not untimed.any():
        return
    flag = Evaluator(process.functions).condition(parse(process.terminal), whole)
    if count := int((untimed & (flag == 1)).sum()):
        raise DataError(
            f"{count:,} rows where {process.terminal} holds lack the time {process.time!r}, so"
            " those endings would be lost. Give each the time of the step at which it came."
        )


def require_events(process: Process, flag: Floats, acted: Mask, same: Mask, is_last: bool) -> None:
    """Refuse a condition that marks people, such as all who ever died, in place of moments."""
    flagged = flag == 1
    before, after = flagged[same], np.roll(flagged, -1)[same]
    stays_on = (flagged & same & np.roll(flagged & acted, -1)).any() and not (before > after).any()
    if stays_on and not flagged.all() and (is_last or not (after > before).any()):
        raise DataError(
            f"Once {process.terminal} holds for a subject it always does, yet their decisions go"
            " on. Make terminal= hold only from the row that ends an episode, and if later rows"
            " are padding, remove them or give terminal_marks='state'."
        )


def require_kept(
    process: Process, chosen: Mask, closing: Mask, late: Mask, unrewarded: Mask
) -> None:
    """Refuse a log that loses its endings more often than its other transitions.

    Of the decisions that are `chosen`, those `closing` are the last before an ending. Without
    them episodes seem to last longer than they do.
    """
    lost = chosen & (late | unrewarded)
    n, n_lost = int((chosen & closing).sum()), int((lost & closing).sum())
    others, others_lost = int(chosen.sum()) - n, int(lost.sum()) - n_lost
    if not n_lost or not others or 1 - n_lost / n >= (1 - _SHORTFALL) * (1 - others_lost / others):
        return
    # Given the number lost, the endings' part of it is about binomial.
    if special.bdtrc(n_lost - 1, n_lost + others_lost, n / (n + others)) >= _CHANCE:
        return
    cause = (
        f"their {process.time!r} is {GAP} steps or more after the row before. Set it to one step"
        " after, or add a row for each decision that was missed"
        if 2 * (lost & closing & late).sum() > n_lost
        else f"the last decision lacks its reward ({deparse(process.sides[0])!r}). Fill it in; or,"
        " if it is missing for reasons unrelated to the ending, blank that row's action too"
    )
    raise DataError(
        f"{n_lost:,} of the {n:,} endings ({process.terminal}) would be lost, against"
        f" {others_lost / others:.0%} of other transitions, so episodes would seem too long. In"
        f" most, {cause}."
    )


def gaps_may_hide(terminal: Mask, same: Mask, linked: Mask, elapsed: Floats) -> bool:
    """Whether terminal rows may go missing as other rows do, or are evidently always recorded.

    A subject whose terminal row is missing stops early without one. Too few such subjects show
    that a gap only ever hides a transition that continues.
    """
    missed = float(np.mean(~linked[same]))
    if not missed:
        return False
    # A follow-up that runs its course may still lack its last few rows.
    slack = np.log(_CHANCE) / np.log(missed)
    stops = ~same & (elapsed < elapsed.max() - slack)
    unexplained = int((stops & ~terminal).sum())
    return bool(special.bdtr(unexplained, int(stops.sum()), missed) >= _CHANCE)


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
