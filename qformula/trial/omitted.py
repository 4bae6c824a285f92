"""Does a stage need treatment terms of an earlier stage that its formula leaves out?

The fitted Q-function passes back only what its own terms can express, so it erases any other
effect of an earlier treatment.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from qformula.arrays import Floats, by_tiles, sum_by
from qformula.engine.induction import Induction
from qformula.engine.problem import Key
from qformula.engine.scores import Linearised
from qformula.engine.whitening import condensed, whiten
from qformula.errors import QFormulaError, listing
from qformula.trial.branch import Branch
from qformula.trial.prepare import Trial
from qformula.trial.stage import place

REFUSE_BELOW = 0.001
MENTION_BELOW = 0.05


@dataclass(frozen=True)
class Omission:
    key: Key  # the branch that omits the terms
    earlier_stage: int
    terms: tuple[str, ...]
    p_value: float


def find_omissions(trial: Trial, point: Induction) -> list[Omission]:
    """The omissions for which there is at least weak evidence."""
    found = []
    for key in (key for key, decision in trial.problem.decisions.items() if not decision.flexible):
        for s, stage in enumerate(trial.branches[: key[0]]):
            for earlier in (branch for branch in stage if not branch.decision.flexible):
                terms, p_value = _score_test(trial, point, key, earlier)
                if p_value < MENTION_BELOW:
                    found.append(Omission(key, s, terms, p_value))
    return found


def _score_test(
    trial: Trial, point: Induction, key: Key, earlier: Branch
) -> tuple[tuple[str, ...], float]:
    """A robust score test. Unlike a Wald test it is not fooled by a small cell's small residuals.

    The earlier stage's main effects are adjusted for, or the answer would depend on how its
    treatment is coded.
    """
    problem = trial.problem
    own, other = problem.decisions[key].regression, earlier.decision.regression
    rows = own.members & other.members
    if not rows.any():
        return (), 1.0
    fit = Linearised.of(point.solutions[key])
    root = np.sqrt(fit.weights) * fit.spread * rows
    root /= np.sqrt(root @ root / rows.sum())
    residuals = fit.residuals * root / np.where(rows, fit.spread, 1) ** 2

    def both(tile: slice) -> Floats:
        return (np.vstack([own.basis[tile].T, other.basis[tile].T]) * root[tile]).T

    width = own.basis.shape[1] + other.basis.shape[1]
    whitening = whiten(condensed(both, problem.n, width), tolerance=1e-5, least_norm=1)
    position = whitening.kept - (width - earlier.decision.n_tailoring)
    omitted = position >= 0
    if not omitted.any():
        return (), 1.0
    basis = by_tiles(lambda tile: whitening.apply(both(tile)), problem.n, len(omitted))
    residuals -= basis @ (residuals @ basis * ~omitted)
    scores = (basis[:, omitted] * residuals[:, None])[rows]
    if problem.clusters is not None:
        present, clusters = np.unique(problem.clusters[rows], return_inverse=True)
        scores = sum_by(clusters, scores, len(present))
    units = len(scores)
    ones, _, rank, _ = np.linalg.lstsq(scores, np.ones(len(scores)), rcond=1e-8)
    size = np.linalg.norm(point.solutions[key].coefficients)
    if not 0 < rank < units or np.linalg.norm(residuals) <= 1e-9 * size:
        return (), 1.0
    # Hotelling's test that the scores average zero, through the share of 1 that they explain.
    explained = min(1.0, scores.sum(axis=0) @ ones / units)
    model = earlier.model
    estimated = model.tailoring & ~np.isnan(model.coefficient_map[:, 0])
    labels = np.array(model.design.labels)[estimated][position[omitted]]
    return tuple(labels.tolist()), float(
        special.betainc((units - rank) / 2, rank / 2, 1 - explained)
    )


def refuse_clear_omissions(trial: Trial, omissions: list[Omission]) -> None:
    for omission in omissions:
        if omission.p_value < REFUSE_BELOW:
            s, b = omission.key
            raise QFormulaError(
                f"{place(s, trial.branches[s][b].model.branch)}: the formula omits"
                f" {listing(omission.terms)} of stage {omission.earlier_stage + 1}, which the data"
                f" clearly need here (robust joint test, p = {omission.p_value:.1g}). Carrying back"
                " the fitted Q-values would erase those effects from the earlier stage. Add the"
                " terms to this formula, or pass carry='observed' to keep each person's own"
                " residual. carry='fitted' fits the model as written."
            )
