"""Refuse pairs of a fitter and a rule that make no sense, and probabilities that are not."""

import numpy as np

from qformula.engine.induction import Induction
from qformula.errors import DataError, QFormulaError, located, people
from qformula.settings import Settings
from qformula.trial.prepare import Trial
from qformula.trial.stage import place

_LAST = "the reward", "Code it 0 and 1, as in I(Y == 2)."
_EARLIER = (
    "the reward plus what later stages carry back",
    "Rewards add up: leave family= out here to model the expected number of successes, or divide"
    " every reward by the number of stages. A later linear stage can also predict outside the"
    " range; make it binomial.",
)


def check_fitters(trial: Trial, settings: Settings) -> None:
    for s, b in trial.problem.decisions:
        model = trial.branches[s][b].model
        flexible, binomial = model.stage.learner is not None, model.stage.family == "binomial"
        kind = "learner=" if flexible else "family='binomial'"
        faults = {
            f"{settings.method}() needs a linear model, so it takes no {kind}. Use qlearn(), and"
            " regime_value() for a doubly robust value.": settings.method != "qlearn",
            f"offset() cannot be used with {kind}. Make it a term.": model.design.offsets,
            f"estimator={settings.estimator!r} needs standard errors, which a learner does not"
            " have. Use 'hard-max'.": flexible and s > 0 and settings.estimator != "hard-max",
            "carry='observed' adds residuals, which would take this stage's targets outside 0 to 1."
            " Use carry='fitted', or a linear model here.": binomial
            and settings.carry == "observed"
            and s + 1 < len(trial.branches),
        }
        for message, at_fault in faults.items():
            if at_fault and (flexible or binomial):
                raise QFormulaError(f"{place(s, model.branch)}: {message}")


def check_probabilities(trial: Trial, point: Induction) -> None:
    for key, decision in reversed(trial.problem.decisions.items()):
        if decision.regression.floor is None:
            continue
        target = trial.sign * point.target(key, slice(None))[0, decision.regression.members]
        outside = (target < -1e-9) | (target > 1 + 1e-9)
        with located(place(key[0], trial.branches[key[0]][key[1]].model.branch)):
            if outside.any():
                what, remedy = _LAST if key[0] + 1 == len(trial.branches) else _EARLIER
                raise DataError(
                    f"family='binomial' needs a value between 0 and 1, but {what} runs from"
                    f" {target.min():.3g} to {target.max():.3g}, outside that for"
                    f" {people(outside.sum())}. {remedy}"
                )
            if np.ptp(target) == 0 and target[0] in (0, 1):
                raise DataError(
                    f"The reward is {abs(target[0]):g} for everyone, so there is nothing to fit."
                    " Check it."
                )
