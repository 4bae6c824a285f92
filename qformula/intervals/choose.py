"""Run the interval method that the settings ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qformula.arrays import Floats
from qformula.engine.induction import Induction
from qformula.engine.problem import Key
from qformula.intervals.adaptive import adaptive
from qformula.intervals.bias_aware import bias_aware
from qformula.intervals.bootstrap import bootstrap, resample_size
from qformula.intervals.double_bootstrap import XI_STEP, choose_xi, double_bootstrap
from qformula.intervals.uncertainty import BranchInterval, EstimatesOnly
from qformula.settings import Settings


def intervals(
    point: Induction, settings: Settings, terms: Mapping[Key, Floats], tie_shares: Sequence[float]
) -> dict[Key, BranchInterval]:
    """`terms` holds each branch's (p, p) contrasts for its coefficients, tailoring ones last."""
    problem = point.batch.problem
    match settings.interval:
        case None:
            return dict.fromkeys(problem.decisions, BranchInterval(EstimatesOnly()))
        case "auto":
            return bias_aware(point, settings, terms)
        case "adaptive":
            return adaptive(point, settings)
        case "double-bootstrap":
            return double_bootstrap(point, settings)
        case "m-out-of-n":
            return _m_out_of_n(point, settings, terms, tie_shares)
    return bootstrap(point, settings, [problem.n_units] * len(problem.stages))


def _m_out_of_n(
    point: Induction, settings: Settings, terms: Mapping[Key, Floats], tie_shares: Sequence[float]
) -> dict[Key, BranchInterval]:
    """Each stage's m follows the most tied of the stages after it; the last stage has m = n."""
    problem, sizes, xis = point.batch.problem, [], []
    for s in range(len(problem.stages)):
        share, xi = max(tie_shares[s + 1 :], default=0), settings.xi
        if isinstance(xi, str):
            tailoring = {
                key: terms[key][-decision.n_tailoring :]
                for key, decision in problem.decisions.items()
                if key[0] == s
            }
            xi = choose_xi(point, settings, tailoring) if share else XI_STEP
        xis.append(xi if share else None)
        sizes.append(resample_size(problem.n_units, share, xi))
    found = bootstrap(point, settings, sizes)
    return {key: replace(interval, xi=xis[key[0]]) for key, interval in found.items()}
