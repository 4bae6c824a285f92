"""Rows' outer products, packed so that all of a batch's Gram matrices are one matrix product."""

from functools import cache

import numpy as np

from qformula.arrays import Floats, Ints


@cache
def _triangle(p: int) -> tuple[Ints, Ints, Ints]:
    """The upper triangle's rows and columns, and where each (i, j) lies in it."""
    first, second = np.triu_indices(p)
    position = np.zeros((p, p), dtype=int)
    position[first, second] = position[second, first] = np.arange(len(first))
    return first, second, position


def outer_products(rows: Floats) -> Floats:
    """(t, p) to (t, p(p + 1)/2): each row's outer product, upper triangle only."""
    first, second, _ = _triangle(rows.shape[1])
    products = rows.T[first]
    products *= rows.T[second]
    return products.T


def symmetric(packed: Floats, p: int) -> Floats:
    return packed[:, _triangle(p)[2]]


def packed_forms(matrices: Floats) -> Floats:
    """(..., q, q) symmetric matrices M, packed so that x'Mx is a product with `outer_products`."""
    first, second, _ = _triangle(matrices.shape[-1])
    return matrices[..., first, second] * np.where(first == second, 1, 2)


def quadratic_forms(matrices: Floats, rows: Floats) -> Floats:
    """x'Mx for (B, q, q) covariance matrices and (t, q) rows: (B, t)."""
    forms = packed_forms(matrices) @ outer_products(rows).T
    return np.abs(forms, out=forms)  # rounding can dip below zero
