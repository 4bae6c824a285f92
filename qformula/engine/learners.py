"""Fit a scikit-learn estimator, once for each resample of a batch."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np

from qformula.arrays import Floats
from qformula.engine.batch import Batch, ByRow
from qformula.engine.problem import Decision
from qformula.errors import QFormulaError
from qformula.optional import need


@dataclass(frozen=True)
class Learned:
    models: tuple[Any, ...]  # they predict on the outcome's own scale
    q_values: Floats  # (k, B, n) on the engine's scale; zero for those who have none


def trained(learner: Any, features: Floats, target: Floats, weights: Floats, seed: int) -> Any:
    """A fitted copy. Any randomness that the user left unseeded follows the analysis's seed."""
    model = need("sklearn.base", "learner=").clone(learner, safe=False)
    if hasattr(model, "get_params"):
        unseeded = [
            k for k, v in model.get_params().items() if k.endswith("random_state") and v is None
        ]
        model.set_params(**dict.fromkeys(unseeded, seed % 2**32))
    options = {}
    if np.ptp(weights) > 0:
        name, last = model.steps[-1] if hasattr(model, "steps") else ("", model)
        accepted = inspect.signature(last.fit).parameters.values()
        if not any(p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in accepted):
            raise QFormulaError(
                f"{type(last).__name__} takes no sample_weight, which weights= and retention= need."
                " Choose a learner that does."
            )
        options[f"{name}__sample_weight" if name else "sample_weight"] = weights / weights.mean()
    try:
        model.fit(features, target, **options)
    except (TypeError, ValueError) as error:
        raise QFormulaError(f"{type(model).__name__} could not be fitted: {error}") from error
    return model


def fit_learner(batch: Batch, decision: Decision, target: ByRow) -> Learned:
    flexible, everyone = decision.flexible, slice(None)
    assert flexible is not None
    weights = batch.row_weights(everyone) * decision.regression.members
    targets = np.broadcast_to(flexible.sign * target(everyone), weights.shape)
    q_values, models = np.zeros((len(decision.shares), *weights.shape)), []
    for b, (w, y) in enumerate(zip(weights, targets, strict=True)):
        rows = np.flatnonzero(w)
        features = flexible.features[decision.received[rows], rows]
        models.append(trained(flexible.learner, features, y[rows], w[rows], flexible.seed))
        for slot, in_use in enumerate(decision.shares > 0):
            predicted = np.ravel(models[-1].predict(flexible.features[slot, in_use]))
            q_values[slot, b, in_use] = flexible.sign * predicted
            q_values[slot, b, ~in_use] = q_values[0, b, ~in_use]
    return Learned(tuple(models), q_values)
