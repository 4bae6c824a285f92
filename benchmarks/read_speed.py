"""CPU seconds and peak memory of `read_data` on a simulated log of 10 columns.

python benchmarks/read_speed.py [ROWS [csv|xlsx|parquet]]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

# In a process of its own, so that writing the file does not count towards the memory.
MEASURE = """
import re, sys, time
from qformula import read_data
start = time.process_time()
rows = len(read_data(sys.argv[1]))
seconds = time.process_time() - start
peak = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) // 1024
print(f"{rows:,} rows: {seconds:.1f} CPU seconds, {peak:,} MB")
"""


def main(rows="1000000", kind="csv"):
    n, rng = int(rows), np.random.default_rng(1)
    log = pd.DataFrame({
        "id": np.arange(n) // 100,
        "t": np.arange(n) % 100,
        "arm": rng.choice(["None", "drug a", "drug b"], n),
        "k": rng.integers(0, 9, n),
        **{f"x{j}": rng.normal(size=n).round(6) for j in range(6)},
    })  # fmt: skip
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"log.{kind}"
        write = {"csv": log.to_csv, "xlsx": log.to_excel, "parquet": log.to_parquet}[kind]
        write(path, index=False)
        subprocess.run([sys.executable, "-c", MEASURE, path], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
