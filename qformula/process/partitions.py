"""A log as the user holds it: a frame, a Dask frame, or Parquet. A frame is one partition."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import narwhals.stable.v2 as nw
import pandas as pd

from qformula.errors import DataError, listing
from qformula.formula.table import Table
from qformula.optional import need
from qformula.process.store import Held, Store, beyond_memory

_LABEL = "Reading the log"
_ROWS = 2**20  # of a Parquet file at a time, unless one row group has more


@dataclass(frozen=True)
class ParquetLog:
    """A Parquet file or folder, of which only the layout has been read."""

    _runs: tuple[_Run, ...]
    _stored: Mapping[str, str]  # each column's name in the files
    provenance: str | None = None  # in place of the files' own label

    @property
    def columns(self) -> list[str]:
        return list(self._stored)

    def rename(self, columns: Mapping[str, str]) -> ParquetLog:
        """As a frame's `rename`."""
        stored = {columns.get(name, name): own for name, own in self._stored.items()}
        if len(stored) < len(self._stored):
            raise DataError("Renaming would give two of the log's columns the same name.")
        return replace(self, _stored=stored)


@dataclass(frozen=True)
class _Run:
    """Successive row groups of one file."""

    path: str
    groups: tuple[int, ...]
    rows: range  # counted through all the files, to name a row in a refusal
    keys: Mapping[str, Any]  # from folders named as in day=3


def open_parquet(path: str | PathLike[str]) -> ParquetLog:
    """Files whose names begin with ``_`` or ``.`` are not part of the log."""
    arrow, datasets = (need(m, "A Parquet log") for m in ("pyarrow", "pyarrow.dataset"))
    place = Path(path).expanduser().resolve()
    if not place.exists():
        raise DataError(f"{path}: There is no such file or folder.")
    runs: list[_Run] = []
    names: dict[str, None] = {}
    try:
        dataset = datasets.dataset(place, format="parquet", partitioning="hive")
        for file in dataset.get_fragments():
            keys = datasets.get_partition_keys(file.partition_expression)
            names.update(dict.fromkeys((*file.physical_schema.names, *keys)))
            sizes = [group.num_rows for group in file.row_groups]
            for groups in batched_by_size(sizes, _ROWS):
                start = runs[-1].rows.stop if runs else 0
                rows = range(start, start + sum(sizes[g] for g in groups))
                runs.append(_Run(file.path, tuple(groups), rows, keys))
    except (arrow.ArrowException, OSError) as error:
        raise DataError(
            f"{path}: A log given by its path must be a Parquet file, or a folder of them alone."
            f" Read other files with qformula.read_data(). ({error})"
        ) from None
    if not runs:
        raise DataError(f"{path}: The log has no rows.")
    return ParquetLog(tuple(runs), {n: n for n in names if not n.startswith("__index_level_")})


def _read_run(stored: Mapping[str, str], provenance: str | None, run: _Run) -> pd.DataFrame:
    """Each file is read by its own types: a column of whole numbers may have gaps in only some."""
    arrow, parquet = (need(m, "A Parquet log") for m in ("pyarrow", "pyarrow.parquet"))
    try:
        with parquet.ParquetFile(run.path) as file:
            inside = [own for own in stored.values() if own in file.schema_arrow.names]
            table = file.read_row_groups(run.groups, inside, use_threads=False)
            notes = json.loads((file.metadata.metadata or {}).get(b"PANDAS_ATTRS", "{}"))
    except (arrow.ArrowException, OSError) as error:
        raise DataError(f"{run.path}: The file cannot be read: {error}") from None
    columns = {}
    for name, own in stored.items():
        if own not in inside and own not in run.keys:
            raise DataError(f"{run.path}: This file lacks the column {own!r}, which others have.")
        cells = table[own] if own in inside else arrow.repeat(run.keys[own], len(run.rows))
        exact = {arrow.int64(): pd.Int64Dtype()}  # long ids would collide as floats
        columns[name] = cells.to_pandas(types_mapper=exact.get if cells.null_count else None)
    frame = pd.DataFrame(columns, copy=False)
    frame.index, frame.attrs = pd.RangeIndex(run.rows.start, run.rows.stop), notes
    if provenance is not None:
        frame.attrs["provenance"] = provenance
    return frame


