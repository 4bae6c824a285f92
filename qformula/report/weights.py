"""Weights, in a phrase."""

from qformula.arrays import Floats
from qformula.errors import people


def describe_weights(weights: Floats) -> str:
    """Their range, and Kish's effective sample size."""
    used = weights[weights > 0]
    return (
        f"{people(len(used))}, with weights from {used.min():.3g} to {used.max():.3g} and an"
        f" effective sample size of {used.sum() ** 2 / (used**2).sum():.0f}"
    )
