"""What ``qformula fit`` and ``qformula recommend`` do."""

import inspect
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from qformula.errors import QFormulaError, require_choice, say
from qformula.exports import export, write_report
from qformula.exports.page import check_report
from qformula.exports.tables import format_of
from qformula.files.data import read_data
from qformula.files.model import read_model, spellings
from qformula.files.process_model import ProcessModel
from qformula.files.wide import widen
from qformula.process.partitions import open_parquet
from qformula.saved import SavedRule, load_rule
from qformula.writing import writable


def fit(args: Namespace) -> None:
    _check_targets(args, [args.data, args.model], [args.report, args.save])
    if args.report is not None:
        check_report(args.report)
    model = read_model(args.model)
    process = model.analysis if isinstance(model.analysis, ProcessModel) else None
    if args.save is not None and process and process.analysis != "learn_policy":
        raise QFormulaError(
            'Only a learned policy can be saved. Put analysis = "learn_policy" above [process].'
        )
    if process and Path(args.data).is_dir():
        if given := _reading(args):
            raise QFormulaError(f"A folder of Parquet is read as stored. Leave out --{min(given)}.")
        data: Any = replace(open_parquet(args.data), provenance=model.provenance)
    else:
        data = read_data(args.data, **_reading(args))
        if model.provenance is not None:
            data.attrs["provenance"] = model.provenance
    if model.widen is not None:
        keys = {name for name in (model.widen["id"], model.widen["stage"]) if isinstance(name, str)}
        data = widen(_respelt(data, keys), **model.widen)
    results = model.analysis.results(_respelt(data, model.analysis.names))
    if args.save is not None:
        results[0].save(args.save)
    if args.report is not None:
        write_report(results, args.report, model=model.text, source=args.data, digits=args.digits)
    _deliver(results, args)


def recommend(args: Namespace) -> None:
    _check_targets(args, [args.data, args.rule], [])
    rule, data = load_rule(args.rule), read_data(args.data, **_reading(args))
    kept = list(dict.fromkeys(args.keep or data))
    for name in kept:
        require_choice("column", name, data)
    if isinstance(rule, SavedRule):
        if args.stage is None and rule.n_stages > 1:
            raise QFormulaError(f"Say which decision, with --stage 1 to {rule.n_stages}.")
        advice = rule.recommend(_respelt(data, set(rule.columns_at(args.stage))), args.stage)
    elif args.stage is not None:
        raise QFormulaError("A process's policy is the same at every decision. Leave out --stage.")
    else:
        advice = rule.recommend(_respelt(data, set(rule.columns)))
    if lacking := int(advice["not_ruled_out"].isna().sum()):
        say(
            f"There is no advice for {lacking:,} of {len(data):,} rows. They are not eligible, lack"
            " a value that the rule needs, or are unlike anyone in its data."
        )
    # A treatment already in the file must not pass for the one recommended.
    table = data[kept].rename(columns={name: f"{name}_in_file" for name in advice})
    table = pd.concat([table, advice], axis=1)
    table.attrs = dict(advice.attrs)
    _deliver([table], args)


def _reading(args: Namespace) -> dict[str, Any]:
    """Those of `read_data`'s options that were given."""
    names = list(inspect.signature(read_data).parameters)[1:]
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _respelt(data: Any, used: set[str]) -> Any:
    renamed = spellings(used, list(data.columns))
    for theirs, ours in sorted(renamed.items()):
        say(f"reading the column {theirs!r} as {ours!r}")
    return data.rename(columns=renamed)


def _check_targets(args: Namespace, inputs: Sequence[str], others: Sequence[str | None]) -> None:
    """Find what would stop a write before the analysis, which may be long."""
    taken = [Path(name).expanduser().resolve() for name in (*inputs, args.catalog) if name]
    for name in (*args.output, *(name for name in others if name is not None)):
        if (target := writable(name)) in taken:
            raise QFormulaError(f"{name}: This command reads or writes that file already.")
        taken.append(target)
    for name in args.output:
        format_of(name, None)


def _deliver(results: list[Any], args: Namespace) -> None:
    for name in args.output:
        export(results, name, digits=args.digits)
    if args.format or not args.output:
        print(export(results, format=args.format or "text", digits=args.digits), end="")
