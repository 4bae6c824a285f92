"""Put a trial together: every stage's branches, who counts where, and the engine's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qformula.arrays import Floats, Ints, Mask, distinct_columns
from qformula.engine.problem import Imputation, Problem, StageArrays
from qformula.errors import DataError, QFormulaError, listing, located
from qformula.formula.evaluate import Evaluator
from qformula.formula.syntax import Node
from qformula.formula.table import Table
from qformula.formula.terms import expand
from qformula.settings import Settings
from qformula.trial.branch import Branch, build_branch
from qformula.trial.checks import check_missing_treatment, check_right_side
from qformula.trial.eligibility import NOT_ELIGIBLE, UNKNOWN, assign_branches
from qformula.trial.imputation import plan_imputations
from qformula.trial.rewards import Reward, check_counted_once, stage_rewards
from qformula.trial.roster import Group, Roster, group
from qformula.trial.sampling import check_replicated, read_clusters, read_weights
from qformula.trial.stage import Stage, Stages, as_branches, place


@dataclass(frozen=True)
class Trial:
    table: Table
    branches: tuple[tuple[Branch, ...], ...]
    gates: tuple[tuple[Evaluator, ...], ...]  # what evaluates each branch's `eligible`
    assigned: Ints  # (stages, n) each person's branch, or NOT_ELIGIBLE, or UNKNOWN
    rewards: Floats  # (stages, n) on the outcome's own scale; NaN where missing
    outcomes: tuple[set[str], ...]  # the columns on each stage's left sides
    rosters: tuple[Roster, ...]
    problem: Problem
    sign: int  # -1 if the outcome is minimised: the engine always maximises

    def previous(self, s: int) -> Ints:
        """(n,) a code for the last treatment that each person had before stage `s`; -1 if none."""
        codes, start = np.full(self.table.n, -1), 0
        for branch in (branch for stage in self.branches[:s] for branch in stage):
            codes[branch.received >= 0] = start + branch.received[branch.received >= 0]
            start += len(branch.allowed)
        return codes

    def received(self, s: int) -> Ints:
        """(n,) each person's option at stage `s`, within their own branch; -1 if none."""
        return np.asarray(np.max([branch.received for branch in self.branches[s]], axis=0))

    @cached_property
    def likeness(self) -> list[list[Ints]]:
        """For each stage, each person's cell, from the finest to the one that holds everyone.

        People are most alike if they are in the same group, had the same treatments before, and,
        where it is known, have the same treatment now.
        """
        found, path = [], np.zeros(self.table.n, dtype=int)
        for s, branch in enumerate(self.assigned):
            before, alike = self.previous(s), _cells(path, branch)
            path = _cells(alike, self.received(s))
            found.append([path, alike, _cells(before, branch), _cells(before), 0 * before])
        return found

    def future(self, s: int) -> set[str]:
        """The columns that are not yet known when stage `s` decides, as far as the stages show."""
        branches = [(t, branch.model) for t, stage in enumerate(self.branches) for branch in stage]
        gates = [(t, set(gate.columns)) for t, stage in enumerate(self.gates) for gate in stage]
        known = {name for t, model in branches if t <= s for name in model.columns}
        known.update(*(columns for t, columns in gates if t <= s), *self.outcomes[:s])
        later = set[str]().union(*self.outcomes[s:], *(columns for t, columns in gates if t > s))
        return (later - known) | {
            name for t, m in branches if t >= s for name in m.stage.treatments
        }


def _cells(*codes: Ints) -> Ints:
    return distinct_columns(codes, len(codes[0]))[1]


@dataclass(frozen=True)
class _Entry:
    """What is known of a stage before any model is learned."""

    stages: tuple[Stage, ...]
    gates: tuple[Evaluator, ...]
    assigned: Ints
    rewards: dict[Node | None, Reward]

    def name(self, b: int) -> str | None:
        return self.stages[b].eligible if len(self.stages) > 1 else None


def prepare(stages: Stages, table: Table, settings: Settings, absent: Mask | None = None) -> Trial:
    """`absent` marks people who left the study, and for whom others' weights will stand."""
    weights, cluster, sign = settings.weights, settings.cluster, settings.sign
    specs = as_branches(stages)
    if not table.n:
        raise DataError("The data have no rows.")
    entries = [_enter(s, branches, table) for s, branches in enumerate(specs)]
    case_weights = None if weights is None else read_weights(table, weights)
    clusters = None if cluster is None else read_clusters(table, cluster)
    row_weights = np.ones(table.n) if case_weights is None else case_weights
    gone = np.zeros(table.n, dtype=bool) if absent is None else absent

    built: list[tuple[Branch, ...]] = []
    arrays, rosters = [], []
    for s, entry in enumerate(entries):
        lost = gone.copy()  # and those of unknown eligibility at a later stage
        for later in entries[s + 1 :]:
            lost |= later.assigned == UNKNOWN
        branches = tuple(
            _build(entries, s, b, table, lost, row_weights, settings)
            for b in range(len(entry.stages))
        )
        with located(place(s)):
            if clusters is not None:
                for branch in branches:
                    check_replicated(branch, clusters)
            stage, roster = _account(entry, branches, built, table, lost, gone, row_weights, sign)
        built.append(branches)
        arrays.append(stage)
        rosters.append(roster)
    problem = Problem(tuple(arrays), table.n, case_weights, clusters)
    gates = tuple(entry.gates for entry in entries)
    rewards = np.array([np.fmax.reduce([r.values for r in e.rewards.values()]) for e in entries])
    outcomes = tuple({c for r in e.rewards.values() for c in r.columns} for e in entries)
    return Trial(
        table,
        tuple(built),
        gates,
        np.array([e.assigned for e in entries]),
        rewards,
        outcomes,
        tuple(rosters),
        problem,
        sign,
    )


