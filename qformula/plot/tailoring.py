"""Who should get what: the effect along one variable, and the rule over two."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from qformula.arrays import Floats, Ints, Mask
from qformula.errors import QFormulaError, listing, located, suggestion
from qformula.fit import Fit
from qformula.formula.table import Table
from qformula.formula.values import label
from qformula.plot.intervals import Row, curves, forest
from qformula.plot.sheet import (
    HEIGHT,
    LITERAL,
    Sheet,
    area_style,
    height_of,
    library,
    measure,
    require,
    sources,
    wrap,
)
from qformula.policy_learning import LearnedPolicy
from qformula.process.queries import states
from qformula.report.layout import percent
from qformula.results.contrasts import one_branch
from qformula.results.profiles import (
    Profiles,
    Sample,
    Sweep,
    differences,
    neighbourhoods,
    patients,
    verdicts,
)
from qformula.results.record import BranchRecord, Record
from qformula.results.rule import predict, recommend
from qformula.results.tailoring import tailoring_variables
from qformula.trial.options import Options, option_key
from qformula.trial.stage import place

if TYPE_CHECKING:
    from matplotlib.axes import Axes

STEPS = 201
_FOOT = 0.07  # of the height, for the strip that shows the best option
_BINS = 14
_LISTED = 6
_UNDECIDED = -2
_WORK = 3e7  # cells of resamples that a map's intervals may read, unless it would be too coarse


def effect(
    fit: Fit,
    along: str,
    stage: int | None = None,
    *,
    branch: str | None = None,
    at: Mapping[str, Any] | None = None,
    versus: Any = None,
    options: Sequence[Any] | None = None,
    ax: Any = None,
) -> Axes:
    """Each option's effect along a variable, with its intervals, and where the best is decisive.

    The other covariates are held at their median, or commonest label, in the stage's regression.
    The effects are those of `Fit.effects` at these values, and "decisive" is `Fit.recommend`'s.

    Parameters
    ----------
    along
        A covariate. A numeric one runs over the middle 98% of its values.
    branch
        At a stage with branches, one's ``eligible`` condition.
    at
        ``{column: value}`` to hold a covariate elsewhere, or a list of values for `along`.
    versus
        The option to compare with; a tuple at a factorial stage. By default, the first.
    options
        Which to compare with it. By default, all. "Decisive" is always against every rival.
    ax
        A matplotlib Axes to draw on. By default, a new figure's.
    """
    require(fit, Fit, "effect() takes a fit")
    record, part = fit._record, one_branch(fit._record, stage, branch)
    model, level, here = part.rule.model, fit.settings.level, _place(part)
    with located(here):
        grid = patients(record, part).profiles([along], at, STEPS)
        table, (sweep,) = Table(grid.frame()), grid.sweeps
        best, decisive = verdicts(recommend([part.rule], table, level), model.options)
        base = int(predict([part.rule], table).count().argmax())
        base = base if versus is None else _option(model.options, versus)
        figures = differences(part.rule, table, base, level)
        shown = [i for i, each in enumerate(figures) if not np.isnan(each).all()]
        if options is not None:
            listed = options if isinstance(options, list) else [options]
            shown = [i for i in (_option(model.options, o) for o in listed) if i in shown]
        if not shown:
            raise QFormulaError(
                f"No option can be compared with {model.options.describe(base)} here."
                f" {' '.join(held(grid))} Choose other values with at=, or another versus=."
            )
    names = [model.options.describe(i) for i in range(len(figures))]
    tested = not np.isnan(figures[:, 1]).all()
    notes = [*held(grid), *_assumptions(record, part, tested)]
    if tested:
        each = "each value" if len(figures) == 2 else "each value and pair of options"
        notes.insert(0, f"Intervals are {percent(level)}, for {each} on its own.")
    if np.isnan(figures[shown, 0]).any() or (options is None and len(shown) + 1 < len(figures)):
        notes.insert(0, "Nothing is drawn where an option is not on offer, or not identified.")
    if along not in tailoring_variables(model) and model.stage.learner is None:
        notes.insert(0, f"{along} is in no tailoring term.")
    quantity = "probability" if model.stage.family == "binomial" else "mean outcome"
    axis = f"Difference in {quantity} ({'higher' if fit.settings.maximize else 'lower'} is better)"
    title = f"{here}: {names[shown[0]] if len(shown) == 1 else 'each option'} less {names[base]}"

    sheet = Sheet(ax)
    if sweep.discrete:
        rows = []
        for j, value in enumerate(sweep.values):
            verdict = f"{names[best[j]]} is decisively best" if decisive[j] else "undecided"
            heading = f"{along} = {label(value)}" + (f": {verdict}" if tested else "")
            rows += [Row(names[i], figures[i, :, j], heading) for i in shown]
        return forest(sheet, rows, title, axis, notes)
    labels = {i: names[i] if len(shown) > 1 else "" for i in shown}
    notes = curves(sheet, sweep.positions, figures, labels, True, _FOOT) + notes
    _strip(sheet, sweep, best, decisive if tested else best >= 0, names, tested)
    return sheet.finish(title, along, axis, notes)


def _strip(
    sheet: Sheet, sweep: Sweep, best: Ints, marked: Mask, names: Sequence[str], tested: bool
) -> None:
    """Along the foot of the plot: which option is decisively best, if any."""
    edges, start = _edges(sweep.positions, _span(sweep)), 0
    winners = np.where(marked | (best < 0), best, _UNDECIDED)
    styles = {i: area_style(i, tested) for i in np.unique(winners[winners >= 0])}
    if _UNDECIDED in winners:
        styles[_UNDECIDED] = {"facecolor": "0.93", "edgecolor": "0.25", "linewidth": 0.6}
    for winner, run in groupby(winners):
        end = start + len(list(run))
        kind = "undecided" if winner < 0 else "decisive" if tested else "best"
        if winner in styles:
            sheet.ax.axvspan(edges[start], edges[end], 0, _FOOT, gid=kind, **styles[winner])
        start = end
    for i, style in styles.items():
        verdict = f"{names[i]} {'is decisively' if tested else 'looks'} best"
        sheet.key(verdict if i >= 0 else "undecided", style)


def rule(
    result: Fit | LearnedPolicy,
    x: str,
    y: str | None = None,
    stage: int | None = None,
    *,
    branch: str | None = None,
    at: Mapping[str, Any] | None = None,
    data: Any = None,
    ax: Any = None,
) -> Axes:
    """A map of `recommend`'s answers over two variables, with circles where the data lie.

    Each option has a hatch, which is filled where it is decisively best, and pale where it only
    looks best. The other covariates are held at their median, or commonest label.

    Parameters
    ----------
    result
        A fit, or the result of `learn_policy`.
    x, y
        Covariates. Without `y`, the map is a strip.
    branch
        At a stage with branches, one's ``eligible`` condition.
    at
        ``{column: value}`` to hold a covariate elsewhere, or lists of values for `x` and `y`.
    data
        The people or states that set the ranges, typical values and circles. By default, those in
        the stage's regression; a policy has only the centres of its log's neighbourhoods.
    ax
        A matplotlib Axes to draw on. By default, a new figure's.
    """
    require(result, Fit | LearnedPolicy, "rule() takes a fit, or a learned policy")
    axes = [x] if y is None else [x, y]
    if isinstance(result, Fit):
        record, part = result._record, one_branch(result._record, stage, branch)
        here, options, sample = _place(part), part.rule.model.options, patients(record, part)
        cost = part.rule.uncertainty.cells_per_contrast * (len(options.values) - 1)
        steps, level = int(np.clip(np.sqrt(_WORK / cost), 30, 100)), result.settings.level
    else:
        if stage is not None or branch is not None:
            raise QFormulaError("A policy has no stages. Leave stage= and branch= out.")
        design = result._adviser.greedy.basis.features.design
        sample = Sample(neighbourhoods(result._adviser.atlas, design), result.columns, design)
        here, options, steps, level = "Learned policy", result.options, 70, result._adviser.level
    with located(here):
        sample = sample if data is None else replace(sample, table=states(data))
        grid = sample.profiles(axes, at, STEPS if y is None else steps)
        if isinstance(result, Fit):
            advice = recommend([part.rule], Table(grid.frame()), level)
        else:
            advice = result.recommend(grid.frame())
        if advice["not_ruled_out"].isna().all():
            raise QFormulaError(
                "The rule gives nothing on this map: nobody like this is eligible, or the data"
                f" identify no option. {' '.join(held(grid))} Choose other values with at=."
            )
    tested = bool(advice["conf_low"].notna().any())
    if isinstance(result, Fit):
        notes = _assumptions(record, part, tested)
    else:
        notes = [] if result.converged else ["NOT CONVERGED: do not rely on this policy."]
        notes += sources(result._outline.provenance)
    notes += [line for line in sources(sample.table.provenance) if line not in notes]

    sheet = Sheet(ax)
    across, up = (*grid.sweeps, Sweep("", [""], True, np.zeros(sample.table.n)))[:2]
    shape = len(across.values), len(up.values)
    best, decisive = (found.reshape(shape) for found in verdicts(advice, options))
    for i in np.unique(best[best >= 0]):
        styles = []
        for sure in (True, False):
            if (inside := (best == i) & (decisive == sure)).any():
                styles.append(area_style(i, sure))
                name = f"{options.describe(i)}: {'decisive' if sure else 'undecided'}"
                _region(sheet, across, up, inside, name, styles[-1])
        sheet.key(options.describe(i), *styles)
    title = f"{here}: the best option" + " (pale where undecided)" * tested
    if tested:
        notes.insert(
            0, f"Filled where decisive: every rival is ruled out, at the {percent(level)} level."
        )
    if (best < 0).any():
        notes.insert(0, "Blank where the rule gives nothing: not eligible, or not identified.")
    counted = isinstance(result, Fit) or data is not None
    notes = [_support(sheet, across, up, counted), *held(grid, counted), *notes]
    height = _frame(sheet, across, up, HEIGHT * (1.2 if y else 0.3))
    return sheet.finish(title, x, y or "", notes, height)


def _region(
    sheet: Sheet, across: Sweep, up: Sweep, inside: Mask, name: str, style: Mapping[str, Any]
) -> None:
    """Fill the part of the (across, up) grid that is `inside`. A label's cell is a unit wide."""
    sides = []
    for axis, sweep in enumerate((across, up)):
        halves = [-0.4999, 0.4999] if sweep.discrete else [0]
        sides.append(np.add.outer(sweep.positions, halves).ravel())
        inside = np.repeat(inside, len(halves), axis)
    contours = sheet.ax.contourf(*sides, inside.T.astype(float), [0.5, 1.5])
    contours.remove()  # only a patch is hatched alike in every version of matplotlib
    sheet.ax.add_patch(library("patches").PathPatch(contours.get_paths()[0], gid=name, **style))


