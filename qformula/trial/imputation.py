"""A value for people who have none to carry back: incomplete histories, and missing rewards.

Dropping them would change the mix of responders, and so bias earlier stages even when values are
missing completely at random. Each is predicted from the terms of the last decision that they
faced, fitted on the rest of their own group.
"""

import numpy as np

from qformula.arrays import Floats, Mask
from qformula.engine.problem import Imputation, Regression
from qformula.engine.whitening import whiten
from qformula.errors import DataError, people
from qformula.trial.branch import Branch


def plan_imputations(
    donors: Mask, recipients: Mask, anchor: Branch, weights: Floats, lacking: str
) -> list[Imputation]:
    """Regressions that cover all `recipients`. Both masks lie within the anchor's fitted rows."""
    options = anchor.model.options
    arms = (anchor.received[:, None] == np.arange(len(options.values))).astype(float)
    plans = []
    # Someone alone in a rare level, or far from a few donors, would be predicted with more noise
    # than one person has. They get the mean of their arm's donors instead.
    bases = ((anchor.decision.regression.basis, 1 + 1e-6), (arms, np.inf))
    for design, most_leverage in bases if donors.any() else ():
        whitening = whiten(
            design[donors] * np.sqrt(weights[donors, None]), tolerance=1e-5, least_norm=1
        )
        basis = whitening.apply(design)
        leverage = (
            (basis @ (basis[donors].T @ (basis[donors] * weights[donors, None] ** 2))) * basis
        ).sum(axis=1)
        covered = recipients & whitening.identifies(design) & (leverage <= most_leverage)
        if covered.any():
            regression = Regression(donors, basis * donors[:, None])
            plans.append(Imputation(regression, basis * covered[:, None]))
        recipients = recipients & ~covered
    if recipients.any():
        arm = options.describe(anchor.received[recipients][0])
        raise DataError(
            f"{people(recipients.sum())} lack {lacking}, and nobody else in their group who had"
            f" {arm} has a value to predict theirs from. Leaving them out would bias the earlier"
            " stages. Supply the values, for instance with ifelse(), or remove that column from the"
            " formula."
        )
    return plans
