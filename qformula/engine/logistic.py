"""Logistic regression, with two or more classes, by Newton's method for a whole batch at once.

When a fit is separated, so that its coefficients run off to infinity, its targets are shrunk a
little towards even chances, as if p more people had been spread evenly over the sample. That has
a finite solution, and does not depend on how the terms are coded.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement

import numpy as np

from qformula.arrays import Floats, Mask
from qformula.engine.batch import Batch, ByRow, Equation, Solution
from qformula.engine.least_squares import solve
from qformula.engine.problem import Classes, Regression
from qformula.engine.products import outer_products, symmetric

_ITERATIONS = 22
_CONVERGED = 1e-7
_LONGEST_STEP = 2.0  # in the root mean square of the log odds
_RIDGE = 1e-13  # holds still any direction that a resample, or the allowed classes, leave free


def probabilities(coefficients: Floats, basis: Floats, allowed: Mask) -> Floats:
    """(c, B, t), from (B, (c - 1) p) coefficients, a (t, p) basis and (c, t) allowed classes."""
    by_class = coefficients.reshape(len(coefficients), -1, basis.shape[1]).transpose(1, 0, 2)
    odds = np.ones((len(allowed), len(coefficients), len(basis)))
    np.exp(np.clip(by_class @ basis.T, -300, 300), out=odds[1:])
    odds *= allowed[:, None, :]
    odds /= odds.sum(axis=0) + 1e-300
    return odds


def _newton(
    batch: Batch, regression: Regression, allowed: Mask, target: Callable[[slice], Floats]
) -> tuple[Floats, Floats, Mask]:
    """Coefficients, Hessians and which fits failed to settle. `target` gives (c - 1, B, t)."""
    free, p = len(allowed) - 1, regression.basis.shape[1]
    pairs = list(combinations_with_replacement(range(free), 2))
    coefficients = np.zeros((len(batch), free * p))
    farthest = np.linalg.norm(regression.basis, axis=1).max()
    longest = _LONGEST_STEP * np.sqrt(batch.problem.case_weights @ regression.members)
    for _ in range(_ITERATIONS):
        slope = np.zeros((free, len(batch), p))
        hessian = np.zeros((len(batch), free, p, free, p))
        for rows in batch.tiles():
            weights, basis = (
                batch.row_weights(rows) * regression.members[rows],
                regression.basis[rows],
            )
            fitted, products = (
                probabilities(coefficients, basis, allowed[:, rows])[1:],
                outer_products(basis),
            )
            slope += (weights * (target(rows) - fitted)) @ basis
            for a, b in pairs:
                hessian[:, a, :, b] += symmetric(
                    (weights * fitted[a] * ((a == b) - fitted[b])) @ products, p
                )
                hessian[:, b, :, a] = hessian[:, a, :, b]
        curvature = hessian.reshape(len(batch), free * p, -1) + _RIDGE * np.eye(free * p)
        step = np.linalg.solve(curvature, slope.transpose(1, 0, 2).reshape(len(batch), -1, 1))[
            ..., 0
        ]
        length = np.linalg.norm(step, axis=1)
        coefficients += step * (longest / np.maximum(length, longest))[:, None]
        # Rounding in a free direction makes steps that the slope does not back.
        gain = np.abs(np.einsum("bap,abp->b", step.reshape(len(batch), free, p), slope))
        unsettled = (length * farthest > _CONVERGED) & (gain > 1e-16)
        if not unsettled.any():
            break
    return coefficients, curvature, unsettled & (length * farthest > 0.1)


def shrinkage(regression: Regression) -> float:
    """The share of a separated fit's targets that is replaced by even chances."""
    p = regression.basis.shape[1]
    return float(p / (p + regression.members.sum()))


def _shrunk(target: ByRow, even: ByRow, share: Floats, rows: slice) -> Floats:
    return target(rows) * (1 - share) + even(rows) * share


def _constant(value: float, rows: slice) -> Floats:
    return np.array([[value]])


def fit_binomial(equation: Equation) -> Solution:
    """A Q-function with a logit link. Its targets may be probabilities rather than 0 or 1."""
    linear, regression = solve(equation), equation.regression  # which restores any lost cell
    floor, equation = regression.floor, linear.equation
    assert floor is not None
    allowed = np.ones((2, len(regression.members)), dtype=bool)

    def attempt(target: ByRow) -> tuple[Floats, Floats, Mask]:
        return _newton(
            equation.batch, regression, allowed, lambda rows: np.clip(target(rows) - floor, 0, 1)
        )

    coefficients, hessian, separated = attempt(equation.target)
    if separated.any():
        share = np.where(separated, shrinkage(regression), 0)[:, None]
        shrunk = partial(_shrunk, equation.target, partial(_constant, floor + 0.5), share)
        equation = replace(equation, target=shrunk)
        coefficients, hessian, _ = attempt(shrunk)
    return Solution(equation, coefficients, hessian, linear.restored, separated)


def _observed(classes: Classes, rows: slice) -> Floats:
    return (classes.outcome[rows] == np.arange(1, len(classes.allowed))[:, None, None]).astype(
        float
    )


def _even(classes: Classes, rows: slice) -> Floats:
    allowed = classes.allowed[:, None, rows]
    return np.asarray(allowed[1:] / np.maximum(allowed.sum(axis=0), 1))


def fit_classes(batch: Batch, classes: Classes) -> Solution:
    """A model for which treatment was given, or for who stayed."""
    target: ByRow = partial(_observed, classes)
    coefficients, hessian, separated = _newton(batch, classes.regression, classes.allowed, target)
    if separated.any():
        share = np.where(separated, shrinkage(classes.regression), 0)[:, None]
        target = partial(_shrunk, target, partial(_even, classes), share)
        coefficients, hessian, _ = _newton(batch, classes.regression, classes.allowed, target)
    equation = Equation(batch, classes.regression, target)
    return Solution(equation, coefficients, hessian, np.zeros_like(separated), separated)


def class_scores(solution: Solution, classes: Classes) -> Floats:
    """(n, (c - 1) p): each person's pull on a full-sample fit's coefficients."""
    everyone, basis = slice(None), classes.regression.basis
    fitted = probabilities(solution.coefficients, basis, classes.allowed)[1:]
    weights = solution.equation.batch.row_weights(everyone) * classes.regression.members
    residuals = (weights * (solution.equation.target(everyone) - fitted))[:, 0].T
    scores = (residuals[:, :, None] * basis[:, None, :]).reshape(len(basis), -1)
    return np.asarray(scores @ np.linalg.pinv(solution.gram[0], 1e-9, hermitian=True))