def _span(sweep: Sweep) -> Floats:
    return sweep.positions[[0, -1]] + np.array([-0.5, 0.5]) * sweep.discrete


def _edges(points: Floats, span: Floats) -> Floats:
    """Of the cells that are nearest to each of some points in order."""
    return np.r_[span[0], (points[1:] + points[:-1]) / 2, span[1]]


def _bins(sweep: Sweep) -> Floats:
    """Their middles. Equal bins would split a short scale of whole numbers unevenly."""
    low, high = _span(sweep)
    whole = np.array_equal(sweep.seen, np.rint(sweep.seen), equal_nan=True)
    if sweep.discrete or (whole and 1 <= high - low <= 2 * _BINS):
        return np.arange(np.ceil(low), np.floor(high) + 1)
    return low + (high - low) * (np.arange(_BINS) + 0.5) / _BINS


def _support(sheet: Sheet, across: Sweep, up: Sweep, counted: bool) -> str:
    """A circle for each bin that holds data, so that no one's own values are drawn."""
    x, y = _bins(across), _bins(up)
    edges = _edges(x, _span(across)), _edges(y, _span(up))
    known = ~np.isnan(across.seen + up.seen)
    counts = np.histogram2d(across.seen[known], up.seen[known], edges)[0]
    i, j = np.nonzero(counts)
    areas = 130 * counts[i, j] / max(counts.max(), 1) if counted else 16
    ring = {"edgecolors": "white", "linewidths": 0.5, "clip_on": False, "zorder": 3}
    sheet.ax.scatter(x[i], y[j], areas, "black", gid="support", **ring)
    if not counted:
        return "Dots mark where the log has many states."
    off = int(known.sum() - counts.sum())
    return f"Circles' areas count the data, up to {counts.max():,.0f}" + (
        f"; {off:,} off the map." if off else "."
    )


