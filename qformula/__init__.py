"""Who should get which treatment, when, and how sure we can be."""

from qformula import simulate
from qformula.analyses import embedded_regimes, main_effects, regime_value
from qformula.datasets import load_data
from qformula.errors import DataError, FormulaError, QFormulaError
from qformula.files.delimited import read_data
from qformula.fit import Fit, compare
from qformula.on_policy import run_on_policy, start_on_policy
from qformula.policy_learning import learn_policy
from qformula.policy_value import evaluate_policy
from qformula.pooling import pool
from qformula.process.spec import Process
from qformula.qlearning import dwols, gest, qlearn
from qformula.sequential import sequential_value
from qformula.trial.bases import Basis
from qformula.trial.stage import Stage

__version__ = "0.1.0"

__all__ = [
    "Basis",
    "DataError",
    "Fit",
    "FormulaError",
    "Process",
    "QFormulaError",
    "Stage",
    "compare",
    "dwols",
    "embedded_regimes",
    "evaluate_policy",
    "gest",
    "learn_policy",
    "load_data",
    "main_effects",
    "pool",
    "qlearn",
    "read_data",
    "regime_value",
    "run_on_policy",
    "sequential_value",
    "simulate",
    "start_on_policy",
]
