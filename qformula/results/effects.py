"""Each option's mean outcome and the differences between them, by subgroup or at given values."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd

from qformula import limits
from qformula.arrays import Floats, Ints, distinct_rows
from qformula.errors import DataError, QFormulaError, listing, located, suggestion
from qformula.formula.table import Table, check_labels
from qformula.formula.values import Factor, as_factor, constant
from qformula.results.contrasts import family_size, figures, later
from qformula.results.record import BranchRecord, Record
from qformula.results.tables import FIGURES, stacked
from qformula.trial.model import choices
from qformula.trial.stage import place

_OWN_COLUMNS = ("stage", "branch", "effect", "option", "versus", "n", "assumes", *FIGURES)


@dataclass(frozen=True)
class _Effect:
    subgroup: tuple[Any, ...]
    option: Any
    versus: Any  # None for a mean
    n: int
    contrast: Floats  # (p,); NaN if the data do not identify it
    offset: float


def effects(
    record: Record,
    stage: object,
    by: str | Sequence[str] | None,
    at: Mapping[str, Any] | None,
    adjust: str | None,
) -> pd.DataFrame:
    parts = record.stage(stage)
    with located(place(parts[0].key[0])):
        by = [by] if isinstance(by, str) else list(by or ())
        grid = _grid(at, by, record, parts)
        found = [list(_branch_effects(record, part, by, grid)) for part in parts]
    # The family is the comparisons; the means are descriptions, and keep their own level.
    family = family_size(adjust, sum(e.versus is not None for each in found for e in each))
    frames = []
    for part, each in zip(parts, found, strict=True):
        contrasts = np.array([e.contrast for e in each]).reshape(-1, len(part.rule.coordinates))
        offsets = np.array([e.offset for e in each])
        is_mean = np.array([e.versus is None for e in each], dtype=bool)
        numbers = {name: np.full(len(each), np.nan) for name in FIGURES}
        for kind, size in ((is_mean, 1), (~is_mean, family)):
            rows = kind & ~np.isnan(contrasts[:, 0])
            known = figures(part.rule, contrasts[rows], offsets[rows], record.settings.level, size)
            for name, values in known.items():
                numbers[name][rows] = values
        frames.append((part, {
            **{name: _cells(e.subgroup[j] for e in each) for j, name in enumerate([*grid, *by])},
            "effect": np.where(is_mean, "mean", "difference"),
            "option": _cells(e.option for e in each),
            "versus": _cells(e.versus for e in each),
            "n": np.array([e.n for e in each], dtype=int),
            **numbers,
            **later(record, part, len(each)),
        }))  # fmt: skip
    return stacked(record, frames).infer_objects()


def _cells(values: Iterable[Any]) -> np.ndarray:
    return np.fromiter(values, dtype=object)


def _grid(
    at: Mapping[str, Any] | None, by: Sequence[str], record: Record, parts: Sequence[BranchRecord]
) -> dict[str, list[Any]]:
    """The values to try for each column in `at`, once `at` and `by` are known to make sense."""
    if at is not None and not isinstance(at, Mapping):
        raise QFormulaError("at= takes {column: value or list}, such as at={'age': [40, 60]}.")
    grid = {name: [v] if np.ndim(v) == 0 else list(v) for name, v in (at or {}).items()}
    models = [part.rule.model for part in parts]
    used = [c for model in models for c in model.columns if c not in model.options.treatments]
    for name, values in grid.items():
        if name not in used:
            raise QFormulaError(
                f"at= names {name!r}, which is no covariate here. {suggestion(name, used)}"
            )
        if not values or pd.isna(values).any():
            raise QFormulaError(f"at= needs a value for {name!r}; got {values!r}.")
    s = parts[0].key[0]
    later_stages = [part.rule.model.stage for part in record.branches if part.key[0] >= s]
    afterwards = {name for stage in later_stages for name in stage.treatments}
    afterwards.update(c for columns in record.trial.outcomes[s:] for c in columns if c not in used)
    if late := afterwards.intersection(by):
        raise QFormulaError(
            f"by= names {listing(late)}, which is not known before this decision, so its subgroups"
            " would not compare like with like. Remove it."
        )
    names = [*grid, *by]
    if clash := [name for name in names if name in _OWN_COLUMNS or names.count(name) > 1]:
        raise QFormulaError(
            f"{clash[0]!r} would name two columns of the result. Use it in only one of by= and at=,"
            " or rename it in the data."
        )
    return grid


def _subgroups(table: Table, by: Sequence[str]) -> list[tuple[tuple[Any, ...], Ints]]:
    """Each subgroup's values and rows. People who lack a value form a subgroup of their own."""
    codes = np.zeros((table.n, len(by) + 1))
    for j, name in enumerate(by):
        if isinstance(column := table[name], Factor):
            check_labels(column, name)
        factor = as_factor(column)
        codes[:, j] = np.where(factor.codes < 0, len(factor.levels), factor.codes)
    first, kind = distinct_rows(codes)
    if len(first) > limits.SUBGROUPS:
        raise DataError(
            f"by={list(by)} makes {len(first):,} subgroups; the limit is {limits.SUBGROUPS}. For a"
            " continuous column, choose values with at=."
        )
    return [
        (tuple(table.cells(name, first[[g]])[0] for name in by), np.flatnonzero(kind == g))
        for g in np.lexsort(codes[first].T[::-1])
    ]


def _branch_effects(
    record: Record, part: BranchRecord, by: Sequence[str], grid: Mapping[str, list[Any]]
) -> Iterator[_Effect]:
    model, table = part.rule.model, record.eligible_rows(part)
    weights, labels = record.trial.problem.case_weights[part.branch.eligible], model.options.labels
    subgroups = _subgroups(table, by)
    pairs = [(a, None) for a in range(len(labels))] + [
        (b, a) for a, b in combinations(range(len(labels)), 2)
    ]
    for values in product(*grid.values()):
        setting = dict(zip(grid, map(constant, values), strict=True))
        model.design.require_known_levels(table.assign(setting), set(model.columns) - set(grid))
        found = choices(model.design, model.options, table.assign(setting))
        identified, p = model.identified(found), len(part.rule.coordinates)
        for key, members in subgroups:
            for option, versus in pairs:
                both = [option] if versus is None else [option, versus]
                open_to = found.allowed[np.ix_(np.array(both), members)].all(axis=0)
                rows = members[open_to & identified[:, members].any(axis=0)]
                if not len(rows):
                    continue
                offsets = found.design.offset[option, rows]
                if versus is None:
                    contrasts = model.basis(found, option, rows)
                else:
                    contrasts = model.contrast(found, option, versus, rows)
                    offsets = offsets - found.design.offset[versus, rows]
                share = weights[rows] / weights[rows].sum()
                mean = np.pad(share @ contrasts, (p - contrasts.shape[1], 0))
                yield _Effect(
                    (*values, *key),
                    labels[option],
                    None if versus is None else labels[versus],
                    len(rows),
                    mean if identified[both][:, rows].all() else mean * np.nan,
                    share @ offsets,
                )