def _frame(sheet: Sheet, across: Sweep, up: Sweep, height: float) -> float:
    """Set the limits and any labels' ticks. Returns the height that they need."""
    ax, size = sheet.ax, sheet.font
    ax.set(xlim=_span(across), ylim=_span(up))
    ax.spines[:].set_visible(True)
    if not up.name:
        ax.set_yticks([])
    elif up.discrete:
        names = [wrap(label(value), sheet.width / 4, size, 2) for value in up.values]
        height = max(height, len(names) * max(height_of(name, size) for name in names))
        ax.set_yticks(up.positions, names, **LITERAL)
        sheet.room = sheet.width - 45 - max(measure(name, size) for name in names)
    if not across.discrete:
        sheet.space_ticks()
        return height
    cell, names = sheet.room / len(across.values) - 2, [label(value) for value in across.values]
    if all(measure(word, size) < cell for name in names for word in name.split()):
        ax.set_xticks(across.positions, [wrap(name, cell, size, 4) for name in names], **LITERAL)
        return height
    size = max(2, min(size, cell))
    names = [wrap(name, 100, size, 1 + (cell > 3 * size)) for name in names]
    ax.set_xticks(across.positions, names, rotation=90, size=size, **LITERAL)
    return height + max(measure(name, size) for name in names)


