"""A trial as arrays: all that backward induction needs.

Every array runs over all n people and is zero for those whom it does not concern. One slice of
rows therefore serves every stage, and the groups' contributions simply add up.
"""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from qformula.arrays import Floats, Ints, Mask

# A stage, and one of its regressions: its branches first, then its imputations. Both count from 0.
Key = tuple[int, int]


@dataclass(frozen=True)
class Regression:
    """The rows of one least-squares fit, in a basis that is orthonormal under the case weights."""

    members: Mask  # (n,)
    basis: Floats  # (n, p)


@dataclass(frozen=True)
class Decision:
    """One branch of one stage.

    Each person's available options fill the first of k slots. The slots left over repeat the first
    option, so that a maximum over slots needs no mask.
    """

    regression: Regression
    response: Floats  # (n,) the reward, less any offset under the received option
    base: Floats  # (n, p) the basis under the first slot's option
    contrasts: Floats  # (k - 1, n, q) each other slot less the first, in the last q coordinates
    shares: Floats  # (k, n) 1 / (options available) in the slots that are in use
    offsets: Floats | None  # (k, n) under the first slot, then each other slot less the first

    @property
    def n_tailoring(self) -> int:
        return int(self.contrasts.shape[2])


@dataclass(frozen=True)
class Imputation:
    """Predicts what some people carry back from the others in their group."""

    regression: Regression
    recipients: Floats  # (n, p)


@dataclass(frozen=True)
class StageArrays:
    decisions: tuple[Decision, ...]
    passing: Mask | None  # (n,) not eligible, so they pass on their reward and what follows it
    passed_reward: Floats  # (n,)
    imputations: tuple[Imputation, ...]

    def own_target(self, observed: bool, rows: slice) -> Mask | None:
        """Whose own reward and later value are part of what they carry back; None if nobody's."""
        masks = [d.regression.members[rows] for d in self.decisions] if observed else []
        masks += [] if self.passing is None else [self.passing[rows]]
        return reduce(np.logical_or, masks) if masks else None


@dataclass(frozen=True)
class Problem:
    """Stages in time order. Rewards are signed so that more is better."""

    stages: tuple[StageArrays, ...]
    n: int
    weights: Floats | None  # (n,) case weights
    clusters: Ints | None  # (n,) numbered from 0

    @cached_property
    def decisions(self) -> dict[Key, Decision]:
        return {
            (s, b): decision
            for s, stage in enumerate(self.stages)
            for b, decision in enumerate(stage.decisions)
        }

    @cached_property
    def imputations(self) -> dict[Key, Imputation]:
        return {
            (s, len(stage.decisions) + i): imputation
            for s, stage in enumerate(self.stages)
            for i, imputation in enumerate(stage.imputations)
        }

    @cached_property
    def regressions(self) -> dict[Key, Regression]:
        return {key: part.regression for key, part in (self.decisions | self.imputations).items()}

    @cached_property
    def n_units(self) -> int:
        """How many independent units a resample draws from: clusters, or else people."""
        return self.n if self.clusters is None else int(self.clusters.max()) + 1

    @cached_property
    def width(self) -> int:
        return max(regression.basis.shape[1] for regression in self.regressions.values())

    @cached_property
    def case_weights(self) -> Floats:
        return np.ones(self.n) if self.weights is None else self.weights
