"""Imports point one way, as ``docs/maintaining.md`` says."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import qformula as qf

PACKAGE = Path(qf.__file__).parent
LAYERS = [
    "errors limits arrays optional writing progress workers keywords",
    "formula",
    "engine settings",
    "trial",
    "intervals",
    "results",
    "process",
    "report",
    "values",
    "saved",
    "fit qlearning analyses pooling",
    "policy_value policy_learning sequential on_policy",
    "simulate files datasets",
    "plot exports",
    "commands cli __main__",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}


def imports():
    """Each module's imports from the package, including those inside functions."""
    paths = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
        if path != PACKAGE / "__init__.py"
    }
    found = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "qformula":
                parent = node.module.partition(".")[2]
                for name in (f"{parent}.{alias.name}".lstrip(".") for alias in node.names):
                    found[module].add(name if name in paths else parent)
    return {module: used - {""} for module, used in found.items()}


def test_no_module_imports_from_a_later_layer():
    def depth(module):
        return DEPTH[module.partition(".")[0]]

    pairs = ((module, other) for module, used in imports().items() for other in used)
    assert [pair for pair in pairs if depth(pair[1]) > depth(pair[0])] == []


def test_no_modules_import_each_other():
    graph = imports()
    assert set(TopologicalSorter(graph).static_order()) == set(graph)
