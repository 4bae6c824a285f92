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
from qformula.process.basis import Basis
from qformula.process.log import Log, Piece, Selection, Transitions
from qformula.process.store import add_up

_Result = TypeVar("_Result")

_KEPT_NUMBERS = 8_000_000  # a smaller basis matrix is kept between passes


@dataclass(frozen=True)
class Batch:
    """A chunk, with its basis evaluated. Sums are taken over `raw`, and transformed afterwards."""

    states: Table
    moves: Transitions
    raw: Floats  # (states, L), column by column
    transform: Floats  # (L, L) phi = raw @ transform

    @cached_property
    def groups(self) -> list[tuple[int, Ints, slice]]:
        """An action, its transitions, and their states."""
        row, action = self.moves.row, self.moves.action
        members = (np.flatnonzero(action == a) for a in np.flatnonzero(np.bincount(action)))
        return [(int(action[k[0]]), k, slice(row[k[0]], row[k[-1]] + 1)) for k in members]

    def times(self, slopes: Floats) -> Floats:
        """phi @ slopes, (states, k)."""
        return np.asarray(((self.transform @ slopes).T @ self.raw.T).T)

    def moments(self, values: Floats, n_options: int) -> Floats:
        """(options, L): the sum of phi times `values` over each action's transitions."""
        sums = np.zeros((n_options, len(self.transform)))
        for a, members, rows in self.groups:
            sums[a] = values[members] @ self.raw[rows]
        return sums @ self.transform

    def taken(self, q: Floats) -> Floats:
        """From (states, options) values to each transition's own."""
        return q[self.moves.row, self.moves.action]


class Batches:
    """For any number of passes."""

    def __init__(self, basis: Basis, log: Log) -> None:
        self.basis, self.log = basis, log
        self._grams: Floats | None = None
        self._held = log.held
        self._open: Callable[[Any], Iterable[Batch]] = partial(_evaluate, basis, log.selection)
        if log.n * basis.size <= _KEPT_NUMBERS:
            listed = partial(_opened, list, [self._open])
            self._held = log.pieces.store.keep(listed, zip(self._held), "Evaluating the basis")
            self._open = iter

    def total(
        self, function: Callable[[Iterable[Batch]], Sequence[Any]], label: str
    ) -> tuple[Floats, Sequence[Any]]:
        """The Gram matrices, and `function`'s sums over a pass. The first pass finds both.

        Those are (2, options, L, L): of phi as it is, and under the transitions' weights.
        """
        if self._grams is not None:
            return self._grams, add_up(sweep(function, [self], label))
        shape = (2, len(self.basis.loadings), self.basis.size, self.basis.size)
        grams, *sums = add_up(sweep(partial(_with_grams, function, shape), [self], label))
        grams[1] += grams[0]
        self._grams = self.basis.transform.T @ grams @ self.basis.transform
        return self._grams, sums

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


def _with_grams(
    function: Callable[..., Sequence[Any]], shape: tuple[int, ...], batches: Iterable[Batch]
) -> Sequence[Any]:
    grams = np.zeros(shape)

    def counted(batch: Batch) -> Batch:
        for a, members, rows in batch.groups:
            raw, weight = batch.raw[rows], batch.moves.weight[members]
            grams[0, a] += raw.T @ raw
            if len(light := np.flatnonzero(weight < 1)):  # only some endings are
                grams[1, a] += (raw[light].T * (weight[light] - 1)) @ raw[light]
        return batch

    return grams, *function(map(counted, batches))


def _opened(
    function: Callable[..., _Result], openers: Sequence[Callable[..., Any]], *parts: Any
) -> _Result:
    return function(*(opener(part) for opener, part in zip(openers, parts, strict=True)))


def _evaluate(basis: Basis, selection: Selection, piece: Piece) -> Iterator[Batch]:
    features = basis.features
    for chunk in selection(piece).chunks():
        raw = basis.raw(chunk.states)
        if np.isnan(raw @ np.ones(basis.size)).any():
            features.design.require_known_levels(chunk.states, features.options.treatments)
            raise DataError("The formula is missing for some actions. Define it for all of them.")
        yield Batch(chunk.states, chunk.moves, raw, basis.transform)
