"""Who faced a stage's decision, and in which of its branches."""

from collections.abc import Sequence

import numpy as np

from qformula.arrays import Ints
from qformula.errors import DataError, QFormulaError, people
from qformula.formula.evaluate import Evaluator
from qformula.formula.table import Table
from qformula.trial.stage import Stage

NOT_ELIGIBLE = -1
UNKNOWN = -2


def assign_branches(
    branches: Sequence[Stage], evaluators: Sequence[Evaluator], table: Table
) -> Ints:
    """Each person's branch, or `NOT_ELIGIBLE`, or `UNKNOWN` if a value that decides is missing."""
    assigned = np.full(table.n, NOT_ELIGIBLE)
    for b, (stage, evaluator) in enumerate(zip(branches, evaluators, strict=True)):
        if stage.condition is None:
            if len(branches) > 1:
                raise QFormulaError(
                    f"The branch {stage.formula!r} does not say who is in it. Give every branch its"
                    " own eligible=, or, if these are successive stages, remove the inner list."
                )
            return np.zeros(table.n, dtype=int)
        truth = evaluator.condition(stage.condition, table)
        if len(both := assigned[(truth == 1) & (assigned >= 0)]):
            raise DataError(
                f"The branches {branches[both[0]].eligible!r} and {stage.eligible!r} overlap for"
                f" {people(len(both))}. Make their eligible= conditions exclusive."
            )
        assigned[np.isnan(truth) & (assigned < 0)] = UNKNOWN
        assigned[truth == 1] = b
    return assigned
