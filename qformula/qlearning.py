"""Q-learning for a trial with a few stages."""

from typing import Any

import numpy as np

from qformula.fit import Fit
from qformula.formula.table import Table
from qformula.results.record import analyse
from qformula.settings import Settings, seed_from
from qformula.trial.prepare import prepare
from qformula.trial.stage import Stages


def qlearn(
    stages: Stages,
    data: Any,
    *,
    estimator: str = "hard-max",
    carry: str | None = None,
    interval: str | None = "auto",
    n_boot: int = 1000,
    level: float = 0.95,
    maximize: bool = True,
    weights: str | None = None,
    cluster: str | None = None,
    rng: int | np.random.Generator | None = None,
    n_jobs: int | None = None,
    multiplier: float = 3,
    pretest_level: float = 0.08,
    xi: float | str = 0.1,
    n_inner: int = 250,
) -> Fit:
    """Fit each stage's Q-function by backward induction, with intervals.

    Parameters
    ----------
    stages
        `Stage` objects in time order. A list in a stage's place holds its branches.
    data
        A pandas or polars frame with a row per person. It is not changed.
    estimator
        What a stage carries back: ``"hard-max"``, ``"soft-threshold"``, ``"empirical-bayes"`` or
        ``"hard-threshold"``.
    carry
        ``"fitted"`` carries back the fitted Q, and ``"observed"`` adds each person's own residual.
        Left out, it is ``"fitted"``, but a model that clearly erases an earlier treatment's effect
        is refused.
    interval
        ``"auto"`` stays valid when later options nearly tie. The others are ``"hybrid"``,
        ``"percentile"``, ``"m-out-of-n"``, ``"adaptive"`` and ``"double-bootstrap"``. ``None``
        gives estimates only.
    n_boot
        How many resamples a bootstrap takes. ``"auto"`` needs none.
    level
        The intervals' confidence level.
    maximize
        False if lower rewards are better.
    weights
        A column of sampling weights.
    cluster
        A column that identifies sites, schools or other groups that were randomised together.
    rng
        A seed or a numpy generator. Without one a seed is drawn, and the summary prints it.
    n_jobs
        How many workers share the resamples. The results do not depend on it.
    multiplier
        How many variances the soft-threshold and empirical Bayes estimators shrink by.
    pretest_level
        The level of the hard-threshold estimator's test.
    xi
        How far m-out-of-n shrinks its resamples near ties, or ``"double-bootstrap"`` to choose.
    n_inner
        How many resamples of each resample a double bootstrap takes.
    """
    settings = Settings(
        estimator=estimator,
        carry=carry,
        interval=interval,
        n_boot=n_boot,
        level=level,
        maximize=maximize,
        weights=weights,
        cluster=cluster,
        seed=seed_from(rng),
        n_jobs=n_jobs,
        multiplier=multiplier,
        pretest_level=pretest_level,
        xi=xi,
        n_inner=n_inner,
    )
    table = Table(data).snapshot()
    trial = prepare(stages, table, maximize=maximize, weights=weights, cluster=cluster)
    return Fit(analyse(trial, settings))
