"""The value of a learned rule, and its gain over each one-size-fits-all regime."""

import numpy as np

from qformula import limits
from qformula.engine.batch import full_sample
from qformula.engine.induction import Induction
from qformula.errors import DataError
from qformula.report.weights import describe_weights
from qformula.results.record import Record
from qformula.trial.propensity import with_propensities
from qformula.values.crossfit import cross_fit
from qformula.values.embedded import embedded
from qformula.values.estimates import Estimates, Joint, from_scores
from qformula.values.estimators import check_supported, path_weights
from qformula.values.notes import sample_notes
from qformula.values.regimes import Regime


def learned_value(record: Record) -> Estimates:
    settings, trial = record.settings, record.trial
    if not trial.problem.propensities:
        trial = with_propensities(trial, "value()", settings.seed)
    point = Induction(full_sample(trial.problem), settings.rule).fit(earliest=len(trial.branches))
    learned = Regime(
        "learned rule", {part.key: record.best_options(part) for part in record.branches}
    )
    check_supported(trial, learned, point)
    fixed, notes = [], []
    found = embedded(trial)
    if found is None:
        notes.append(
            f"There are over {limits.REGIMES} one-size-fits-all regimes, so no gains are shown."
        )
    for regime in (each.regime for each in found or ()):
        try:
            check_supported(trial, regime, point)
            fixed.append(regime)
        except DataError:
            notes.append(
                f"No gain is shown over {regime.name}, which some people had no chance of."
            )

    crossed = cross_fit(trial, settings, fixed, learn=True)
    extra = np.zeros((len(crossed.values),) * 2)
    extra[0, 0] = max(crossed.instability, 0)
    names = [regime.name for regime in (learned, *fixed)]
    joint = Joint(names, crossed.values, from_scores(crossed.scores, extra), settings.level)
    unit = np.eye(len(names))
    figures = joint.figures(np.vstack([unit[0], settings.sign * (unit[0] - unit[1:])]))
    figures["p_value"][0] = np.nan
    weights = path_weights(trial, point, learned)[0]
    notes = [
        "value: the mean total reward if new patients like these followed the learned rule. It is"
        f" doubly robust, and each person is scored by a rule learned without their fold, one of"
        f" {crossed.n_folds} (seed {settings.seed}). The best possible rule may do better.",
        "gain over: how much better the learned rule is than giving everyone that regime.",
        *([f"Followed the learned rule: {describe_weights(weights)}."] if weights.any() else []),
        *notes,
        *sample_notes(trial, settings),
    ]
    columns = {"quantity": ["value"] + ["gain over"] * len(fixed), "regime": names, **figures}
    return Estimates.of(columns, notes, settings.level, joint)
