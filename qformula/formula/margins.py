"""Bases in one variable, which `sieve` multiplies or adds. Each one's columns sum to one."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
import scipy
from scipy.special import ndtr

from qformula.arrays import Floats
from qformula.errors import DataError
from qformula.optional import need


def quantile_knots(x: Floats, size: int) -> list[float]:
    """At most `size` knots for sorted values: all of them if they are few, else quantiles."""
    distinct = x[np.r_[True, x[1:] > x[:-1]]]
    if len(distinct) <= size:
        return [float(value) for value in distinct]
    places = np.linspace(0.025, 0.975, size)
    knots = np.unique(np.interp(places, np.linspace(0, 1, len(x)), x))
    if len(knots) < size:  # a heap, as at a dose of zero, must not starve the other values
        knots = np.interp(places, np.linspace(0, 1, len(distinct)), distinct)
        heaps = x[np.minimum((places * len(x)).astype(int), len(x) - 1)]
        for heap in np.unique(heaps[1:][heaps[1:] == heaps[:-1]]):
            knots[np.abs(knots - heap).argmin()] = heap
    return [float(knot) for knot in np.unique(knots)]


@lru_cache(maxsize=256)
def _cardinal(knots: tuple[float, ...]) -> tuple[Any, Floats]:
    spline = scipy.interpolate.CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
    return spline, spline([knots[0], knots[-1]], 1)


def spline(x: Floats, knots: list[float]) -> Floats:
    """(knots, rows): natural cubic splines, each 1 at its own knot and 0 at the others."""
    inner, slopes = _cardinal(tuple(knots))
    inside = np.clip(x, knots[0], knots[-1])
    beyond = np.array([np.minimum(x - inside, 0), np.maximum(x - inside, 0)])
    return np.asarray(slopes.T @ beyond + inner(inside).T)


@cache
def _scaling_function() -> tuple[Floats, Floats]:
    """Daubechies' least asymmetric scaling function of order 4, centred on its mean."""
    pywt = need("pywt", "A wavelet basis")
    height, _, grid = pywt.Wavelet("sym4").wavefun(level=12)
    return grid - np.average(grid, weights=height), height


def wavelet(x: Floats, knots: list[float]) -> Floats:
    """(knots, rows): translates of a scaling function, evenly spaced between the outer knots.

    The translates centred outside that range are folded into the two nearest inside it, by
    extending their coefficients linearly. The tails are then straight, like the splines'.
    """
    grid, height = _scaling_function()
    size, rows = len(knots), np.arange(len(x))
    position = (x - knots[0]) / (knots[-1] - knots[0]) * (size - 1)
    values = np.zeros((size, len(x)))
    for shift in range(-5, 6):
        centre = np.floor(position) + shift
        weight = np.interp(position - centre, grid, height, left=0, right=0)
        lower = np.clip(centre, 0, size - 2).astype(int)
        values[lower, rows] += weight * (1 - (centre - lower))
        values[lower + 1, rows] += weight * (centre - lower)
    return np.asarray(values / values.sum(axis=0))


def published_knots(x: Floats, size: int) -> list[float]:
    """The whole knot vector of Shi, Zhang, Lu and Song, on the scale of the normal CDF."""
    if abs(x.mean()) > 2 or not 0.25 < x.std() < 4:
        raise DataError(
            "the published basis passes each variable through the normal CDF, so they must be on"
            " about a standard scale. Write sieve(scale(x), ...)."
        )
    knots = np.quantile(ndtr(x), np.linspace(0, 1, max(size, 4) + 4))
    if (np.diff(knots) <= 0).any():
        raise DataError("the published basis needs variables without ties. Use the default basis.")
    return [float(knot) for knot in knots]


def published(x: Floats, knots: list[float]) -> Floats:
    """(knots - 4, rows): cubic B-splines of the normal CDF."""
    return np.asarray(scipy.interpolate.BSpline(knots, np.eye(len(knots) - 4), 3)(ndtr(x)).T)
