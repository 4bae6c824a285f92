"""One branch of one stage: its model, its people, and its arrays."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qformula.arrays import Floats, Ints, Mask
from qformula.engine.problem import Decision, Regression
from qformula.engine.whitening import LM_TOLERANCE, whiten
from qformula.errors import DataError, listing, people
from qformula.formula.design import Design, learn
from qformula.formula.evaluate import Evaluator
from qformula.formula.syntax import Call, deparse
from qformula.formula.table import Table
from qformula.formula.terms import Terms
from qformula.trial.model import Choices, Model, choices
from qformula.trial.options import check_options, find_options
from qformula.trial.stage import Stage

# A column this many standard deviations from zero loses its products to rounding.
_FAR = 1e4


@dataclass(frozen=True)
class Branch:
    """A branch's people. The masks and `received` run over all n people."""

    model: Model
    decision: Decision
    eligible: Mask
    received: Ints  # an index into the options; -1 if missing or not eligible
    history_known: Mask
    predicted: Mask  # at least one option's Q-value is identified
    restricted: Mask  # predicted, but some allowed option's Q-value is not identified
    slots: Ints  # (k, n) the option in each of the decision's slots

    @property
    def fitted(self) -> Mask:
        return self.decision.regression.members


def build_branch(
    stage: Stage,
    name: str | None,
    terms: Terms,
    evaluator: Evaluator,
    whole: Table,
    eligible: Mask,
    response: Floats,
    weights: Floats,
    sign: int,
) -> Branch:
    """Learn a branch's model. `response` is NaN for anyone who cannot be in its regression."""
    rows = np.flatnonzero(eligible)
    table = whole.subset(rows)
    options, received = find_options(stage.treatments, stage.options, table)
    usable = (received >= 0) & ~np.isnan(response[rows])
    if not usable.any():
        raise DataError(
            f"Nobody eligible has both the treatment {listing(stage.treatments)} and a reward that"
            " can be used. Check those columns, and the later stages' eligible=."
        )
    design = learn(terms, table, evaluator, usable)
    check_options(options, stage.options is not None, design, table)
    found = choices(design, options, table)
    history_known = np.asarray(found.allowed.any(axis=0))
    own = (received, np.arange(table.n))
    if len(barred := np.flatnonzero((received >= 0) & history_known & ~found.allowed[own])):
        raise DataError(
            f"{people(len(barred))} received a treatment that options= does not allow them, such as"
            f" {options.describe(received[barred[0]])} at index {table.index[barred[0]]}. Correct"
            " the data or the options."
        )
    fitted = np.flatnonzero(usable & history_known & found.design.complete()[own])
    observed = found.at(received[fitted], fitted)

    distances = _distances_from_zero(design, table)
    tailoring = design.involving(stage.treatments)
    whitening = whiten(
        observed * np.sqrt(weights[rows[fitted], None]),
        priority=np.argsort(np.argsort(tailoring, kind="stable")),
        tolerance=LM_TOLERANCE / max(distances.values(), default=1) ** 2,
    )
    model = Model(stage, name, design, options, whitening)
    _check_estimable(model, len(fitted), distances)
    identified = model.identified(found)
    identified[received[fitted], fitted] = True
    available = identified.sum(axis=0)
    if available.max() < 2:
        raise DataError(
            f"The data cannot compare the options of {listing(stage.treatments)} for anyone: the"
            " other terms determine who received which. Remove those terms, or check eligible=."
        )

    def spread(values: np.ndarray, among: Ints = rows, fill: int = 0) -> np.ndarray:
        everyone = np.full((whole.n, *values.shape[1:]), fill, dtype=values.dtype, order="F")
        everyone[among] = values
        return everyone

    members = rows[fitted]
    slots, base, contrasts, shares, offsets = _by_slot(model, found, identified)
    own_offset = found.design.offset[received[fitted], fitted]
    decision = Decision(
        Regression(
            spread(np.ones(len(members), bool), members), spread(whitening.apply(observed), members)
        ),
        spread(sign * (response[members] - own_offset), members),
        spread(base),
        np.stack([spread(contrast).T for contrast in contrasts]).transpose(0, 2, 1),
        spread(shares.T).T,
        spread(sign * offsets.T).T if design.offsets else None,
    )
    return Branch(
        model,
        decision,
        eligible,
        spread(received, fill=-1),
        spread(history_known),
        spread(available > 0),
        spread((available > 0) & (available < found.allowed.sum(axis=0))),
        spread(slots.T).T,
    )


def _by_slot(
    model: Model, found: Choices, identified: Mask
) -> tuple[Ints, Floats, list[Floats], Floats, Floats]:
    """Pack each person's identified options into slots, as `Decision` describes."""
    available = identified.sum(axis=0)
    rows = np.arange(len(available))
    in_use = np.arange(available.max())[:, None] < available
    rank = np.cumsum(identified, axis=0)
    slots = np.array([(rank > j).argmax(axis=0) for j in range(len(in_use))])
    slots = np.where(in_use, slots, slots[0])
    base = model.basis(found, slots[0], rows)
    contrasts = [model.contrast(found, slot, slots[0], rows) for slot in slots[1:]]
    offsets = found.design.offset[slots, rows]
    offsets[1:] -= offsets[0]
    for values in (base, *contrasts, offsets.T):
        values[available == 0] = 0
    return slots, base, contrasts, in_use / np.maximum(available, 1), offsets


def _distances_from_zero(design: Design, table: Table) -> dict[str, float]:
    """For numeric columns whose mean is large beside their range, the ratio of the two."""
    distances = {}
    for name in design.columns:
        if isinstance(values := table[name], np.ndarray):
            low, high = np.fmin.reduce(values), np.fmax.reduce(values)
            if 0 < high - low < abs(low):
                distances[name] = abs(low) / (high - low)
    return distances


def _check_estimable(model: Model, n_fit: int, distances: dict[str, float]) -> None:
    design, rank = model.design, len(model.whitening.kept)
    if n_fit <= rank:
        raise DataError(
            f"The regression has {people(n_fit)} for {len(design.products)} coefficients, which"
            " leaves nothing to estimate the noise from. Use fewer terms, and check that no"
            " identifier is in the formula."
        )
    far = {name for name, distance in distances.items() if distance > _FAR}
    if not (design.involving(far) & np.isnan(model.coefficient_map).any(axis=1)).any():
        return
    for label, product in zip(design.labels, design.products, strict=True):
        variables = [design.variables[part.variable] for part in product]
        parts = [v for v in variables if far.intersection(v.columns) and not v.levels]
        if len(parts) > 1 or any(_is_uncentred_call(variable.node) for variable in parts):
            name = min(far.intersection(parts[0].columns))
            raise DataError(
                f"{label} is lost to rounding, because {name!r} is so far from zero beside its"
                f" spread. Centre it: write scale({name}), or for a square poly({name}, 2)."
            )


def _is_uncentred_call(node: object) -> bool:
    centring = ("scale", "center", "standardize", "ns", "bs", "cr", "cc", "poly")
    return isinstance(node, Call) and (node.function not in centring or "raw" in deparse(node))
