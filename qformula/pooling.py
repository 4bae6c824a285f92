"""Rubin's rules, for one analysis repeated on several imputed data sets."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy import special

from qformula.arrays import Floats
from qformula.errors import QFormulaError
from qformula.fit import Fit

_FIGURES = ["estimate", "std_error", "conf_low", "conf_high"]
_VARYING = ["p_value", "n", "may_be_best"]


def pool(results: Iterable[Fit | pd.DataFrame]) -> pd.DataFrame:
    """Combine the results from imputed data sets into one table.

    Pass the fits, whose coefficients are pooled, or one table from each: `Fit.effects`,
    `Fit.contrast`, `Fit.value`, `regime_value`, `embedded_regimes` or `main_effects`.

    Each interval's own centre and width stand for its data set's uncertainty, so any allowance for
    ties or small samples carries over. `missing_information` is the share of the variance that is
    due to imputation.
    """
    listed = [] if isinstance(results, pd.DataFrame | Fit) else list(results)
    tables = [result.tidy() if isinstance(result, Fit) else result for result in listed]
    if len(tables) < 2 or not all(
        isinstance(t, pd.DataFrame) and set(_FIGURES) <= set(t) and "level" in t.attrs
        for t in tables
    ):
        raise QFormulaError(
            "pool() takes a list of two or more fits, or of their tables: one for each imputed"
            " data set."
        )
    labels = [
        pd.DataFrame(t).drop(columns=_FIGURES + _VARYING, errors="ignore").reset_index(drop=True)
        for t in tables
    ]
    for i, (table, own) in enumerate(zip(tables, labels, strict=True)):
        if not own.equals(labels[0]) or table.attrs["level"] != tables[0].attrs["level"]:
            raise QFormulaError(
                f"Result {i + 1} has other rows or another level than the first. Run the same"
                " analysis on each data set, and check that each has the same factor levels."
            )
    m, tail = len(tables), (1 - tables[0].attrs["level"]) / 2
    estimate, error, low, high = np.array(
        [table[_FIGURES].to_numpy(float).T for table in tables]
    ).transpose(1, 0, 2)
    # Ratios are pooled on the log scale, and risks, which have no p-value, on the logit scale.
    effect = labels[0].get("effect", pd.Series("", labels[0].index))
    is_ratio = effect.str.contains("ratio").to_numpy()
    is_risk = (
        (effect == "mean").to_numpy()
        & np.isnan(np.asarray(tables[0].get("p_value", 0)))
        & (low[0] > 0)
    )

    def slope(values: Floats) -> Floats:
        return np.where(is_ratio, values, np.where(is_risk, values * (1 - values), 1))

    with np.errstate(divide="ignore", invalid="ignore"):
        error, figures = error / slope(estimate), np.array([estimate, low, high])
        figures[..., is_ratio] = np.log(figures[..., is_ratio])
        figures[..., is_risk] = special.logit(figures[..., is_risk])
        estimate, low, high = figures
        middle = (low + high) / 2
        within = (((high - low) / 2 / special.ndtri(1 - tail)) ** 2).mean(axis=0)
        between = (1 + 1 / m) * middle.var(axis=0, ddof=1)
        share = np.where(between == 0, 0, between / (within + between))
        degrees, spread = np.minimum((m - 1) / share**2, 1e9), np.sqrt(within + between)
        centre, half = middle.mean(axis=0), special.stdtrit(degrees, 1 - tail) * spread
        p_value = 2 * special.stdtr(degrees, -np.abs(centre) / (spread + 1e-300))
    error = np.sqrt((error**2).mean(axis=0) + (1 + 1 / m) * estimate.var(axis=0, ddof=1))
    pooled = np.array([estimate.mean(axis=0), centre - half, centre + half])
    pooled[:, is_ratio] = np.exp(pooled[:, is_ratio])
    pooled[:, is_risk] = special.expit(pooled[:, is_risk])
    table = labels[0].assign(
        estimate=pooled[0],
        std_error=error * slope(pooled[0]),
        conf_low=pooled[1],
        conf_high=pooled[2],
    )
    if "p_value" in tables[0]:
        table["p_value"] = np.where(tables[0]["p_value"].isna(), np.nan, p_value)
    table.attrs["provenance"] = tables[0].attrs.get("provenance", "")
    return table.assign(missing_information=share)
