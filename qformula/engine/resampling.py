"""Draw resamples as counts, in blocks that each have their own random stream."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from qformula.arrays import Ints
from qformula.engine.batch import Batch
from qformula.engine.problem import Problem
from qformula.workers import run_all

_Result = TypeVar("_Result")

_BLOCK_RESAMPLES = 250
_BLOCK_BYTES = 2**27
_DRAW_CELLS = 2**16


def stream(seed: int, *path: int) -> np.random.Generator:
    """An independent stream for each path, so that results never depend on the worker count."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=path))


def draw_counts(
    rng: np.random.Generator, n_resamples: int, units: int, size: int, pool: Ints | None = None
) -> Ints:
    """(B, units) counts of `size` draws with replacement, from everyone or from a `pool`."""
    counts = np.empty((n_resamples, units), dtype=np.uint8)  # 255 draws of one unit cannot happen
    step = max(1, _DRAW_CELLS // units)
    for start in range(0, n_resamples, step):
        block = counts[start : start + step]
        drawn = rng.integers(0, units if pool is None else len(pool), size=(len(block), size))
        drawn = drawn if pool is None else pool[drawn].astype(np.int64)
        drawn += np.arange(0, block.size, units)[:, None]
        block[:] = np.bincount(drawn.ravel(), minlength=block.size).reshape(block.shape)
    return counts


def block_sizes(problem: Problem, n_resamples: int) -> list[int]:
    """Split resamples into blocks whose counts, Gram matrices and cluster scores stay small."""
    per_unit = 1 if problem.clusters is None else 24 * problem.width
    most = _BLOCK_BYTES // (problem.n_units * per_unit + 24 * problem.width**2)
    step = max(1, min(_BLOCK_RESAMPLES, most))
    return [min(step, n_resamples - start) for start in range(0, n_resamples, step)]


def over_resamples(
    work: Callable[[Batch], _Result],
    problem: Problem,
    n_resamples: int,
    size: int,
    seed: int,
    n_jobs: int | None,
) -> list[_Result]:
    """Apply `work` to each block of resamples of `size` units."""
    blocks = enumerate(block_sizes(problem, n_resamples))
    return run_all(partial(_one_block, work, problem, size, seed), blocks, n_jobs, "Resampling")


def _one_block(
    work: Callable[[Batch], _Result], problem: Problem, size: int, seed: int, block: int, count: int
) -> _Result:
    rng = stream(seed, size, block)
    return work(Batch(problem, draw_counts(rng, count, problem.n_units, size), rng))


def folds(rng: np.random.Generator, units: int, count: int) -> Ints:
    """(units,) a random split into `count` groups of nearly equal size."""
    return rng.permutation(units) % count
