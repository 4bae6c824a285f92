"""The simulation lab: describe a trial, repeat its analysis, and see how the analysis behaves."""

from qformula.simulate.catalogue import scenario, scenarios
from qformula.simulate.study import Study, study
from qformula.simulate.table1 import table1
from qformula.simulate.trial import Scenario
from qformula.simulate.variables import Binary, Choice, Computed, Normal

__all__ = [
    "Binary",
    "Choice",
    "Computed",
    "Normal",
    "Scenario",
    "Study",
    "scenario",
    "scenarios",
    "study",
    "table1",
]
