"""Q-learning the slow and obvious way: copy the resampled rows, and loop.

It shares no code with the package. Designs are functions of a frame and an option, written out or
built by patsy, and every regression is a call to lstsq.
"""

from dataclasses import dataclass

import numpy as np
import patsy
from scipy.special import ndtr, ndtri


@dataclass
class Decision:
    design: object  # (frame, option or column of options) -> matrix
    treatment: str
    options: tuple
    reward: str | None = None
    eligible: object = None  # frame -> mask
    allowed: object = None  # frame -> (people, options) mask


def by_patsy(formula, treatment, history):
    """A design that is NaN for people who lack the treatment or one of the `history` columns.
    The formula must state its levels and knots."""

    def design(data, option):
        rows = data[history].assign(**{treatment: option})
        complete = rows.notna().all(axis=1).to_numpy()
        found = np.asarray(patsy.dmatrix(formula, rows[complete], NA_action="raise"))
        matrix = np.full((len(data), found.shape[1]), np.nan)
        matrix[complete] = found
        return matrix

    return design


def wls(x, y, w):
    return np.linalg.lstsq(x * np.sqrt(w)[:, None], y * np.sqrt(w), rcond=1e-10)[0]


def influence(x, w):
    """(columns, people): the coefficients are this times the outcomes."""
    return np.linalg.pinv(x * np.sqrt(w)[:, None], rcond=1e-10) * np.sqrt(w)


def identified(rows, x):
    """Which of the rows are combinations of the regression's own."""
    return np.abs(rows - rows @ (np.linalg.pinv(x, rcond=1e-10) @ x)).max(axis=-1) < 1e-7


def hc1(x, e, w, unit):
    shifts = influence(x, w) * e
    scores = np.array([shifts[:, unit == g].sum(axis=1) for g in np.unique(unit)])
    n, p, g = len(x), np.linalg.matrix_rank(x), len(scores)
    return scores.T @ scores * g / (g - 1) * (n - 1) / (n - p)


def shrunk(estimator, c, v):
    """The paper's replacements for |c|."""
    if estimator == "hard-max":
        return abs(c)
    if estimator == "hard-threshold":
        return abs(c) * (c**2 > ndtri(1 - 0.08 / 2) ** 2 * v)
    s = max(1 - 3 * v / c**2, 0)
    if estimator == "soft-threshold":
        return abs(c) * s
    first = c * s * (2 * ndtr(c / np.sqrt(v) * np.sqrt(s)) - 1)
    return first + np.sqrt(2 / np.pi * v * s) * np.exp(-(c**2) / (2 * v) * s)


def best(estimator, rows, beta, covariance):
    """One person's value, from their design row under each option."""
    q = rows @ beta
    if len(q) == 2:
        h = (rows[1] - rows[0]) / 2
        return q.mean() + shrunk(estimator, h @ beta, h @ covariance @ h)
    regrets = [
        max([0] + [shrunk(estimator, (b - a) @ beta, (b - a) @ covariance @ (b - a))
                   for b in rows if b @ beta > a @ beta])
        for a in rows
    ]  # fmt: skip
    return q.mean() + np.mean(regrets)


@dataclass
class Branch:
    """Who counts in a decision, which depends only on what is missing."""

    x: np.ndarray
    by_option: np.ndarray  # (people, options, columns)
    arms: np.ndarray  # (people, options) indicators of what they received
    eligible: np.ndarray
    fitted: np.ndarray
    open: np.ndarray  # (people, options) allowed and identified
    beta: np.ndarray | None = None

    @property
    def q(self):
        return np.where(self.open, self.by_option @ self.beta, np.nan)


def reward(d, data):
    return data[d.reward].to_numpy() if d.reward else np.zeros(len(data))


def branch(d, data):
    eligible = d.eligible(data).to_numpy() if d.eligible else np.ones(len(data), bool)
    by_option = np.stack([d.design(data, option) for option in d.options], axis=1)
    arms = np.column_stack([data[d.treatment] == option for option in d.options])
    x = by_option[np.arange(len(data)), arms.argmax(axis=1)]
    known = eligible & ~np.isnan(by_option).any(axis=(1, 2))
    fitted = known & arms.any(axis=1) & ~np.isnan(reward(d, data))
    allowed = d.allowed(data) if d.allowed else True
    available = known[:, None] & allowed & identified(by_option, x[fitted])
    return Branch(x, by_option, arms * 1.0, eligible, fitted, available)


def impute(carried, group, earlier, w, most_leverage):
    """Predict from the last decision that each person faced; or, if that is noisier than one
    person's value, from their arm there."""
    known, later = group & ~np.isnan(carried), np.zeros(len(w), bool)
    for anchor in (b for stage in reversed(earlier) for b in stage):
        donors = known & anchor.fitted & ~later
        for i in np.flatnonzero(group & ~known & anchor.fitted & ~later):
            shares = anchor.x[i] @ influence(anchor.x[donors], w[donors])
            if not identified(anchor.x[i], anchor.x[donors]) or shares @ shares > most_leverage:
                shares = anchor.arms[i] @ influence(anchor.arms[donors], w[donors])
            carried[i] = shares @ carried[donors]
        later |= anchor.eligible


def backward(stages, data, estimator, carry, most_leverage=1 + 1e-6):
    """Each stage's fitted branches. `stages` holds lists of decisions that share a reward, and
    `data` has the columns `w` and `unit`."""
    found = [[branch(d, data) for d in stage] for stage in stages]
    carried, w, unit = np.zeros(len(data)), data["w"].to_numpy(), data["unit"].to_numpy()
    for k in reversed(range(len(stages))):
        y = carried + reward(stages[k][0], data)
        others = ~np.any([b.eligible for b in found[k]], axis=0)
        carried = np.where(others, y, np.nan)
        for b in found[k]:
            fit = b.fitted
            b.beta = wls(b.x[fit], y[fit], w[fit])
            residuals = y[fit] - b.x[fit] @ b.beta
            covariance = hc1(b.x[fit], residuals, w[fit], unit[fit])
            for i in np.flatnonzero(b.open.any(axis=1)) if k else ():
                carried[i] = best(estimator, b.by_option[i, b.open[i]], b.beta, covariance)
            if carry == "observed":
                carried[fit] += residuals
        for group in (others, *(b.eligible for b in found[k])):
            impute(carried, group, found[:k], w, most_leverage)
    return found


def q_learning(decisions, data, estimator, carry):
    """Each stage's coefficients, for stages without branches. No prediction counts as too noisy:
    the package decides that once, on the whole trial, and not again in each resample."""
    return [b.beta for (b,) in backward([[d] for d in decisions], data, estimator, carry, np.inf)]
