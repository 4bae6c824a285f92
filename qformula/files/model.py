"""A model file: ``[[stage]]`` tables, and `qlearn`'s options at the top level."""

import inspect
import tomllib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from os import PathLike
from typing import Any

from qformula.errors import QFormulaError, located, require_choice
from qformula.files.process_model import ProcessModel, process_model
from qformula.files.text import read_text
from qformula.qlearning import METHODS, OPTIONS
from qformula.trial.stage import Stage, place

_NEED_PYTHON = ("functions", "learner", "propensity_learner")
_STAGE_KEYS = [name for name in inspect.signature(Stage).parameters if name not in _NEED_PYTHON]
_OPTIONS = ["method", *OPTIONS]


def read_model(
    path: str | PathLike[str],
) -> tuple[list[list[Stage]], dict[str, Any]] | ProcessModel:
    """The stages, each as its branches, and the options; or a process's analysis."""
    with located(str(path)):
        try:
            options = tomllib.loads(read_text(path))
        except tomllib.TOMLDecodeError as error:
            raise QFormulaError(
                f"This is not valid TOML: {error}. Text needs straight quotes, and each stage"
                " starts with [[stage]]."
            ) from None
        if "process" in options:
            return process_model(options)
        _require_keys(options, ["stage", "process", *_OPTIONS])
        stages = []
        for s, table in enumerate(_tables(options.pop("stage", None), "stage")):
            with located(place(s)):
                branched = set(table) == {"branch"}
                stages.append(
                    list(
                        map(
                            _stage,
                            _tables(table["branch"], "stage.branch") if branched else [table],
                        )
                    )
                )
        require_choice("method", options.get("method", "qlearn"), METHODS)
    if isinstance(retention := options.get("retention"), dict):  # TOML's keys are always text
        options["retention"] = {int(k) if k.isdecimal() else k: v for k, v in retention.items()}
    if options.get("interval") in ("none", False):  # TOML has no null
        options["interval"] = None
    return stages, options


def trial_names(stages: list[list[Stage]], options: Mapping[str, Any]) -> set[str]:
    """The names in a trial's model that may be columns."""
    texts = [options[key] for key in ("weights", "cluster") if isinstance(options.get(key), str)]
    wanted = set(texts)
    for s, branches in enumerate(stages):
        with located(place(s)):
            wanted.update(name for stage in branches for name in stage.names)
    return wanted


def spellings(used: set[str], header: Collection[str]) -> dict[str, str]:
    """Header names that the model spells in another letter case, as SAS and SPSS exports do."""
    wanted = used - {"T", "F", "pi"}
    by_case = defaultdict(list)
    for name in {*wanted, *header}:
        by_case[name.casefold()].append(name)
    pairs = (
        sorted(names, key=wanted.__contains__) for names in by_case.values() if len(names) == 2
    )
    return {
        theirs: ours
        for theirs, ours in pairs
        if theirs not in wanted and ours in wanted - set(header)
    }


def _tables(value: Any, name: str) -> list[dict[str, Any]]:
    if not (isinstance(value, list) and value and all(isinstance(table, dict) for table in value)):
        raise QFormulaError(f"Describe each decision in a [[{name}]] table, with double brackets.")
    return value


def _require_keys(table: Mapping[str, Any], known: Iterable[str]) -> None:
    for key in table:
        require_choice("key", key, known)


def _stage(table: Mapping[str, Any]) -> Stage:
    for key in table:
        if key in _OPTIONS:
            raise QFormulaError(
                f"{key!r} applies to the whole fit. Move it above the first [[stage]]."
            )
    if "branch" in table:
        raise QFormulaError("With branches, put every key inside a [[stage.branch]] table.")
    _require_keys(table, _STAGE_KEYS)
    for key in ("formula", "treatment"):
        if key not in table:
            raise QFormulaError(f'The stage has no {key}. Add a line: {key} = "...".')
    return Stage(**table)
