"""Q-learning the slow and obvious way: copy the resampled rows, and loop.

It shares no code with the package. Designs are written out by hand as functions of a frame and an
option, and every regression is a call to lstsq.
"""

from dataclasses import dataclass

import numpy as np
from scipy.stats import norm


@dataclass
class Decision:
    design: object  # (frame, option or column of options) -> matrix
    treatment: str
    options: tuple
    reward: str | None = None
    eligible: object = None  # frame -> mask


def wls(x, y, w):
    return np.linalg.lstsq(x * np.sqrt(w)[:, None], y * np.sqrt(w), rcond=None)[0]


def hc1(x, e, w, unit):
    bread = np.linalg.inv(x.T @ (x * w[:, None]))
    scores = np.array([((w * e)[:, None] * x)[unit == g].sum(axis=0) for g in np.unique(unit)])
    (n, p), g = x.shape, len(scores)
    return bread @ scores.T @ scores @ bread * g / (g - 1) * (n - 1) / (n - p)


def shrunk(estimator, c, v):
    """The paper's replacements for |c|."""
    if estimator == "hard-max":
        return abs(c)
    if estimator == "hard-threshold":
        return abs(c) * (c**2 > norm.ppf(1 - 0.08 / 2) ** 2 * v)
    s = max(1 - 3 * v / c**2, 0)
    if estimator == "soft-threshold":
        return abs(c) * s
    first = c * s * (2 * norm.cdf(c / np.sqrt(v) * np.sqrt(s)) - 1)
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


def q_learning(decisions, data, estimator, carry):
    """Each stage's coefficients. `data` has the columns `w` and `unit`."""
    carried, found, w = np.zeros(len(data)), [], data["w"].to_numpy()
    for k, d in reversed(list(enumerate(decisions))):
        y = carried + (data[d.reward].to_numpy() if d.reward else 0)
        eligible = d.eligible(data).to_numpy() if d.eligible else np.ones(len(data), bool)
        x = d.design(data, data[d.treatment])
        by_option = np.stack([d.design(data, option) for option in d.options], axis=1)
        known = eligible & ~np.isnan(by_option).any(axis=(1, 2))
        fit = known & data[d.treatment].notna().to_numpy() & ~np.isnan(y)
        beta = wls(x[fit], y[fit], w[fit])
        found.insert(0, beta)
        if k == 0:
            return found
        residuals = y[fit] - x[fit] @ beta
        covariance = hc1(x[fit], residuals, w[fit], data["unit"].to_numpy()[fit])
        carried = np.where(eligible, np.nan, y)
        carried[known] = [best(estimator, rows, beta, covariance) for rows in by_option[known]]
        if carry == "observed":
            carried[fit] += residuals
        before = decisions[k - 1]
        terms = before.design(data, data[before.treatment])
        for group in (eligible, ~eligible):
            donors, lacking = group & ~np.isnan(carried), group & np.isnan(carried)
            if lacking.any():
                carried[lacking] = terms[lacking] @ wls(terms[donors], carried[donors], w[donors])