class Partitions:
    """`header` has the log's columns, and perhaps none of its rows."""

    def __init__(self, data: Any) -> None:
        self._data = open_parquet(data) if isinstance(data, str | PathLike) else data
        self._lazy = isinstance(self._data, ParquetLog) or nw.dependencies.is_dask_dataframe(data)
        self.header = Table(pd.DataFrame(columns=self._data.columns) if self._lazy else data)

    def load(self, names: Sequence[str]) -> tuple[Store, list[Held]]:
        """Copy these columns, so that later changes to the user's data cannot reach a result."""
        data, store = self._data, beyond_memory() if self._lazy else Store()
        if isinstance(data, ParquetLog):
            read = partial(_read_run, {name: data._stored[name] for name in names}, data.provenance)
            return store, store.keep(read, zip(data._runs), _LABEL)
        if not self._lazy:
            return store, [Held(_copy(data, names))]
        copy = need("dask", "A Dask frame").delayed(partial(_copy, names=names), pure=False)
        wanted = data[[name for name in data.columns.unique() if str(name) in names]]
        return store, store.compute([copy(part) for part in wanted.to_delayed()], _LABEL)


def _copy(data: Any, names: Sequence[str]) -> pd.DataFrame:
    table = Table(data)
    frame = table.frame(names)
    frame.attrs["provenance"] = table.provenance
    return frame


def batched_by_size(sizes: Sequence[int], most: int) -> Iterator[list[int]]:
    """Runs of positions whose sizes add up to `most` or less, if they can. None is empty."""
    run: list[int] = []
    total = 0
    for k, size in enumerate(sizes):
        if run and total + size > most:
            yield run
            run, total = [], 0
        if size:
            run.append(k)
            total += size
    if run:
        yield run


def kind_of(column: pd.Series) -> str | None:
    """Parts of a log must agree in this. Joined, 1 and True would be two actions."""
    cells = column.dropna()
    if cells.empty:
        return None
    kind = pd.api.types.infer_dtype(cells if cells.dtype.kind in "iufb" else cells.astype(object))
    if kind in ("integer", "floating", "mixed-integer-float", "decimal"):
        return "numbers"
    return "TRUE or FALSE" if kind == "boolean" else "text or dates"


class Coding:
    """One type for a column, from its partitions' own."""

    def __init__(self, name: str) -> None:
        self._name, self._blank = name, False
        self._cells: list[pd.Series] = []

    def add(self, cell: pd.Series) -> None:
        """A partition's first cell that is not missing, if it has one."""
        if cell.empty:
            self._blank = True
        elif not any(_same_type(cell.dtype, seen.dtype) for seen in self._cells):
            self._cells.append(cell)
            if len(self._cells) > 1 and kind_of(cell) != kind_of(self._cells[0]):
                raise DataError(
                    f"Column {self._name!r} holds {kind_of(self._cells[0])} in some partitions, and"
                    f" {kind_of(cell)} in others. Code it alike in all."
                )

    def dtype(self) -> Any:
        types = [cell.dtype for cell in self._cells]
        if len(types) > 1 and all(isinstance(t, pd.CategoricalDtype) for t in types):
            return self._categories(types)
        if not types:
            return float
        cells = pd.concat(self._cells) if len(types) > 1 else self._cells[0]
        return (
            cells.convert_dtypes() if self._blank and cells.dtype.kind in "iub" else cells
        ).dtype

    def _categories(self, types: Sequence[pd.CategoricalDtype]) -> pd.CategoricalDtype:
        lists = [list(t.categories) for t in types]
        if not any(t.ordered for t in types):
            return pd.Categorical([level for levels in lists for level in levels]).dtype
        longest = max(lists, key=len)
        for levels in lists:
            if [level for level in longest if level in levels] != levels:
                raise DataError(
                    f"Column {self._name!r} is ordered as {listing(longest)} in one partition, and"
                    f" as {listing(levels)} in another. Give all of them the same categories."
                )
        return pd.CategoricalDtype(longest, ordered=True)


def _same_type(first: Any, second: Any) -> bool:
    """pandas takes categories in any order for the same."""
    if isinstance(first, pd.CategoricalDtype) and isinstance(second, pd.CategoricalDtype):
        return bool(first.ordered == second.ordered and first.categories.equals(second.categories))
    return bool(type(first) is type(second) and first == second)


def recode(frame: pd.DataFrame, dtypes: Mapping[str, Any]) -> pd.DataFrame:
    """A partition in the whole log's types."""
    frame = frame.copy(deep=False)
    frame.attrs = {}
    for name, own in frame.dtypes.items():
        if not _same_type(own, dtype := dtypes[name]):
            cells = frame[name].reset_index(drop=True)
            if cells.isna().all():
                cells = pd.Series(index=cells.index, dtype=dtype)
            elif isinstance(own, pd.CategoricalDtype):
                cells = cells.astype(object)
            frame[name] = cells.astype(dtype).array
    return frame
