"""A Parquet file, or a folder of them."""

import json
from pathlib import Path

from qformula.errors import DataError
from qformula.files.cells import Source, tidy
from qformula.files.layout import require_distinct
from qformula.files.text import parsing
from qformula.optional import need
from qformula.process.partitions import declared_types


def read_parquet(path: Path) -> Source:
    arrow, datasets = (need(name, "Reading Parquet") for name in ("pyarrow", "pyarrow.dataset"))
    with parsing("Parquet"):
        found = datasets.dataset(path.resolve(), partitioning="hive" if path.is_dir() else None)
        stored = [part.physical_schema for part in found.get_fragments()]
        if not stored:
            raise DataError("This folder holds no Parquet files. Give the data file's own name.")
        require_distinct(map(tidy, stored[0].names), "The file")
        # Names such as id=007 are read as text, and typed as any other text is.
        keys = arrow.schema([(n, "string") for n in found.schema.names if n not in stored[0].names])
        schema = arrow.unify_schemas([*stored, keys], promote_options="permissive")
        folders = datasets.partitioning(keys, flavor="hive") if keys.names else None
        table = datasets.dataset(path.resolve(), schema, partitioning=folders).to_table()
        # Lists and records become text, and pandas' own row numbers are left out.
        columns = [
            (tidy(name), cells.to_pandas(integer_object_nulls=True).rename(None))
            for name, cells in zip(table.column_names, table.columns, strict=True)
            if not name.startswith("__index_level_") and name != "__null_dask_index__"
        ]
        nested = {tidy(field.name) for field in schema if arrow.types.is_nested(field.type)}
        columns = [(n, cells.map(str, "ignore") if n in nested else cells) for n, cells in columns]
        # Parquet itself keeps only categories of text, and a site's number is no quantity.
        factors = {
            tidy(n) for n, kind in declared_types(stored[0]).items() if kind == "categorical" and n
        }
        columns = [(n, cells.astype("category") if n in factors else cells) for n, cells in columns]
        attrs = json.loads((stored[0].metadata or {}).get(b"PANDAS_ATTRS", "{}"))
        return Source(columns, point=True, provenance=str(attrs.get("provenance", "")))