def held(grid: Profiles, counted: bool = True) -> list[str]:
    """Say where the covariates that are not on an axis are held. Medians need `counted` rows."""
    notes, typical = [], "the median or commonest value" if counted else "values from the log"
    for lead, chosen in (("Held at", True), (f"Held at {typical}:", False)):
        pairs = [
            f"{name} = {f'{value:.6g}' if isinstance(value, float) and not chosen else label(value)}"
            for name, value in grid.held.items()
            if (name in grid.chosen) == chosen
        ]
        more = f", and {len(pairs) - _LISTED} more" if len(pairs) > _LISTED else ""
        notes += [f"{lead} {', '.join(pairs[:_LISTED])}{more}."] if pairs else []
    return notes


def _assumptions(record: Record, part: BranchRecord, tested: bool) -> list[str]:
    later = part.key[0] + 1 < len(record.trial.branches)
    return [
        *([] if tested else ["There are no intervals here, so nothing is known to be decisive."]),
        *(["Assumes the best later treatment."] if later else []),
        *sources(record.trial.table.provenance),
    ]


def _place(part: BranchRecord) -> str:
    return place(part.key[0], part.rule.model.branch)


def _option(options: Options, given: Any) -> int:
    key = option_key(given if isinstance(given, tuple) else (given,))
    if key not in options.positions:
        words = all(isinstance(each, str) for each in options.labels)
        hint = suggestion(given, options.labels) if words else f"Use {listing(options.labels, 12)}."
        raise QFormulaError(f"There is no option {given!r}. {hint}")
    return options.positions[key]
