"""Error rates of `recommend` and `test_tailoring`, on simulated data.

Run ``python benchmarks/questions.py [DATASETS]``. With every option tied, any decisive advice and
any rejection is false. With effects, the advantage's interval should hold the true advantage.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import qformula as qf
from qformula import simulate

DESIGNS = [
    ("plain", 300, 0), ("plain", 100, 0), ("four-options", 300, 0), ("four-options", 100, 0),
    ("factorial", 300, 0), ("clusters", 300, 0), ("plain", 300, 1.5), ("four-options", 300, 1.5),
]  # fmt: skip
PATIENT = pd.DataFrame({"O1": [1], "A1": [1], "B1": [1], "O2": [1]})


def measures(true_q, fit):
    found = {}
    for stage, q in enumerate(true_q, 1):
        advice = fit.recommend(PATIENT, stage=stage).iloc[0]
        given = tuple(advice[: advice.index.get_loc("advantage")])
        given = given if len(given) > 1 else given[0]
        advantage = q[given] - max(value for option, value in q.items() if option != given)
        found[f"stage {stage} falsely decisive"] = advice["decisive"] and advantage < 1e-9
        found[f"stage {stage} covers"] = advice["conf_low"] <= advantage <= advice["conf_high"]
    for test in fit.test_tailoring().itertuples():
        if test.variable in ("O1", "O2"):  # neither has any tailoring effect
            found[f"stage {test.stage} test rejects"] = test.p_value < 0.05
    return found


def true_q_values(design):
    """The patient's Q-values at each stage, from the true coefficients."""
    data, truth = design.generate(2000, rng=0), design.truth()
    for number, stage in enumerate(design.stages, 1):
        basis = qf.Basis(stage.formula, data)
        options = data[list(stage.treatments)].drop_duplicates()
        rows = PATIENT.drop(columns=options.columns, errors="ignore").merge(options, how="cross")
        values = basis.matrix(rows) @ truth.loc[truth["stage"] == number, "truth"].to_numpy()
        labels = [row if len(row) > 1 else row[0] for row in options.itertuples(False, None)]
        yield dict(zip(labels, np.asarray(values), strict=True))


def main(datasets=4000):
    rows = {}
    for seed, (name, n, effect) in enumerate(DESIGNS):
        design = simulate.scenario(name, n=n, effect=effect)
        measure = partial(measures, list(true_q_values(design)))
        found = simulate.study(
            design, n_datasets=int(datasets), measures=measure, regret=False, rng=seed
        )
        rows[name, n, effect] = found.glance().filter(regex="^stage.*[^e]$|decisive$").iloc[0]
    print((100 * pd.DataFrame(rows).T).round(1).sort_index(axis=1).to_string())


if __name__ == "__main__":
    with threadpool_limits(1):
        main(*sys.argv[1:])
