"""Who should get which treatment, when, and how sure we can be."""

from qformula import simulate
from qformula.datasets import load_data
from qformula.errors import DataError, FormulaError, QFormulaError
from qformula.files.delimited import read_data
from qformula.fit import Fit, compare
from qformula.qlearning import qlearn
from qformula.trial.bases import Basis
from qformula.trial.stage import Stage

__version__ = "0.1.0"

__all__ = [
    "Basis",
    "DataError",
    "Fit",
    "FormulaError",
    "QFormulaError",
    "Stage",
    "compare",
    "load_data",
    "qlearn",
    "read_data",
    "simulate",
]
