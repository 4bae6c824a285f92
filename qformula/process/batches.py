"""A log under a basis: the passes in which every estimator takes its sums."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from qformula.arrays import Floats, Ints
from qformula.errors import DataError
from qformula.formula.table import Table
from qformula.process.basis import Basis, times_triangle
from qformula.process.log import Log, Piece, Selection, Transitions

_Result = TypeVar("_Result")

_KEPT_NUMBERS = 8_000_000  # a smaller basis matrix is kept between passes


@dataclass(frozen=True)
class Batch:
    """A chunk, with its basis evaluated. Only sums of squares need phi itself."""

    states: Table
    moves: Transitions
    raw: Floats  # (states, L)
    transform: Floats  # (L, L) phi = raw @ transform

    @cached_property
    def by_action(self) -> list[tuple[int, Ints, slice]]:
        """An action, its transitions, and their states."""
        row, action = self.moves.row, self.moves.action
        members = (np.flatnonzero(action == a) for a in np.flatnonzero(np.bincount(action)))
        return [(int(action[k[0]]), k, slice(row[k[0]], row[k[-1]] + 1)) for k in members]

    @cached_property
    def phi(self) -> Floats:
        return times_triangle(self.raw, self.transform)

    @property
    def groups(self) -> list[tuple[int, Ints, Floats]]:
        """An action, its transitions, and their phi."""
        return [(a, members, self.phi[rows]) for a, members, rows in self.by_action]

    def gram(self, n_options: int) -> Floats:
        """(options, L, L): the weighted sum of phi's outer products, by action."""
        sums = np.zeros((n_options, *self.transform.shape))
        for a, members, phi in self.groups:
            light = np.flatnonzero(self.moves.weight[members] < 1)  # only some endings are
            excess = phi[light] * np.sqrt(1 - self.moves.weight[members[light], None])
            sums[a] = phi.T @ phi - excess.T @ excess
        return sums

    def times(self, slopes: Floats) -> Floats:
        """phi @ slopes, (states, k)."""
        return np.asarray(((self.transform @ slopes).T @ self.raw.T).T)

    def moments(self, values: Floats, n_options: int) -> Floats:
        """(options, L): the sum of phi times `values` over each action's transitions."""
        sums = np.zeros((n_options, len(self.transform)))
        for a, members, rows in self.by_action:
            sums[a] = values[members] @ self.raw[rows]
        return sums @ self.transform

    def taken(self, q: Floats) -> Floats:
        """From (states, options) values to each transition's own."""
        return q[self.moves.row, self.moves.action]


class Batches:
    """For any number of passes."""

    def __init__(self, basis: Basis, log: Log) -> None:
        self.basis, self.log = basis, log
        self._held = log.held
        self._open: Callable[[Any], Iterable[Batch]] = partial(_evaluate, basis, log.selection)
        if log.n * basis.size <= _KEPT_NUMBERS:
            listed = partial(_opened, list, [self._open])
            self._held = log.pieces.store.keep(listed, zip(self._held), "Evaluating the basis")
            self._open = iter

    def ignoring_actions(self) -> Batches:
        other = copy(self)
        other.basis = self.basis.ignoring_actions()
        return other


def sweep(
    function: Callable[..., _Result], views: Sequence[Batches], label: str
) -> Iterator[_Result]:
    """One pass. For each piece of a log, `function` is given its batches under each of `views`.

    It may run on another machine, so it must hold no log, and can change nothing here.
    """
    task = partial(_opened, function, [view._open for view in views])
    held = zip(*(view._held for view in views), strict=True)
    return views[0].log.pieces.store.map(task, held, label)


def _opened(
    function: Callable[..., _Result], openers: Sequence[Callable[..., Any]], *parts: Any
) -> _Result:
    return function(*(opener(part) for opener, part in zip(openers, parts, strict=True)))


def _evaluate(basis: Basis, selection: Selection, piece: Piece) -> Iterator[Batch]:
    features = basis.features
    for chunk in selection(piece).chunks():
        raw = basis.raw(chunk.states)
        if np.isnan(raw[:, 0]).any():
            features.design.require_known_levels(chunk.states, features.options.treatments)
            raise DataError("The formula is missing for some actions. Define it for all of them.")
        yield Batch(chunk.states, chunk.moves, raw, basis.transform)
