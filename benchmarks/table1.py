"""Recompute the paper's Table 1, on simulated data: ``python benchmarks/table1.py``."""

import time

from threadpoolctl import threadpool_limits

from qformula import simulate

if __name__ == "__main__":
    start = time.perf_counter()
    with threadpool_limits(1):
        print(simulate.table1(2000, rng=1).round(4).to_string())
    print(f"\nz is the difference in Monte Carlo errors. Took {time.perf_counter() - start:.0f} s.")