def _enter(s: int, stages: tuple[Stage, ...], table: Table) -> _Entry:
    with located(place(s)):
        gates = tuple(Evaluator(stage.functions) for stage in stages)
        assigned = assign_branches(stages, gates, table)
        for b, stage in enumerate(stages):
            if not (assigned == b).any():
                raise DataError(
                    f"Nobody meets eligible={stage.eligible!r}. Check its values and spelling"
                    " against the data."
                )
        return _Entry(stages, gates, assigned, stage_rewards(stages, assigned, table, first=s == 0))


def _build(
    entries: Sequence[_Entry],
    s: int,
    b: int,
    table: Table,
    lost: Mask,
    weights: Floats,
    settings: Settings,
) -> Branch:
    entry = entries[s]
    stage = entry.stages[b]
    left, right = stage.sides
    reward = entry.rewards[left]
    later = list(enumerate(entries))[s + 1 :]
    later_rewards = [(t, r) for t, e in later for r in e.rewards.values() if r.node is not None]
    with located(place(s, entry.name(b))):
        if left is None and not later:
            raise QFormulaError(
                f"The last stage needs a reward. Put the outcome on the left: 'Y {stage.formula}'."
            )
        for name in stage.treatments:
            table[name]  # a misspelt treatment is reported as such, before anything follows from it
        for t, other in later_rewards:
            check_counted_once(reward, other, place(t))
        terms = expand(right, dot=[name for name in table.names if name not in reward.columns])
        later_treatments = [(t, c) for t, e in later for spec in e.stages for c in spec.treatments]
        check_right_side(stage, terms, later_treatments, [(s, reward), *later_rewards])
        if stage.eligible is None and (left is not None or s > 0):
            outcomes = [reward] if left is not None else [r for _, r in later_rewards]
            check_missing_treatment(stage, table, outcomes)
        return build_branch(
            stage,
            entry.name(b),
            terms,
            Evaluator(stage.functions, treatment=stage.treatments),
            table,
            entry.assigned == b,
            np.where(lost, np.nan, reward.values),
            weights,
            settings,
        )


def _account(
    entry: _Entry,
    branches: Sequence[Branch],
    earlier: Sequence[Sequence[Branch]],
    table: Table,
    lost: Mask,
    gone: Mask,
    weights: Floats,
    sign: int,
) -> tuple[StageArrays, Roster]:
    """Decide what each person carries back from a stage, and count them."""
    # An anchor is the last decision that a person faced, if they were in its regression.
    anchors: list[tuple[Branch, Mask]] = []
    seen, needed = np.zeros(table.n, dtype=bool), np.zeros(table.n, dtype=bool)
    for anchor in (branch for stage in reversed(earlier) for branch in stage):
        anchors.append((anchor, anchor.fitted & ~seen))
        needed |= anchors[-1][1]
        seen |= anchor.eligible
    imputations: list[Imputation] = []

    def without_value(
        lacking: Mask, known: Mask, reason: str, columns: Sequence[str]
    ) -> list[Group]:
        imputed = group(lacking & needed, reason, "imputed", table, columns)
        for anchor, members in anchors if imputed else ():
            if (lacking & members).any():
                what = listing(name for name, _ in imputed[0].columns) or "a Q-value"
                imputations.extend(
                    plan_imputations(known & members, lacking & members, anchor, weights, what)
                )
        return imputed + group(lacking & ~needed, reason, "dropped", table, columns)

    def left(among: Mask, columns: Sequence[str]) -> list[Group]:
        return group(among & gone, "not followed throughout", "reweighted", table, columns)

    counted = []
    for branch in branches:
        model, present = branch.model, branch.eligible & ~lost
        unfitted = [*model.stage.treatments, *entry.rewards[model.stage.sides[0]].columns]
        history = [name for name in model.columns if name not in model.stage.treatments]
        counted.append((
            *group(branch.fitted, "fully observed", "fitted", table),
            *group(
                present & branch.predicted & ~branch.fitted,
                "treatment or reward missing",
                "predicted" if earlier else "dropped",
                table,
                unfitted,
            ),
            *without_value(
                present & ~branch.history_known, branch.predicted, "history incomplete", history
            ),
            *without_value(
                present & branch.history_known & ~branch.predicted,
                branch.predicted,
                "no one like them in the regression",
                unfitted,
            ),
            *group(branch.eligible & lost & ~gone, "later eligibility unknown", "dropped", table),
            *left(branch.eligible, [*unfitted, *history]),
        ))  # fmt: skip

    others, reward = entry.assigned == NOT_ELIGIBLE, next(iter(entry.rewards.values()))
    passing = others & ~lost & ~np.isnan(reward.values)
    if earlier:
        not_eligible = (
            *group(passing, "not eligible", "passed", table),
            *without_value(
                others & ~lost & ~passing, passing, "not eligible, reward missing", reward.columns
            ),
            *group(others & lost & ~gone, "not eligible, and later unknown", "dropped", table),
            *left(others, reward.columns),
        )
    else:
        not_eligible = (*group(others, "not eligible", "unneeded", table),)
    deciding = [name for gate in entry.gates for name in gate.columns if name in table]
    undecided = entry.assigned == UNKNOWN
    unknown = group(undecided & ~gone, "eligibility unknown", "dropped", table, deciding)
    unknown += left(undecided, deciding)
    arrays = StageArrays(
        tuple(branch.decision for branch in branches),
        passing if passing.any() else None,
        np.where(passing, sign * reward.values, 0),
        tuple(imputations),
    )
    return arrays, Roster(tuple(counted), not_eligible, tuple(unknown))
