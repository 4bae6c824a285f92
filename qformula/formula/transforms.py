"""Summaries and bases that learn from the data: centres, scales, polynomials and splines.

Each function's first argument is its memory. What it learns from the fitted rows is frozen there,
so a new patient's basis does not depend on who else is in the new data.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
import patsy
from formulaic.transforms import TRANSFORMS
from scipy.interpolate import BSpline

from qformula import limits
from qformula.arrays import Floats
from qformula.errors import DataError, FormulaError
from qformula.formula.factors import Memory
from qformula.formula.sieve import sieve
from qformula.formula.values import Matrix, Value, Vector, items, numbers, scalar, whole_number

_FORMULAIC: dict[str, Any] = TRANSFORMS


def _observed(x: Value) -> Floats:
    values = numbers(x)
    values = values[~np.isnan(values)]
    if not len(values):
        raise DataError("every value is missing. Check the column.")
    if np.isinf(values).any():
        raise DataError("some values are infinite. Correct them, or mark them as missing.")
    return values


def _summary(
    statistic: Callable[[Floats], Any], memory: Memory, x: Value, na_rm: Any = True
) -> Floats:
    """Missing values are always skipped: R's NA would silently remove every row."""
    if "value" not in memory:
        memory["value"] = float(statistic(_observed(x)))
    return np.array([memory["value"]])


_QUARTILES = Vector((0, 0.25, 0.5, 0.75, 1))


def _quantile(memory: Memory, x: Value, probs: Any = _QUARTILES, na_rm: Any = True) -> Value:
    if "value" not in memory:
        memory["value"] = np.quantile(_observed(x), items(probs)).tolist()
    found = memory["value"]
    return Vector(tuple(found)) if len(found) > 1 else np.array(found)


def _scale(
    memory: Memory, x: Value, center: Any = True, scale: Any = True, *, ddof: Any = 1
) -> Floats:
    if not memory:
        values, center, scale = _observed(x), scalar(center), scalar(scale)
        center = values.mean() if center is True else float(center)
        if scale is True:
            scale = np.sqrt(((values - center) ** 2).sum() / max(1, len(values) - scalar(ddof)))
        if scale is not False and scale == 0:
            raise DataError("the column is constant, so it cannot be scaled. Leave it out.")
        memory.update(center=float(center), scale=float(scale or 1))
    return np.asarray((numbers(x) - memory["center"]) / memory["scale"])


def _standardize(
    memory: Memory, x: Value, center: Any = True, rescale: Any = True, ddof: Any = 0
) -> Floats:
    """patsy's, which divides by n where R's `scale` divides by n - 1."""
    return _scale(memory, x, center, rescale, ddof=ddof)


def _basis(x: Floats, evaluate: Callable[[Floats], Any], width: int) -> Matrix:
    """Evaluate a basis on the observed rows only; columns are numbered from 1, as in R."""
    known = np.isfinite(x)
    if np.isinf(x).any():
        raise DataError("some values are infinite. Correct them, or mark them as missing.")
    values = np.full((len(x), width), np.nan)
    if known.any():
        values[known] = evaluate(x[known])
    return Matrix(values, tuple(f"[{j + 1}]" for j in range(width)))


def _poly(memory: Memory, *args: Value, degree: Any = None, raw: Any = False) -> Matrix:
    if degree is None:
        args, degree = (args[:-1], args[-1]) if len(args) > 1 else (args, 1)
    degree = whole_number(degree, "degree", 1, 20)
    margins = [
        _orthogonal(memory.setdefault(str(i), {}), numbers(x), degree, bool(scalar(raw)))
        for i, x in enumerate(args)
    ]
    if len(margins) == 1:
        return margins[0]
    if (degree + 1) ** len(margins) > limits.TERM_PRODUCTS:
        raise FormulaError("it has too many products. Lower the degree, or use fewer variables.")
    powers = [p[::-1] for p in product(range(degree + 1), repeat=len(args)) if 0 < sum(p) <= degree]
    columns = [
        prod(margin.values[:, k - 1] for margin, k in zip(margins, power, strict=True) if k)
        for power in powers
    ]
    suffixes = tuple(f"[{'.'.join(map(str, power))}]" for power in powers)
    return Matrix(np.column_stack(np.broadcast_arrays(*columns)), suffixes)


def _orthogonal(memory: Memory, x: Floats, degree: int, raw: bool) -> Matrix:
    if not raw and not memory and len(np.unique(_observed(x))) <= degree:
        raise DataError("the degree must be below the number of distinct values. Lower it.")
    return _basis(x, partial(_FORMULAIC["poly"], degree=degree, raw=raw, _state=memory), degree)


def _knots(memory: Memory, x: Value, n_inner: int, knots: Any, boundary: Any) -> Floats:
    """Boundary and inner knots in order, the inner ones at quantiles unless given."""
    if "knots" not in memory:
        values = _observed(x)
        low, high = (values.min(), values.max()) if boundary is None else sorted(items(boundary))
        inside = values[(values >= low) & (values <= high)]
        levels = np.linspace(0, 1, n_inner + 2)[1:-1]
        inner = np.quantile(inside, levels) if knots is None else np.sort(items(knots))
        if not low < high or not ((low < inner) & (inner < high)).all():
            raise DataError(
                f"its inner knots must lie strictly between {low:g} and {high:g}. With many tied"
                " values, lower df or give the knots."
            )
        memory["knots"] = [float(knot) for knot in (low, *inner, high)]
    return np.array(memory["knots"])


