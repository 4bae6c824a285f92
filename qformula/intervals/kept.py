"""What a rule keeps of an interval, so that it holds nothing from which a row could be found.

The seed gives every resample's counts. Regressing the draws on those would give each person's
influence, and so nearly their row. No interval depends on the draws' order, so a rule sorts them.

The fourth moments of p coordinates can determine up to p^2 / 2 people's covariates, so a rule keeps
only those of the coordinates that its recommendations use.
"""

from dataclasses import replace

import numpy as np

from qformula.intervals.bias_aware import BiasAware
from qformula.intervals.bootstrap import Resampled
from qformula.intervals.double_bootstrap import Calibrated
from qformula.intervals.uncertainty import Uncertainty


def kept_by_rule(found: Uncertainty, q: int) -> Uncertainty:
    """For contrasts in the last q coordinates."""
    if isinstance(found, BiasAware):
        return replace(found, freedom=found.freedom.of_last(q))
    if isinstance(found, Resampled):
        order = np.argsort(found.errors[:, 0])
        return Resampled(found.errors[order], tuple(part[order] for part in found.slack))
    if isinstance(found, Calibrated):
        order = np.argsort(found.outer[:, 0])
        within = np.argsort(found.inner[:, :, 0], axis=1)[order]
        return Calibrated(found.outer[order], found.inner[order[:, None], within])
    return found
