"""A trial's primary analyses: its embedded regimes, and each stage's main effects.

Both are weighted regressions of the observed outcome on a few indicators, with standard errors that
are clustered on the person, or on the cluster if there is one. Treating fitted weights as known
errs wide.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from qformula import limits
from qformula.arrays import Floats, Ints, sum_by
from qformula.engine.batch import full_sample
from qformula.engine.carry import CarryRule
from qformula.engine.induction import Induction
from qformula.engine.scores import Linearised
from qformula.engine.whitening import whiten
from qformula.errors import DataError, located, people
from qformula.intervals.bias_aware import t_interval
from qformula.intervals.freedom import Freedom
from qformula.intervals.uncertainty import Uncertainty
from qformula.report.origin import in_use, trial_origin
from qformula.report.weights import describe_weights
from qformula.settings import Settings
from qformula.trial.eligibility import UNKNOWN
from qformula.trial.nuisance import covariates
from qformula.trial.prepare import Trial
from qformula.trial.stage import place
from qformula.values.embedded import Randomisation, embedded, randomisations
from qformula.values.estimates import Estimates, Joint
from qformula.values.estimators import (
    NO_CHANCE,
    check_supported,
    path_weights,
    total_reward,
    why_not_weighted,
)
from qformula.values.notes import sample_notes
from qformula.values.weighting import complete_weights, inverse_chance


@dataclass(frozen=True)
class _Means:
    values: Floats
    uncertainty: Uncertainty
    plain_errors: Floats  # from the uncorrected sandwich


def _adjusted_means(
    trial: Trial, weights: Floats, outcome: Floats, baseline: Floats, population: Floats
) -> _Means:
    """Each group's mean, at the population's mean of the (n, c) baseline covariates.

    `weights` is (groups, n). A person is copied into every group in which they have weight.
    """
    problem, (group, person) = trial.problem, np.nonzero(weights)
    w, y, units = weights[group, person], outcome[person], problem.units[person]
    shares = population / population.sum()
    centred = np.nan_to_num(baseline - shares @ np.nan_to_num(baseline)) * (shares > 0)[:, None]
    centred[:, np.ptp(baseline[shares > 0], axis=0) == 0] = 0
    design = np.hstack([np.eye(len(weights))[group], centred[person]])
    whitening = whiten(design * np.sqrt(w)[:, None])
    basis = whitening.apply(design)
    if len(np.unique(person)) <= basis.shape[1]:
        raise DataError("There are no more people than means and covariates. Adjust for fewer.")
    coordinates = (w * y) @ basis
    residuals, bread = y - basis @ coordinates, np.eye(len(coordinates))
    fit = Linearised(basis, bread, basis, residuals, w, np.ones(len(y)), y)
    to_means, slopes = np.split(whitening.transform, [len(weights)])
    # The covariates' mean is an estimate too.
    explained = centred[:, whitening.kept[len(weights) :] - len(weights)] @ slopes @ coordinates
    from_mean = sum_by(problem.units, shares * explained, problem.n_units)[:, None]

    scores, alone = fit.jackknife(units)
    scores = np.pad(scores, ((0, problem.n_units - len(scores)), (0, 0))) @ to_means.T + from_mean
    silent, alone = fit.silent @ to_means.T, alone @ to_means.T
    covariance = scores.T @ scores + silent.T @ silent + alone.T @ alone
    freedom = Freedom.of(units, [fit.loadings(to_means.T)], silent.T @ silent)
    plain = (
        sum_by(units, fit.lever * fit.residuals[:, None], problem.n_units) @ to_means.T + from_mean
    )
    plain_errors = np.sqrt((plain**2).sum(axis=0) + (silent**2).sum(axis=0))
    return _Means(to_means @ coordinates, t_interval(covariance, freedom), plain_errors)


def embedded_values(trial: Trial, settings: Settings, formula: str | None) -> Estimates:
    found, problem = embedded(trial), trial.problem
    if found is None:
        raise DataError(
            f"The design embeds more than {limits.REGIMES} regimes. Value the ones that matter with"
            " regime_value()."
        )
    point = Induction(full_sample(problem), CarryRule()).fit(earliest=len(trial.branches))
    eligible = np.asarray(trial.assigned[0] >= 0)
    baseline, notes = np.zeros((problem.n, 0)), []
    if formula is not None:
        functions = trial.branches[0][0].model.stage.functions
        adjusting = covariates(
            "covariates=", formula, trial.table, eligible, trial.future(0), functions
        )
        if lacking := (eligible & ~adjusting.known).sum():
            raise DataError(
                f"covariates= is missing for {people(lacking)}. A baseline value can safely be"
                " filled in, as with ifelse(is.na(x), mean(x), x)."
            )
        baseline = adjusting.matrix
        notes.append(f"Adjusted for {formula}, which must be measured before stage 1.")

    kept, rows = [], []
    for each in found:
        check_supported(trial, each.regime, point, models=False)
        row = path_weights(trial, point, each.regime)[0]
        if reason := why_not_weighted(trial, point, each.regime, row):
            notes.append(f"Left out {each.regime.name}: {reason}.")
        else:
            kept.append(each)
            rows.append(row)
    if not kept:
        raise DataError(f"No embedded regime can be valued. {notes[-1]} Check the stages.")
    found, weights = kept, np.array(rows)
    means = _adjusted_means(
        trial, weights, total_reward(trial), baseline, problem.case_weights * eligible
    )
    joint = Joint(
        [each.regime.name for each in found], means.values, means.uncertainty, settings.level
    )
    unit = np.eye(len(found))
    figures = joint.figures(unit)
    del figures["p_value"]
    if problem.clusters is None:
        figures["std_error"] = means.plain_errors
        notes.append(
            "std_error is the usual sandwich; intervals and tests also correct it for small"
            " samples."
        )
    best = int(np.argmax(settings.sign * means.values))
    behind = joint.figures(settings.sign * (unit[best] - unit), family=max(1, len(found) - 1))
    columns = {
        "regime": joint.names,
        **pd.DataFrame([each.choices for each in found]).drop(
            columns=["regime", "n"], errors="ignore"
        ),
        "n": (weights > 0).sum(axis=1),
        **figures,
        "may_be_best": ~(behind["conf_low"] > 0),
    }
    notes = [
        "The mean total reward if everyone followed each regime that the design embeds. may_be_best"
        " marks those that cannot be told from the best, allowing for all the comparisons.",
        *notes,
        *(
            f"Followed {name}: {describe_weights(row)}."
            for name, row in zip(joint.names, weights, strict=True)
        ),
        *(sample := sample_notes(trial, settings)),
    ]
    used = {"covariates": formula, **in_use(settings, "maximize")}
    origin = trial_origin("embedded_regimes", trial, used, remarks=sample)
    return Estimates.of(columns, notes, settings.level, joint, origin)


def stage_effects(trial: Trial, settings: Settings) -> Estimates:
    point = Induction(full_sample(trial.problem), CarryRule()).fit(earliest=len(trial.branches))
    rows, notes = list[dict[str, Any]](), list[str]()
    for s in range(len(trial.branches)):
        for group in randomisations(trial, s):
            with located(place(s, group.who)):
                rows += _effects(trial, settings, point, group, notes)
    frame = pd.DataFrame(rows)
    intro = (
        "Each option less each other, in the total reward from that stage on, among those who faced"
        " the decision and averaged over the later randomisations. Adjusted for the formula's main"
        " effects."
    )
    frame = frame.drop(columns="branch") if frame["branch"].isna().all() else frame
    sample = sample_notes(trial, settings)
    origin = trial_origin("main_effects", trial, in_use(settings), remarks=sample)
    return Estimates.of(dict(frame), [intro, *notes, *sample], settings.level, origin=origin)


def _effects(
    trial: Trial, settings: Settings, point: Induction, group: Randomisation, notes: list[str]
) -> Iterator[dict[str, Any]]:
    s, b = group.key
    branch, inverse = trial.branches[s][b], inverse_chance(trial, point, s)[0]
    options, members = branch.model.options, group.members & branch.predicted
    later = [trial.assigned[t] != UNKNOWN for t in range(s + 1, len(trial.branches))]
    weights = complete_weights(trial, point, s, members, [inverse > 0, *later])[0] * inverse
    given: Ints = np.unique(branch.received[weights > 0])
    if len(given) < 2:
        return
    chances = point.propensity(group.key, slice(None))[:, 0]
    for option in given:
        if barred := (members & (chances[option] < NO_CHANCE) & (chances.sum(axis=0) > 0)).sum():
            raise DataError(
                f"{people(barred)} had no chance of {options.describe(option)}, so the options"
                " cannot be compared among them. Say with eligible= or options= who had a choice."
            )
    by_option = (branch.received == given[:, None]) * weights
    if len(
        sparse := [
            o
            for o, row in zip(given, by_option, strict=True)
            if len(np.unique(trial.problem.units[row > 0])) < 2
        ]
    ):
        raise DataError(
            f"Only one person or cluster completed the trial with {options.describe(sparse[0])}."
            " Merge that option with another."
        )
    main = branch.decision.base[:, : -branch.decision.n_tailoring]
    main = main * (
        np.ptp(main[members], axis=0) > 1e-9
    )  # an intercept is constant but for rounding
    means = _adjusted_means(
        trial, by_option, total_reward(trial, s), main, trial.problem.case_weights * members
    )
    joint = Joint([], means.values, means.uncertainty, settings.level)
    notes.append(f"{place(s, group.who)}: {describe_weights(weights)}.")
    if left_out := (group.members & ~members).sum():
        notes.append(
            f"{place(s, group.who)}: {people(left_out)} with an incomplete history left out."
        )
    for position, name in enumerate(options.treatments):
        # At a factorial stage, a factor's effect is averaged over the other factors' combinations.
        cells = {
            (
                options.values[o][position],
                options.values[o][:position] + options.values[o][position + 1 :],
            ): i
            for i, o in enumerate(given)
        }
        for versus, option in combinations(dict.fromkeys(level for level, _ in cells), 2):
            shared = [rest for level, rest in cells if level == option and (versus, rest) in cells]
            contrast = np.zeros((1, len(given)))
            for rest in shared:
                contrast[0, [cells[option, rest], cells[versus, rest]]] = (
                    1 / len(shared),
                    -1 / len(shared),
                )
            if shared:
                labels = {
                    "stage": s + 1,
                    "branch": group.who,
                    "treatment": name,
                    "option": option,
                    "versus": versus,
                }
                figures = {column: values[0] for column, values in joint.figures(contrast).items()}
                yield {**labels, "n": int((weights > 0).sum()), **figures}
