"""From a data frame to a log: order the rows, link them, and account for every one."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from qformula import limits
from qformula.arrays import Floats, Ints, Mask
from qformula.errors import DataError, QFormulaError, listing
from qformula.formula.evaluate import Evaluator
from qformula.formula.syntax import deparse, parse
from qformula.formula.table import Table, check_labels
from qformula.formula.values import Factor, as_factor, is_missing, label
from qformula.process import clock, endings
from qformula.process.log import Account, Log, Transitions
from qformula.process.spec import Process
from qformula.process.state import State, read_state, survey
from qformula.process.totals import refuse_totals
from qformula.trial.options import Options, find_options


def read_log(process: Process, data: Any, segment: Ints | None = None) -> Log:
    """`segment` numbers separately collected parts of `data`, which no transition joins."""
    if not isinstance(process, Process):
        raise QFormulaError(f"The first argument must be a Process, not {type(process).__name__}.")
    whole = Table(data).snapshot()
    if not whole.n:
        raise DataError("The log has no rows.")
    state = read_state(process, whole)
    table, subject, ids, same, linked, elapsed, step_length = _ordered(process, whole, segment)
    refuse_totals(process, state, table, subject, ids)
    first = np.r_[True, subject[1:] != subject[:-1]]
    step = np.arange(table.n) - np.maximum.accumulate(np.where(first, np.arange(table.n), 0))

    evaluator = Evaluator(process.functions)
    reward = evaluator.numbers(process.sides[0], table)
    flag, is_last = np.zeros(table.n), False
    if process.terminal is not None:
        condition = parse(process.terminal)
        flag = evaluator.condition(condition, table)
        acted = ~is_missing(table[process.treatment]) & ~np.isnan(reward)
        of_state = set(evaluator.columns_in(condition)) <= set(state.columns)
        is_last = endings.marks_transition(process, flag == 1, acted, reward, of_state)
        endings.require_events(process, flag, acted, same, is_last)
    terminal = (flag == 1) & (not is_last)
    live = np.flatnonzero(~terminal)
    action, complete = np.full(table.n, -1), ~terminal
    options, action[live] = _options(process, table, live)
    complete[live], copies = survey(process, state, table.subset(live), len(options.values))
    if not is_last:
        complete &= ~np.isnan(flag)
    complete, action = _check_allowed(options, evaluator, table, action, complete)

    ends = flag == 1 if is_last else linked & np.roll(terminal, -1)
    if process.terminal is not None:
        closing = flag == 1 if is_last else same & np.roll(terminal, -1)
        chosen = complete & (action >= 0) & (same | closing)
        endings.require_kept(process, chosen, closing, ~linked & ~ends, np.isnan(reward))
    continues = linked & np.roll(complete, -1)
    lacking = listing(_lacking(state, table, ~complete & ~terminal, process.terminal))
    reasons = {
        "are terminal states": terminal,
        "end a subject's follow-up": ~same & ~ends,
        "come before a gap": ~linked & ~ends,
        f"lack part of the state ({lacking})": ~complete,
        f"lack the action ({process.treatment!r})": action < 0,
        f"lack the reward ({deparse(process.sides[0])!r})": np.isnan(reward),
        f"lack {process.terminal!r}": np.isnan(flag),
        "lead to an incomplete state": ~continues & ~ends,
    }
    decided = complete & (action >= 0) & ~np.isnan(reward) & ~np.isnan(flag)
    weight, may_hide = np.ones(table.n), False
    if ends.any():
        may_hide = not is_last and endings.gaps_may_hide(terminal, same, linked, elapsed)
        at_risk = decided & ~ends & (is_last | (linked if may_hide else same))
        weight[ends] = endings.ending_weights(step, at_risk, continues)[ends]
        reasons["end an episode at a step where all that continue are lost"] = weight == 0
    used, lost = np.ones(table.n, dtype=bool), {"lack an id or a time": whole.n - table.n}
    for reason, rows in reasons.items():
        lost[reason] = int((used & rows).sum())
        used &= ~rows
    lost = {reason: count for reason, count in lost.items() if count}
    fates = "; ".join(f"{count:,} {reason}" for reason, count in lost.items())
    if not used.any():
        raise DataError(f"The log has no usable transition. Of its {whole.n:,} rows, {fates}.")
    if (flag == 1).sum() >= endings.SEVERAL and not (used & ends).any():
        raise DataError(
            f"{process.terminal} holds in {(flag == 1).sum():,} rows, yet no usable transition ends"
            f" an episode. Of the log's rows, {fates}. Complete each episode's last decision, or"
            " check terminal_marks."
        )

    row = np.flatnonzero(used)
    moves = Transitions(
        row,
        row + ~ends[row],
        action[row],
        reward[row],
        np.where(ends[row], 0, float(process.discount)),
        weight[row],
        subject[row],
        step[row],
        ends[row],
    )
    start = _initial_rows(step, complete)
    account = Account(
        whole.n, lost, step_length, is_last, bool((moves.weight != 1).any()), may_hide
    )
    witnesses = _witnesses(state, table, complete)
    return Log(
        process, state, copies, options, table, moves, ids, table.take(start), subject[start],
        witnesses, account,
    )  # fmt: skip


def _ordered(
    process: Process, whole: Table, segment: Ints | None
) -> tuple[Table, Ints, pd.Index, Mask, Mask, Floats, str]:
    """The rows in order, their subjects, the ids, whether the next row is the same subject's,
    whether it is one step later, the steps since the subject's first row, and the step in words."""
    if process.id is None:
        subject, ids = np.zeros(whole.n, dtype=int), pd.Index([1], name="subject")
    else:
        subject, ids = clock.subjects(whole.series(process.id), process.id)
    time, known, dated = clock.stamps(whole.series(process.time), process.time)
    segment = np.zeros(whole.n, dtype=int) if segment is None else segment
    order = np.lexsort((time, segment, subject))
    order = order[(known & (subject >= 0))[order]]
    endings.require_timed(process, whole, ~known & (subject >= 0))
    if not len(order):
        raise DataError(
            f"No row has both {process.id!r} and {process.time!r}. Check those columns."
        )
    table, subject, lags = whole.take(order), subject[order], np.diff(time[order]).astype(float)
    same = (np.diff(subject) == 0) & (np.diff(segment[order]) == 0)
    if len(repeats := np.flatnonzero(same & (lags == 0))):
        when = label(table.series(process.time)[repeats[0]])
        whose = f" for {process.id} = {label(ids[subject[repeats[0]]])}" if process.id else ""
        raise DataError(
            f"The log has duplicate times in {len(repeats):,} rows, such as {process.time} ="
            f" {when}{whose}. Keep one row for each subject and time"
            + ("." if process.id else ", and name the subject's column with id=.")
        )
    length = clock.find_step(lags[same], process.step, dated, process.time)
    linked = same & (lags < clock.GAP * length)
    return (
        table,
        subject,
        ids,
        np.r_[same, False],
        np.r_[linked, False],
        (time[order] - time[order][np.searchsorted(subject, subject)]) / length,
        clock.in_words(length, dated),
    )


