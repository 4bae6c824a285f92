"""SAS, SPSS and Stata files, through pyreadstat, which makes declared missing codes missing."""

from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from qformula.errors import DataError, located, require_choice
from qformula.files.cells import Source, tidy
from qformula.files.text import parsing
from qformula.optional import need

_WIDTH = "0123456789."


def read_statistical(
    reader: str,
    program: str,
    path: Path,
    codes: bool | str | Collection[str] = False,
    catalog: str | PathLike[str] | None = None,
    **options: str,
) -> Source:
    library = need("pyreadstat", f"Reading a {program} file")
    with parsing(program):
        if reader == "read_xport":
            _check_transport(path.read_bytes())
        frame, about = getattr(library, reader)(str(path), **options)
    labels = about.variable_value_labels
    if catalog is not None:
        with located(f"The catalog {catalog}"), parsing("SAS format"):
            formats = library.read_sas7bcat(str(catalog), **options)[1].value_labels
        labels = _formatted(about.original_variable_types, formats)
    if codes is True:
        labels = {}
    elif codes:
        kept = [codes] if isinstance(codes, str) or not isinstance(codes, Collection) else codes
        for name in kept:
            require_choice("column in codes", name, frame.columns)
        labels = {name: labels[name] for name in labels if name not in kept}
    single = {name for name, kind in about.readstat_variable_types.items() if kind == "float"}
    columns = (
        (tidy(name), cells.astype(np.float32) if name in single and cells.dtype == float else cells)
        for name, cells in frame.items()
    )
    return Source(columns, point=True, labels={tidy(name): labels[name] for name in labels})


def _formatted(used: dict[str, str | None], formats: dict[str, Any]) -> dict[str, Any]:
    """Each column's labels. A format may be named with a width and a point, as in ``ARM8.``."""
    known = {name.rstrip(_WIDTH).upper(): labels for name, labels in formats.items()}
    wanted = {name: (text or "").rstrip(_WIDTH).upper() for name, text in used.items()}
    if not (labels := {name: known[text] for name, text in wanted.items() if text in known}):
        raise DataError("No column uses any of the catalog's formats. Give this file's catalog.")
    return labels


def _check_transport(contents: bytes) -> None:
    """A transport file does not count its rows, so the library would read these without a word."""
    if len(contents) % 80:
        raise DataError("This SAS transport file is cut short or damaged. Copy it again.")
    if contents.count(b"HEADER RECORD*******MEMB") > 1:
        raise DataError("This SAS transport file holds several data sets. Export only one.")
