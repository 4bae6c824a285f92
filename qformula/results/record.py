"""Everything that a fit found. Printing and export read this and compute nothing statistical."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qformula.arrays import Floats
from qformula.engine.induction import Induction, full_sample
from qformula.engine.problem import Key
from qformula.engine.scores import pooled_sd, silent_directions
from qformula.engine.ties import tie_counts
from qformula.errors import QFormulaError
from qformula.formula.table import Table
from qformula.intervals.choose import intervals
from qformula.intervals.uncertainty import BranchInterval
from qformula.results.rule import Rule, resolution
from qformula.settings import Settings
from qformula.trial.branch import Branch
from qformula.trial.model import choices
from qformula.trial.omitted import Omission, find_omissions, refuse_clear_omissions
from qformula.trial.prepare import Trial
from qformula.trial.roster import Group


@dataclass(frozen=True)
class BranchRecord:
    key: Key
    branch: Branch
    rule: Rule
    groups: tuple[Group, ...]
    tie_share: float
    interval: BranchInterval


@dataclass(frozen=True)
class Record:
    settings: Settings
    trial: Trial
    point: Induction
    branches: tuple[BranchRecord, ...]
    tie_shares: tuple[float, ...]  # by stage, with branches pooled
    omissions: tuple[Omission, ...]

    def stage(self, number: object) -> tuple[BranchRecord, ...]:
        """A stage's branches, by the user's number for it. A one-stage fit needs no number."""
        count = len(self.trial.branches)
        number = 1 if number is None and count == 1 else number
        if isinstance(number, bool) or number not in range(1, count + 1):
            raise QFormulaError(f"Say which stage: stage= takes 1 to {count}; got {number!r}.")
        return tuple(record for record in self.branches if record.key[0] + 1 == number)

    def select(self, number: object) -> tuple[BranchRecord, ...]:
        """One stage's branches, or every stage's."""
        return self.branches if number is None else self.stage(number)

    def eligible_rows(self, record: BranchRecord) -> Table:
        return self.trial.table.subset(np.flatnonzero(record.branch.eligible))

    def recommended(self, record: BranchRecord) -> list[int]:
        """How many of the branch's own people the rule gives each option."""
        model = record.rule.model
        found = choices(model.design, model.options, self.eligible_rows(record))
        best = record.rule.best(found, model.identified(found))
        return [int((best == option).sum()) for option in range(len(model.options.values))]

    def residual_noise(self, record: BranchRecord) -> tuple[float, int]:
        """The residual standard deviation, and how many cells were fitted without residuals."""
        arguments = (
            self.trial.problem,
            record.branch.decision.regression,
            self.point.residuals(record.key),
        )
        return pooled_sd(*arguments), len(silent_directions(*arguments))


def analyse(trial: Trial, settings: Settings) -> Record:
    """Fit a prepared trial, and find its intervals."""
    problem = trial.problem
    point = Induction(full_sample(problem), settings.rule).fit()
    omissions = [] if settings.carry == "observed" else find_omissions(trial, point)
    if settings.carry is None:
        refuse_clear_omissions(trial, omissions)

    ties = {key: np.ravel(tie_counts(point, key)) for key in problem.decisions}
    pooled = [
        np.sum([ties[key] for key in ties if key[0] == s], axis=0)
        for s in range(len(problem.stages))
    ]
    shares = tuple(float(tied / total) for tied, total in pooled)
    terms: dict[Key, Floats] = {
        (s, b): trial.branches[s][b].model.whitening.transform for s, b in problem.decisions
    }
    found = intervals(point, settings, terms, shares)

    records = []
    for s, b in problem.decisions:
        branch, coordinates = trial.branches[s][b], point.solutions[s, b].coefficients[0]
        rule = Rule(
            branch.model,
            trial.gates[s][b],
            coordinates,
            trial.sign,
            resolution(coordinates, problem.n),
            found[s, b].uncertainty,
        )
        share = float(ties[s, b][0] / ties[s, b][1])
        records.append(
            BranchRecord((s, b), branch, rule, trial.rosters[s].branches[b], share, found[s, b])
        )
    return Record(settings, trial, point, tuple(records), shares, tuple(omissions))
