"""The ``qformula`` command."""

import argparse
import io
import sys
from collections.abc import Sequence

from qformula import __version__
from qformula.errors import QFormulaError
from qformula.files.data import read_data
from qformula.files.model import read_model, spellings, trial_names
from qformula.files.process_model import ProcessModel
from qformula.qlearning import METHODS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="qformula",
        description="Learn who should get which treatment, when, and how sure we can be.",
    )
    parser.add_argument("--version", action="version", version=f"qformula {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    fit = commands.add_parser("fit", help="fit a model file to a data file, and print the summary")
    fit.add_argument("data", metavar="DATA", help="a CSV file: a row per person, or per decision")
    fit.add_argument(
        "--model",
        required=True,
        metavar="MODEL.toml",
        help="[[stage]] tables in time order, or one [process], with the options above them",
    )
    fit.add_argument("--separator", help="between cells; found from the file by default")
    fit.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, . or ,"
    )
    fit.add_argument("--encoding", default="utf-8", help="of the data file (default: utf-8)")
    fit.add_argument(
        "--missing",
        action="append",
        default=[],
        metavar="CODE",
        help="another code for a missing value, as in --missing=-99; may be repeated",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0 on success, 1 if the data or model are refused, and 2 for a wrong command."""
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label that the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        model = read_model(args.model)
        data = read_data(
            args.data,
            separator=args.separator,
            decimal=args.decimal,
            encoding=args.encoding,
            missing=args.missing,
        )
        used = model.names if isinstance(model, ProcessModel) else trial_names(*model)
        renamed = spellings(used, list(data))
        for theirs, ours in sorted(renamed.items()):
            print(f"qformula: reading the column {theirs!r} as {ours!r}", file=sys.stderr)
        data = data.rename(columns=renamed)
        if isinstance(model, ProcessModel):
            print(*(result.summary() for result in model.results(data)), sep="\n\n\n")
        else:
            stages, options = model
            method = METHODS[options.pop("method", "qlearn")]
            print(method(stages, data, **options).summary())
    except QFormulaError as error:
        print(f"qformula: {error}", file=sys.stderr)
        return 1
    return 0
