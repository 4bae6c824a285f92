"""Coverage of the 95% intervals in a learned policy's `recommend`, on simulated logs.

    python benchmarks/policy_advice.py [--datasets 200] [--worlds ties,nonlinear] [--shapes 6x300]

Each data set's policy is asked about the same 40 states. The truth is the recommended action's lead
over its closest rival, if that policy is followed afterwards. An interval is wrongly decisive if it
rules out every rival when one is as good.
"""

import argparse
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

import qformula as qf
from qformula.simulate import process_scenario
from qformula.simulate.process_grid import NOISE

STATES = np.random.default_rng(0).normal(scale=0.75, size=(40, 2))
COLUMNS = ["x1", "x2"]
ASKED = pd.DataFrame(STATES, columns=COLUMNS).assign(age=np.linspace(-1, 1, len(STATES)))
# A subject's age never changes, so a few subjects carry most of what is known of each state.
WORLDS = {
    "null": process_scenario("null"),
    "age": replace(process_scenario("null"), formula="reward ~ action * (x1 + x2 + age)"),
    "ties": process_scenario("ties"),
    "nonlinear": process_scenario("nonlinear"),
}
# In "lopsided", one subject has half of the log and each of the others half as much as the last.
SHAPES = "1x1800,3x600,6x300,6xlopsided,30x60,300x6"
# The standard deviations of subjects' own intercepts, and of their own effects of each action.
SUBJECTS = {"alike": (0, 0), "intercepts": (1, 0), "effects": (1, 0.3)}


def simulate(scenario, shape, subjects, seed):
    n, steps = shape.split("x")
    n, (intercept_sd, effect_sd) = int(n), SUBJECTS[subjects]
    lengths = 900 // 2 ** np.arange(n) if steps == "lopsided" else np.full(n, int(steps))
    log = replace(scenario, intercept_sd=intercept_sd).simulate(n, int(lengths[0]), rng=seed)
    rng = np.random.default_rng([seed, 1])
    effects = rng.normal(0, effect_sd, (n, len(scenario.actions)))
    log["age"] = rng.standard_normal(n)[log["id"] - 1]
    log["reward"] += effects[log["id"] - 1, log["action"].fillna(0).astype(int)]
    return log[log["t"] <= lengths[log["id"] - 1]]


def true_q(scenario, policy):
    """(states, actions), by Gauss-Hermite quadrature over the next state."""
    world, (nodes, weights) = scenario.world, np.polynomial.hermite_e.hermegauss(7)
    noise = NOISE * np.array(list(product(nodes, nodes)))
    weights = np.outer(weights, weights).ravel() / weights.sum() ** 2
    x, a = np.repeat(STATES, world.n_actions, axis=0), np.tile(scenario.actions, len(STATES))
    following = (world.mean(x, a)[:, None] + noise).reshape(-1, 2)
    onward = world.arrival(following)
    # Where no action moves the state, what follows cancels from every lead.
    if not np.array_equal(world.mean(x, a), world.mean(x, 0 * a)):
        later = scenario.true_value(policy, at=pd.DataFrame(following, columns=COLUMNS))
        onward = onward + scenario.discount * later
    return (world.direct(x, a) + onward.reshape(len(x), -1) @ weights).reshape(len(STATES), -1)


def one_dataset(scenario, shape, subjects, seed):
    policy = qf.learn_policy(scenario.process(), simulate(scenario, shape, subjects, seed))
    advice, q = policy.recommend(ASKED), true_q(scenario, policy)
    chosen = advice["action"].to_numpy()[:, None] == scenario.actions
    lead = q[chosen] - np.where(chosen, -np.inf, q).max(axis=1)
    return {
        "coverage": ((advice["conf_low"] <= lead) & (lead <= advice["conf_high"])).mean(),
        "wrongly decisive": (advice["decisive"] & (lead < 1e-9)).mean(),
        "width": (advice["conf_high"] - advice["conf_low"]).median(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--datasets", type=int, default=200)
    parser.add_argument("--worlds", default=",".join(WORLDS))
    parser.add_argument("--shapes", default=SHAPES, help="subjects x decisions")
    parser.add_argument("--subjects", default=",".join(SUBJECTS))
    args = parser.parse_args()
    print("|World|Shape|Subjects|Coverage, % (s.e.)|Wrongly decisive, %|Median width|")
    print("|-|-|-|-|-|-|")
    lists = (text.split(",") for text in (args.worlds, args.shapes, args.subjects))
    for name, shape, subjects in product(*lists):
        # A lone subject's interval describes that subject.
        if shape.startswith("1x") and (subjects != "alike" or name == "age"):
            continue
        # A learned policy switches where actions nearly tie, so a coarse grid values it well.
        scenario = replace(WORLDS[name], world=replace(WORLDS[name].world, cells=44))
        found = pd.DataFrame(
            one_dataset(scenario, shape, subjects, seed) for seed in range(args.datasets)
        )
        print(
            f"|{name}|{shape}|{subjects}"
            f"|{100 * found['coverage'].mean():.1f} ({100 * found['coverage'].sem():.1f})"
            f"|{100 * found['wrongly decisive'].mean():.1f}|{found['width'].median():.2f}|",
            flush=True,
        )


if __name__ == "__main__":
    main()
