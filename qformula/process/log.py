"""A log's transitions, served as chunks that can be passed over again and again.

Every estimator is a few sums over `Log.chunks()`, and learns its knots from `Log.sample`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import pandas as pd

from qformula.arrays import Floats, Ints, Mask
from qformula.formula.table import Table
from qformula.process.spec import Process
from qformula.process.state import State
from qformula.trial.options import Options

CHUNK = 8_192
SAMPLE = 20_000
CLUSTERS = 5_000


@dataclass(frozen=True)
class Transitions:
    """(transitions,) arrays, in order of subject and time."""

    row: Ints  # of the state, in the accompanying table
    next_row: Ints  # of the next state; the same row if the episode ends
    action: Ints
    reward: Floats
    discount: Floats  # zero if the episode ends
    weight: Floats
    subject: Ints
    step: Ints  # how many rows of this subject came before
    ends: Mask

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, which: Mask | Ints | slice) -> Transitions:
        return Transitions(*(getattr(self, field.name)[which] for field in fields(self)))

    def rows(self) -> Ints:
        """The rows whose states these transitions need, in order."""
        rows = np.column_stack([self.row, self.next_row]).ravel()
        return rows[np.r_[True, rows[1:] > rows[:-1]]]


@dataclass(frozen=True)
class Chunk:
    states: Table
    moves: Transitions


@dataclass(frozen=True)
class Account:
    """What became of each row of the user's log."""

    n_rows: int
    lost: dict[str, int]  # rows that start no transition, by reason
    step: str
    marks_transition: bool
    reweighted: bool
    gaps_hide_endings: bool


@dataclass(frozen=True)
class Rewards:
    centre: float  # the constant Q-function that fits best
    sd: float
    low: float
    high: float
    surprise: float  # the standard deviation of that constant's Bellman residuals
    stake: float  # what one decision may gain or lose


@dataclass(frozen=True, eq=False)
class Log:
    """The transitions of a log, or of some of its blocks."""

    process: Process
    state: State
    copies: int  # how many times the formula repeats a sieve
    options: Options
    table: Table  # the user's rows, in order of subject and time
    moves: Transitions
    ids: pd.Index
    initial: Table  # the state that each subject starts in
    initial_subject: Ints
    witnesses: tuple[tuple[Ints, Ints], ...]  # by discrete column: each row's level, a row of each
    account: Account

    @property
    def n(self) -> int:
        return len(self.moves)

    def select(self, which: Mask) -> Log:
        return replace(self, moves=self.moves[which])

    def chunks(self) -> Iterator[Chunk]:
        for start in range(0, self.n, CHUNK):
            moves = self.moves[start : start + CHUNK]
            yield self._chunk(moves, moves.rows())

    def _chunk(self, moves: Transitions, rows: Ints) -> Chunk:
        here, there = np.searchsorted(rows, moves.row), np.searchsorted(rows, moves.next_row)
        return Chunk(self.table.take(rows), replace(moves, row=here, next_row=there))

    @cached_property
    def sample(self) -> Chunk:
        """A bounded sample of transitions. Its states show every level that the log has."""
        moves = self.moves
        if self.n > SAMPLE:
            drawn = np.random.default_rng(0).choice(self.n, SAMPLE, replace=False)
            moves = moves[np.union1d(drawn, np.unique(moves.action, return_index=True)[1])]
        rows = moves.rows()
        for levels, examples in self.witnesses:
            absent = np.bincount(levels[rows], minlength=len(examples)) == 0
            if absent.any():
                rows = np.union1d(rows, examples[absent])
        return self._chunk(moves, rows)

    @cached_property
    def action_counts(self) -> Ints:
        return np.bincount(self.moves.action, minlength=len(self.options.values))

    @cached_property
    def n_subjects(self) -> int:
        """How many subjects have a transition."""
        return 1 + int(np.count_nonzero(np.diff(self.moves.subject)))

    @property
    def n_clusters(self) -> int:
        """Subjects beyond `CLUSTERS` share clusters, which keeps memory bounded."""
        return min(len(self.ids), CLUSTERS)

    @cached_property
    def rewards(self) -> Rewards:
        reward, weight = self.moves.reward, self.moves.weight
        centre = (weight @ reward) / (weight @ (1 - self.moves.discount))
        sd, low, high = float(reward.std()), float(reward.min()), float(reward.max())
        if not self.moves.ends.any():
            return Rewards(float(centre), sd, low, high, sd, high - low)
        # An ending forfeits all later rewards, which matters even if every reward is the same.
        surprise = float((reward + centre * self.moves.discount).std())
        stake = high - low + self.process.discount * abs(centre)
        return Rewards(float(centre), sd, low, high, surprise, float(stake))


def periods_of(counts: Ints, n_periods: int) -> Ints:
    """Each step's period, such that periods share the steps' `counts` about equally."""
    return np.asarray((np.cumsum(counts) - counts / 2) * n_periods / counts.sum()).astype(int)
