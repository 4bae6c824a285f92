"""Cut the link between resamples and people.

The seed gives every resample's counts. Regressing the draws on those would give each person's
influence, and so nearly their row. No interval depends on the draws' order, so a rule sorts them.
"""

import numpy as np

from qformula.intervals.bootstrap import Resampled
from qformula.intervals.double_bootstrap import Calibrated
from qformula.intervals.uncertainty import Uncertainty


def in_sorted_order(found: Uncertainty) -> Uncertainty:
    if isinstance(found, Resampled):
        order = np.argsort(found.errors[:, 0])
        return Resampled(found.errors[order], tuple(part[order] for part in found.slack))
    if isinstance(found, Calibrated):
        order = np.argsort(found.outer[:, 0])
        within = np.argsort(found.inner[:, :, 0], axis=1)[order]
        return Calibrated(found.outer[order], found.inner[order[:, None], within])
    return found
