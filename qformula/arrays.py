"""Names for the array types used throughout, and two helpers on them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]


def distinct_rows(matrix: Floats | Mask) -> tuple[Ints, Ints]:
    """One position for each distinct row, and which of those each row equals."""
    rows = np.ascontiguousarray(matrix + 0.0)  # adding zero turns -0.0 into 0.0
    keys = rows.view(np.dtype((np.void, rows.itemsize * rows.shape[1]))).ravel()
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


def sum_by(groups: Ints, values: Floats, n_groups: int) -> Floats:
    """Sum the rows of (n, ...) values within groups numbered from 0."""
    n = len(groups)
    adder = sparse.csc_array((np.ones(n), groups, np.arange(n + 1)), shape=(n_groups, n))
    width = int(np.prod(values.shape[1:]))
    return np.asarray(adder @ values.reshape(n, width)).reshape(n_groups, *values.shape[1:])
