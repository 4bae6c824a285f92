"""CPU time from formula to interval on simulated logs, and the memory of a million transitions.

OPENBLAS_NUM_THREADS=1 python benchmarks/process_speed.py [evaluate_policy | sequential_value]
"""

import resource
import sys
import time
from statistics import median

import qformula as qf
from qformula.simulate import process_scenario

A = process_scenario("A")
ANALYSES = {
    "evaluate_policy": lambda log: qf.evaluate_policy(A.process(), log, A.policy).value(),
    "sequential_value": lambda log: qf.sequential_value(A.process(), log).value(),
}


def seconds(analysis, log):
    start = time.process_time()
    ANALYSES[analysis](log)
    return time.process_time() - start


if __name__ == "__main__":
    if len(sys.argv) > 1:  # one analysis to a run, since the peak is the whole process's
        taken = seconds(sys.argv[1], A.simulate(1000, 1000, rng=1))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB
        print(f"{sys.argv[1]}, 1,000 x 1,000: {taken:.1f} s, peak {peak:.0f} MiB")
    else:
        logs = [A.simulate(100, 70, rng=seed) for seed in range(21)]
        for name in ANALYSES:
            print(
                f"{name}, 100 x 70: median {1000 * median(seconds(name, x) for x in logs):.0f} ms"
            )
