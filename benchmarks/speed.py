"""Time qlearn, from formulas to the finished table, against a plain numpy refit loop.

Run ``python benchmarks/speed.py``. Everything uses one thread and simulated data. Ratios come from
one run, so they carry over between machines better than seconds do.
"""

import subprocess
import sys
import tempfile
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import qformula as qf
from qformula import simulate

N_BOOT = 1000
# How many times slower than the loop R's qLearn 1.0 was, when both ran on one machine.
QLEARN_OVER_LOOP = {300: 1.36 / 0.050, 10_000: 11.7 / 0.84}


def design_3(n):
    """At large n the covariates are normal, so that no two people share a history."""
    design = simulate.scenario(3, n=n)
    if n > 300:
        normal = {"O1": simulate.Normal(), "O2": simulate.Normal()}
        design = replace(design, variables={**design.variables, **normal})
    return design.stages, design.generate(rng=n)


def refit_loop(data):
    """Build both matrices once; then for each resample, index them and call lstsq twice."""
    o1, a1, o2, a2, y = (data[name].to_numpy() for name in ("O1", "A1", "O2", "A2", "Y"))
    first = np.column_stack([np.ones(len(y)), o1, a1, o1 * a1])
    tailoring = np.column_stack([np.ones(len(y)), o2, a1])
    second = np.column_stack([first, tailoring * a2[:, None]])
    rng, draws = np.random.default_rng(1), []
    for _ in range(N_BOOT):
        rows = rng.integers(0, len(y), len(y))
        x = first[rows]
        beta = np.linalg.lstsq(second[rows], y[rows], rcond=None)[0]
        target = x @ beta[:4] + np.abs(tailoring[rows] @ beta[4:])
        draws.append(np.linalg.lstsq(x, target, rcond=None)[0])
    return np.quantile(draws, [0.025, 0.975], axis=0)


def table(stages, data, **options):
    fresh = [qf.Stage(stage.formula, stage.treatment) for stage in stages]  # nothing parsed yet
    return qf.qlearn(fresh, data, rng=1, **options).tidy()


def seconds(work, *args, budget=2.0, **options):
    """The median of as many runs as fit in the budget."""
    times = []
    while sum(times) < budget:
        start = time.perf_counter()
        work(*args, **options)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def against_the_loop():
    print("|n|Estimator|Interval|Seconds|Loop, seconds|Times the loop|Times qLearn|")
    print("|-|-|-|-|-|-|-|")
    for n, factor in QLEARN_OVER_LOOP.items():
        stages, data = design_3(n)
        for estimator, interval in (
            ("hard-max", "hybrid"),
            ("soft-threshold", "hybrid"),
            ("hard-max", "auto"),
        ):
            loop = seconds(refit_loop, data)
            ours = seconds(table, stages, data, estimator=estimator, interval=interval)
            print(
                f"|{n:,}|{estimator}|{interval}|{ours:.4f}|{loop:.3f}|{loop / ours:.1f}"
                f"|{factor * loop / ours:.0f}|"
            )


def other_work():
    print("\n|Work|Seconds|\n|-|-|")
    stages, data = design_3(300)
    noisy = simulate.scenario("noise-10")
    double = {"n_boot": 500, "n_inner": 500}
    for name, arguments, options in (
        ("m-out-of-n", (stages, data), {"interval": "m-out-of-n"}),
        ("adaptive", (stages, data), {"interval": "adaptive"}),
        (
            "adaptive, 10 more tailoring variables",
            (noisy.stages, noisy.generate(rng=1)),
            {"interval": "adaptive"},
        ),
        ("auto, 10 more tailoring variables", (noisy.stages, noisy.generate(rng=1)), {}),
        ("double bootstrap, 500 x 500", (stages, data), {"interval": "double-bootstrap", **double}),
        (
            "m-out-of-n, xi by a 500 x 500 double bootstrap",
            (stages, data),
            {"interval": "m-out-of-n", "xi": "double-bootstrap", **double},
        ),
    ):
        print(f"|{name}|{seconds(table, *arguments, budget=0.5, **options):.3f}|")
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(Path(folder) / "data.csv", index=False)
        model = "".join(
            f'[[stage]]\nformula = "{s.formula}"\ntreatment = "{s.treatment}"\n' for s in stages
        )
        (Path(folder) / "model.toml").write_text(model)
        command = [sys.executable, "-m", "qformula", "fit", "data.csv", "--model", "model.toml"]
        whole = seconds(subprocess.run, command, cwd=folder, check=True, capture_output=True)
        print(f"|`qformula fit`, start to finish|{whole:.3f}|")


def other_analyses():
    from sklearn.ensemble import RandomForestRegressor

    print("\n|Analysis|n = 300|n = 3,000|n = 30,000|\n|-|-|-|-|")
    design = simulate.scenario("responders")
    known = [replace(stage, propensity="equal") for stage in design.stages]
    fitted = [replace(stage, propensity="~ O1") for stage in known]
    logit = [
        replace(stage, formula=stage.formula.replace("Y", "I(Y > 0.5)"), family="binomial")
        for stage in known
    ]
    forest = [known[0], replace(known[1], learner=RandomForestRegressor(20, min_samples_leaf=10))]
    boot, regime = {"interval": "hybrid"}, {"A1": 1, "A2": "O2"}

    def left(data):
        return data.assign(Y=data["Y"].where(data.index % 5 > 0))

    for name, work in {
        "`dwols`": lambda d: qf.dwols(fitted, d).tidy(),
        "`dwols`, 1,000 resamples": lambda d: qf.dwols(fitted, d, **boot).tidy(),
        "`gest`": lambda d: qf.gest(fitted, d).tidy(),
        "`gest`, 1,000 resamples": lambda d: qf.gest(fitted, d, **boot).tidy(),
        "binomial": lambda d: qf.qlearn(logit, d).tidy(),
        "binomial, 1,000 resamples": lambda d: qf.qlearn(logit, d, **boot).tidy(),
        "`retention=`": lambda d: qf.qlearn(known, left(d), retention="~ O2 + R").tidy(),
        "a fit and its `value()`": lambda d: qf.qlearn(known, d).value(),
        "the same with a forest of 20 trees": lambda d: qf.qlearn(forest, d).value(),
        "`regime_value`, fitted propensities": lambda d: qf.regime_value(fitted, d, regime),
        "`embedded_regimes`": lambda d: qf.embedded_regimes(known, d),
        "`main_effects`": lambda d: qf.main_effects(known, d),
        "20 fits and `pool`": lambda d: qf.pool([qf.qlearn(known, d) for _ in range(20)]),
        "a fit and `recommend` for everyone": lambda d: qf.qlearn(known, d).recommend(d, stage=2),
    }.items():
        times = [seconds(work, design.generate(n, rng=1), budget=0.3) for n in (300, 3000, 30_000)]
        print(f"|{name}|{'|'.join(f'{taken:.3f}' for taken in times)}|", flush=True)


def growth():
    print("\n|n|Default interval, seconds|Peak memory, MiB|\n|-|-|-|")
    for n in (10_000, 100_000, 1_000_000):
        stages, data = design_3(n)
        taken = seconds(table, stages, data, budget=0.5)
        tracemalloc.start()
        table(stages, data)
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        print(f"|{n:,}|{taken:.2f}|{peak:.0f}|")


if __name__ == "__main__":
    with threadpool_limits(1):
        against_the_loop()
        other_work()
        other_analyses()
        growth()
