"""Simulated trials and logs of many shapes, for timing. No setting was tuned on them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import qformula as qf

REGIONS = ["north", "south", "east", "west"]


@dataclass(frozen=True)
class Shape:
    """A trial whose last stage has about `columns` coefficients. A third of people respond."""

    stages: int
    options: int
    covariates: int
    tailoring: int
    text: bool = False
    clusters: bool = False

    def _arms(self):
        return [f"arm {letter}" for letter in "abcdefgh"[: self.options]] if self.text else [-1, 1]

    def data(self, n):
        rng = np.random.default_rng([n, self.stages, self.options, self.covariates])
        x = rng.normal(size=(n, self.covariates)).round(3)
        frame = {f"x{j}": x[:, j] for j in range(self.covariates)}
        site = rng.integers(n // 10, size=n)
        y = x[:, 0] + rng.normal(size=n) + self.clusters * rng.normal(size=n // 10)[site]
        for s in range(1, self.stages + 1):
            arm = rng.integers(self.options, size=n)
            frame[f"A{s}"] = np.array(self._arms())[arm]
            y += 0.2 * (arm == 1) * x[:, 0]
        others = {"region": rng.choice(REGIONS, n), "site": site, "R": rng.random(n) < 1 / 3}
        return pd.DataFrame({**frame, **others, "Y": y.round(3)})

    def model(self, outcome="Y", **settings):
        main = [f"x{j}" for j in range(self.covariates)] + ["region"] * self.text
        tailoring, stages = " + ".join(main[: self.tailoring]), []
        for s in range(1, self.stages + 1):
            main.append(f"A{s} * ({tailoring})" if s == self.stages else f"A{s} * x0")
            last = s == self.stages
            stages.append(
                qf.Stage(
                    f"{outcome if last else ''} ~ {' + '.join(main)}",
                    f"A{s}",
                    eligible="!R" if last and self.text else None,
                    **settings,
                )
            )
        return stages

    @property
    def settings(self):
        return {"rng": 1, "carry": "fitted", "cluster": "site" if self.clusters else None}


SHAPES = {
    "plain": Shape(stages=2, options=2, covariates=1, tailoring=1),
    "long": Shape(stages=6, options=3, covariates=2, tailoring=1, text=True),
    "many-armed": Shape(stages=2, options=8, covariates=3, tailoring=2, text=True),
    "wide": Shape(stages=2, options=2, covariates=186, tailoring=10),
    "clustered": Shape(stages=3, options=2, covariates=6, tailoring=3, clusters=True),
}

PROCESS = qf.Process(
    "reward ~ action * sieve(x1, x2) + region",
    treatment="action",
    id="id",
    time="t",
    discount=0.7,
)
POLICY = "ifelse(x1 > 0, 'arm a', 'arm c')"


def log(n):
    """n rows: 50 decisions for each subject, among three actions."""
    rng, subjects, steps = np.random.default_rng(n), n // 50, []
    x, region = rng.normal(size=(2, subjects)), rng.choice(REGIONS, subjects)
    for t in range(50):
        arm = rng.integers(3, size=subjects)
        steps.append({
            "id": np.arange(subjects), "t": t, "x1": x[0], "x2": x[1], "region": region,
            "action": np.array(["arm a", "arm b", "arm c"])[arm],
            "reward": np.sin(x[0]) * (arm - 1) + x[1] + rng.normal(size=subjects),
        })  # fmt: skip
        x = 0.6 * x + 0.2 * (arm - 1) + 0.7 * rng.normal(size=x.shape)
    return pd.concat(map(pd.DataFrame, steps), ignore_index=True).round(4)