def _options(process: Process, table: Table, live: Ints) -> tuple[Options, Ints]:
    name = process.treatment
    column = table.subset(live)[name]
    if isinstance(column, Factor):
        check_labels(column, name)
    if not (count := len(as_factor(column).present())):
        raise DataError(f"The treatment {name!r} is missing in every row. Check that column.")
    if count > limits.OPTIONS:
        raise DataError(
            f"The treatment {name!r} has {count:,} options; the limit is {limits.OPTIONS}. Group"
            " them into fewer."
        )
    options, action = find_options((name,), process.options, table.subset(live))
    if count < 2:
        raise DataError(
            f"The log only ever shows {options.describe(action.max())}, so it says nothing of any"
            " other action. Use a log in which the action varies."
        )
    return options, action


def _check_allowed(
    options: Options, evaluator: Evaluator, table: Table, action: Ints, complete: Mask
) -> tuple[Mask, Ints]:
    """The complete rows whose options are known, and the actions. One not allowed is refused.

    Logs often leave the action blank where there was no choice, and there it is known.
    """
    rows = np.flatnonzero(complete)
    allowed = options.allowed(table.subset(rows), evaluator)
    known = allowed.any(axis=0)
    barred = rows[known & (action[rows] >= 0) & ~allowed[action[rows], np.arange(len(rows))]]
    if len(barred):
        raise DataError(
            f"{len(barred):,} rows have an action that options= does not allow there, such as"
            f" {options.describe(action[barred[0]])} at index {table.index[barred[0]]}. Correct the"
            " log or the options."
        )
    complete, action = complete.copy(), action.copy()
    complete[rows] = known
    forced = (action[rows] < 0) & (allowed.sum(axis=0) == 1)
    action[rows[forced]] = allowed[:, forced].argmax(axis=0)
    return complete, action


def _lacking(state: State, table: Table, incomplete: Mask, terminal: str | None) -> list[str]:
    found = [name for name in state.columns if (is_missing(table[name]) & incomplete).any()]
    return found or [terminal or "a term of the formula"]


def _initial_rows(step: Ints, complete: Mask) -> Ints:
    """Each subject's first row, unless most lack a state there, as lagged columns make them.

    One step serves everyone: a later state in place of a missing one would shift the population.
    """
    whole, total = np.bincount(step, complete), np.bincount(step)
    enough = 2 * whole >= total
    return np.flatnonzero(complete & (step == np.argmax(enough if enough.any() else whole > 0)))


def _witnesses(state: State, table: Table, complete: Mask) -> tuple[tuple[Ints, Ints], ...]:
    """For each discrete column, every row's level and a complete row of each level."""
    found, rows = [], np.flatnonzero(complete)
    most = min(limits.DESIGN_COLUMNS, max(2, len(rows) // 10))
    for name in state.columns:
        column = table[name]
        values = column if isinstance(column, np.ndarray) else as_factor(column).codes
        if isinstance(column, np.ndarray) and len(np.unique(values[rows[: 2 * most]])) > most:
            continue
        _, first, codes = np.unique(values[rows], return_index=True, return_inverse=True)
        levels = np.zeros(table.n, dtype=np.int32)
        levels[rows] = codes
        if len(first) <= limits.DESIGN_COLUMNS + 1:
            found.append((levels, rows[first]))
    return tuple(found)
