"""Each person's term in a regime's inverse-probability, regression and doubly robust values."""

from collections.abc import Mapping

import numpy as np

from qformula.arrays import Floats, Ints, first_true
from qformula.engine.induction import Induction
from qformula.engine.problem import Key
from qformula.errors import DataError, located, people
from qformula.trial.eligibility import NOT_ELIGIBLE
from qformula.trial.prepare import Trial
from qformula.trial.propensity import no_accident
from qformula.trial.stage import place
from qformula.values.missing import filled, stranded
from qformula.values.regimes import Regime
from qformula.values.weighting import complete_weights, inverse_chance, received_chance

NO_CHANCE = 1e-6
_MOST_STRANDED = 0.1  # of a regime's weight, that may be on courses with no recorded outcome


def slots(trial: Trial, regime: Regime) -> dict[Key, Ints]:
    """(1, n) for the engine. Off the regime's path it may name no open option, and there the one
    received is kept."""
    found = {}
    for key, decision in trial.problem.decisions.items():
        matches = decision.slots == regime.options[key]
        found[key] = np.where(matches.any(axis=0), first_true(matches), decision.received)[None]
    return found


def check_supported(trial: Trial, regime: Regime, point: Induction, *, models: bool) -> None:
    """Refuse a regime that needs an option which its followers had no chance of. With `models`, its
    Q-values must be identified too."""
    for key, decision in trial.problem.decisions.items():
        branch, wanted = trial.branches[key[0]][key[1]], regime.options[key]
        on_path = regime.followers(trial, key[0]) & branch.allowed.any(axis=0) & (wanted >= 0)
        lacking = on_path & branch.predicted & ~(decision.slots == wanted).any(axis=0) & models
        chances = branch.allowed / np.maximum(branch.allowed.sum(axis=0), 1)
        if key in trial.problem.propensities:
            chances = point.propensity(key, slice(None))[:, 0]
        chance = np.take_along_axis(chances, np.maximum(wanted, 0)[None], axis=0)[0]
        lacking |= on_path & (chance < NO_CHANCE) & (chances.sum(axis=0) > 0)
        for option in np.unique(wanted[on_path]):
            rows = np.flatnonzero(on_path & (wanted == option) & (branch.received >= 0))
            if len(rows) and not (branch.received[rows] == option).any():
                lacking[rows] |= no_accident(trial, branch, rows, chance[rows], 1e-4)
        with located(f"{place(key[0], branch.model.branch)}, regime {regime.name!r}"):
            if lacking.any():
                raise DataError(
                    f"It gives {branch.model.options.describe(wanted[lacking][0])} to people who"
                    f" had no chance of it ({people(lacking.sum())}), so the data cannot say how"
                    " they would fare. Give them another option, or say with eligible= or"
                    " options= who had a choice. If the propensity is fitted, check that its"
                    " terms do not determine the treatment."
                )


def why_not_weighted(trial: Trial, point: Induction, regime: Regime, weights: Floats) -> str | None:
    """What stops a regime from being valued by its followers' (n,) weights alone, if anything."""
    if len(np.unique(trial.problem.units[weights > 0])) < 2:
        return "fewer than two people or clusters completed it"
    stages = range(len(trial.branches))
    lost = regime.followers(trial, len(stages)) & np.any(
        [stranded(trial, s) for s in stages], axis=0
    )
    share = point.batch.row_weights(slice(None))[0] * np.prod(
        [inverse_chance(trial, point, s)[0] for s in stages], axis=0
    )
    if share[lost].sum() > _MOST_STRANDED * weights.sum():
        return f"on one of its courses of treatment, none of {people(lost.sum())} has an outcome"
    return None


def unseen_variance(trial: Trial, regime: Regime) -> float:
    """If a regime's followers all had one outcome, such as no event, its value would seem exact.
    It is then given the variance of a mean of that many of the trial's outcomes."""
    total = trial.rewards.sum(axis=0)
    own = total[regime.followers(trial, len(trial.branches)) & ~np.isnan(total)]
    return float(np.nanvar(total) / len(own)) if len(own) and np.ptp(own) == 0 else 0.0


def path_weights(trial: Trial, fits: Induction, regime: Regime) -> Floats:
    """(B, n): what makes the regime's fully observed followers stand for everyone."""
    inverses = [inverse_chance(trial, fits, s) for s in range(len(trial.branches))]
    needs = []
    for s, inverse in enumerate(inverses):
        undecided = np.all(
            [regime.options[s, b] < 0 for b in range(len(trial.branches[s]))], axis=0
        )
        undecided &= regime.followers(trial, s) & (trial.assigned[s] != NOT_ELIGIBLE)
        needs.append((inverse > 0).all(axis=0) & ~undecided)
    weights = complete_weights(trial, fits, 0, trial.assigned[0] >= 0, needs, by_course=True)
    for inverse in inverses:
        weights *= inverse
    return weights * regime.followers(trial, len(inverses))


def total_reward(trial: Trial, first: int = 0) -> Floats:
    """(n,) from stage `first` on; zero where any of it is missing."""
    return np.nan_to_num(trial.rewards[first:].sum(axis=0))


def model_terms(
    trial: Trial, fits: Induction, chosen: Mapping[Key, Ints], weights: Floats, *, augment: bool
) -> Floats:
    """(B, n) terms whose mean is the value, from Q-functions fitted for the regime `chosen`.

    With `augment`, each follower's residual is added with an inverse-probability weight, which
    removes the bias of wrong Q-functions. `weights` say who may stand in for missing values.
    """
    later = np.zeros(weights.shape)
    everyone = np.asarray(trial.assigned[0] >= 0)
    for s in reversed(range(len(trial.branches))) if augment else [0]:
        stage, levels = trial.problem.stages[s], trial.likeness[s]
        own = np.nan_to_num(trial.sign * trial.rewards[s]) + later
        known = np.zeros_like(everyone) if stage.passing is None else stage.passing.copy()
        value = own * known
        for b, branch in enumerate(trial.branches[s]):
            slot = chosen[s, b]
            fitted = fits.q_value((s, b), slot, slice(None))
            value += fitted
            known |= branch.predicted
            if augment:
                follows = branch.fitted & (slot == branch.decision.received)
                chance = np.where(follows, received_chance(trial, fits, (s, b)), 1)
                residuals = follows * (own - fitted) / np.maximum(chance, 1e-12)
                value += filled(residuals, branch.fitted, branch.predicted, levels, weights)
        later = filled(value, known, everyone, levels[1:], weights)
    return trial.sign * later