def _inner_count(df: Any, fixed: int) -> int:
    return 0 if df is None else whole_number(df, "df", fixed, limits.DESIGN_COLUMNS) - fixed


def _bs(
    memory: Memory,
    x: Value,
    df: Any = None,
    knots: Any = None,
    degree: Any = 3,
    intercept: Any = False,
    Boundary_knots: Any = None,
    *,
    include_intercept: Any = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
) -> Matrix:
    degree = whole_number(degree, "degree", 0, 20)
    intercept = bool(scalar(intercept) or scalar(include_intercept))
    if not memory and (lower_bound is not None or upper_bound is not None):
        low = _observed(x).min() if lower_bound is None else scalar(lower_bound)
        high = _observed(x).max() if upper_bound is None else scalar(upper_bound)
        Boundary_knots = Vector((low, high))
    low, *inner, high = _knots(
        memory, x, _inner_count(df, degree + intercept), knots, Boundary_knots
    )

    def evaluate(values: Floats) -> Floats:
        columns = _FORMULAIC["bs"](
            values, None, inner, degree, intercept, low, high, extrapolation="extend", _state={}
        )
        return np.column_stack(list(columns.values()))

    return _basis(numbers(x), evaluate, len(inner) + degree + intercept)


def _ns(
    memory: Memory,
    x: Value,
    df: Any = None,
    knots: Any = None,
    intercept: Any = False,
    Boundary_knots: Any = None,
) -> Matrix:
    """Natural cubic splines, in the same basis as R's so that the coefficients agree."""
    intercept = bool(scalar(intercept))
    knots = _knots(memory, x, _inner_count(df, 1 + intercept), knots, Boundary_knots)
    size = len(knots) + 2
    cubic = BSpline(np.pad(knots, 3, mode="edge"), np.eye(size)[:, 0 if intercept else 1 :], 3)
    # The combinations of B-splines that have no curvature at either boundary.
    natural = np.linalg.qr(cubic(knots[[0, -1]], 2).T, mode="complete")[0][:, 2:]

    def evaluate(values: Floats) -> Floats:
        inside = np.clip(values, knots[0], knots[-1])
        return np.asarray((cubic(inside) + (values - inside)[:, None] * cubic(inside, 1)) @ natural)

    return _basis(numbers(x), evaluate, natural.shape[1])


def _cubic_regression(
    name: str,
    memory: Memory,
    x: Value,
    df: Any = None,
    knots: Any = None,
    lower_bound: Any = None,
    upper_bound: Any = None,
    constraints: Any = None,
) -> Matrix:
    """patsy's `cr` and `cc`."""
    spline = partial(
        _FORMULAIC[name],
        df=df if df is None else whole_number(df, "df", 1, limits.DESIGN_COLUMNS),
        knots=knots if knots is None else items(knots),
        lower_bound=scalar(lower_bound),
        upper_bound=scalar(upper_bound),
        constraints=scalar(constraints),
        _state=memory.setdefault("state", {}),
    )
    if "width" not in memory:
        memory["width"] = len(spline(_observed(x)))
    return _basis(
        numbers(x), lambda values: np.column_stack(list(spline(values).values())), memory["width"]
    )


def _tensor(memory: Memory, *margins: Value, constraints: Any = None) -> Matrix:
    """patsy's `te`: the tensor product of bases."""
    if not all(isinstance(margin, Matrix) for margin in margins):
        raise FormulaError("it takes bases, as in te(cr(x, df = 3), cr(z, df = 3)).")
    arrays = [margin.values for margin in margins if isinstance(margin, Matrix)]
    if prod(array.shape[1] for array in arrays) > limits.DESIGN_COLUMNS:
        raise FormulaError(f"it has more than {limits.DESIGN_COLUMNS:,} columns. Lower df.")
    n = max(map(len, arrays))
    arrays = [np.broadcast_to(array, (n, array.shape[1])) for array in arrays]
    values = patsy.te(*arrays)
    if scalar(constraints) == "center":
        means = memory.setdefault("means", np.nanmean(values, axis=0, keepdims=True).tolist())
        values = patsy.te(*arrays, constraints=np.array(means))
    elif constraints is not None:
        raise FormulaError('its only constraint is "center".')
    return Matrix(values, tuple(f"[{j + 1}]" for j in range(values.shape[1])))


_STATISTICS: dict[str, Callable[[Floats], Any]] = {
    "mean": np.mean, "median": np.median, "min": np.min, "max": np.max, "sum": np.sum,
    "sd": partial(np.std, ddof=1), "var": partial(np.var, ddof=1),
    "np.std": np.std, "np.var": np.var,
}  # fmt: skip

LEARNED_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: partial(_summary, statistic) for name, statistic in _STATISTICS.items()},
    "quantile": _quantile,
    "scale": _scale,
    "center": partial(_scale, scale=False),
    "standardize": _standardize,
    "poly": _poly,
    "bs": _bs,
    "ns": _ns,
    "cr": partial(_cubic_regression, "cr"),
    "cc": partial(_cubic_regression, "cc"),
    "te": _tensor,
    "sieve": sieve,
}
