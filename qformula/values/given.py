"""The values of regimes that were fixed before the data were seen."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from qformula.arrays import Floats
from qformula.engine.batch import Batch, full_sample
from qformula.engine.carry import CarryRule
from qformula.engine.induction import Induction
from qformula.engine.resampling import folds, stream
from qformula.errors import DataError
from qformula.report.origin import in_use, trial_origin
from qformula.report.weights import describe_weights
from qformula.settings import Settings
from qformula.trial.families import check_probabilities
from qformula.trial.omitted import find_omissions, refuse_clear_omissions
from qformula.trial.prepare import Trial
from qformula.values.crossfit import cross_fit, unit_scores
from qformula.values.estimates import Estimates, Joint, from_scores
from qformula.values.estimators import (
    check_supported,
    model_terms,
    path_weights,
    slots,
    total_reward,
    unseen_variance,
    why_not_weighted,
)
from qformula.values.notes import sample_notes
from qformula.values.regimes import Regime
from qformula.workers import run_all

VALUE_ESTIMATORS = ("doubly-robust", "ipw", "normalized-ipw", "regression")
_CELLS = 2**21
_Terms = Callable[[Batch], tuple[Floats, Floats]]


def _shared_fits(trial: Trial, estimator: str, batch: Batch) -> Induction:
    """What no regime affects: the propensities and, if models are used, the last stage's."""
    last = len(trial.branches) - 1
    return Induction(batch, CarryRule()).fit(last + 1 if estimator.endswith("ipw") else last)


def _terms(
    trial: Trial, regimes: Sequence[Regime], estimator: str, observed: bool, batch: Batch
) -> tuple[Floats, Floats]:
    """(regimes, B, n) terms, and the (B, n) weights with which they are averaged."""
    fits, terms = _shared_fits(trial, estimator, batch), []
    weights = fits.batch.row_weights(slice(None)) * (trial.assigned[0] >= 0)
    for regime in regimes:
        if estimator.endswith("ipw"):
            inverse = path_weights(trial, fits, regime) / np.where(weights > 0, weights, 1)
            reward, centre = total_reward(trial), np.zeros((1, 1))
            if estimator == "normalized-ipw":
                inverse /= _mean(inverse, weights)[:, None] + 1e-300
                centre = _mean(inverse * reward, weights)[:, None]
            terms.append(centre + inverse * (reward - centre))
        else:
            chosen = slots(trial, regime)
            own = fits.under(CarryRule(observed=observed, regime=chosen))
            terms.append(
                model_terms(trial, own, chosen, weights, augment=estimator != "regression")
            )
    return np.array(terms), weights


def _mean(terms: Floats, weights: Floats) -> Floats:
    return np.asarray((terms * weights).sum(axis=-1) / weights.sum(axis=-1))


def _jackknife(
    trial: Trial, settings: Settings, terms: _Terms, n_regimes: int
) -> tuple[Floats, str]:
    """(groups, regimes) scores from leaving out each unit, or each of many random groups."""
    problem = trial.problem
    count = min(problem.n_units, 1000 if problem.n <= 20_000 else 200)
    group = (
        np.arange(count)
        if count == problem.n_units
        else folds(stream(settings.seed, 3), problem.n_units, count)
    )
    step = max(1, _CELLS // (problem.n * n_regimes))
    tasks = [
        (trial, terms, group, np.arange(i, min(i + step, count)), settings.seed)
        for i in range(0, count, step)
    ]
    values = np.vstack(run_all(_without, tasks, settings.n_jobs, "Jackknife"))
    what = (
        "each unit"
        if count == problem.n_units
        else f"each of {count:,} random groups (seed {settings.seed})"
    )
    note = f"Intervals come from refitting every model without {what} in turn."
    return (values - values.mean(axis=0)) * np.sqrt((count - 1) / count), note


def _without(
    trial: Trial,
    terms: _Terms,
    group: np.ndarray,
    left_out: np.ndarray,
    seed: int,
) -> Floats:
    counts = (group != left_out[:, None]).astype(np.uint8)
    return _mean(*terms(Batch(trial.problem, counts, stream(seed, 4, int(left_out[0]))))).T


def given_values(
    trial: Trial,
    regimes: Sequence[Regime],
    estimator: str,
    plug_in: bool,
    settings: Settings,
    notes: Sequence[str],
) -> Estimates:
    problem, observed = trial.problem, settings.carry == "observed"
    point = _shared_fits(trial, estimator, full_sample(problem))
    uses_models = not estimator.endswith("ipw")
    followed = []
    for regime in regimes:
        check_supported(trial, regime, point, models=uses_models)
        if uses_models:
            own = point.under(CarryRule(observed=observed, regime=slots(trial, regime)))
            check_probabilities(trial, own)
            if estimator == "regression" and settings.carry is None:
                refuse_clear_omissions(trial, find_omissions(trial, own))
        if estimator != "regression":
            weights = path_weights(trial, point, regime)[0]
            if reason := why_not_weighted(trial, point, regime, weights):
                raise DataError(
                    f"Weighting cannot value the regime {regime.name!r}: {reason}."
                    " estimator='regression' relies on the models instead."
                )
            followed.append(f"Followed {regime.name}: {describe_weights(weights)}.")

    terms = partial(_terms, trial, regimes, estimator, observed)
    if uses_models and problem.first_parametric:
        crossed = cross_fit(trial, settings, regimes, learn=False)
        values, scores = crossed.values, crossed.scores
        method = f"The models are cross-fitted (seed {settings.seed})."
    else:
        each, weights = terms(full_sample(problem))
        values = _mean(each, weights)[:, 0]
        if plug_in:
            scores = unit_scores(problem, each[:, 0], weights[0])
            method = "Intervals take the fitted models as known."
        else:
            scores, method = _jackknife(trial, settings, terms, len(regimes))
    unseen = np.diag([unseen_variance(trial, regime) for regime in regimes])
    joint = Joint(
        [regime.name for regime in regimes], values, from_scores(scores, unseen), settings.level
    )
    figures = joint.figures(np.eye(len(regimes)))
    del figures["p_value"]
    intro = f"The mean total reward under the regime, by the {estimator} estimator. {method}"
    sample = [*notes, *sample_notes(trial, settings)]
    used = {"estimator": estimator, "interval": "plug-in" if plug_in else "auto"}
    used |= {"carry": settings.carry or "fitted", **in_use(settings)}
    origin = trial_origin("regime_value", trial, used, remarks=[method, *sample])
    columns = {"regime": joint.names, **figures}
    return Estimates.of(columns, [intro, *followed, *sample], settings.level, joint, origin)
