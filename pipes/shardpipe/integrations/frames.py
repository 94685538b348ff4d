"""From other libraries' tables to Arrow's, with no copy where they hold Arrow's memory."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardpipe.core.errors import add_context
from shardpipe.formats.frames.table import TableRows
from shardpipe.formats.records.spans import require_columns
from shardpipe.formats.tables.arrow_columns import plain

_REMEDIES = {
    "LazyFrame": "call collect() first",
    "DatasetDict": 'choose a split, as in dataset["train"]',
    "IterableDataset": "use from_iterable",
    "Series": "use from_arrays, or call to_frame() first",
    "dict": "use from_arrays(**columns)",
}


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def table_rows(table: Any, columns: Sequence[str] | None) -> TableRows:
    if _is(table, "datasets", "Dataset"):
        return _dataset_rows(table, columns)
    if _is(table, "pandas", "DataFrame"):
        table = _from_pandas(table, columns)
    elif _is(table, "polars", "DataFrame"):
        require_columns(columns, table.columns, "the table")
        table = (table[list(columns)] if columns else table).to_arrow()
    elif hasattr(table, "__arrow_c_stream__") and type(table).__name__ not in _REMEDIES:
        table = table if isinstance(table, pa.Table) else pa.table(table)
    else:
        remedy = _REMEDIES.get(kind := type(table).__name__, "from_sequence takes a list of rows")
        raise TypeError(
            "from_table takes a table of pyarrow, pandas or Polars, or a Hugging Face Dataset, "
            f"got a {kind}; {remedy}"
        )
    for number, field in enumerate(table.schema):
        if "_view" in str(field.type) and (not columns or field.name in columns):
            # Arrow cannot gather from views of strings.
            table = table.set_column(number, field.name, table[number].cast(plain(field.type)))
    return TableRows(table, None, columns)


def _dataset_rows(dataset: Any, columns: Sequence[str] | None) -> TableRows:
    """Its own table pickles as the names of the files that it maps."""
    if (form := dataset.format)["type"] == "custom":
        raise ValueError(
            "from_table reads a Dataset's stored columns, and would pass over its transform; "
            "pass dataset.with_format(None) and map() the pipe, or use from_sequence"
        )
    shown = None if form["output_all_columns"] else form["columns"]
    # What `select`, `filter`, `shuffle` and `train_test_split` leave in the place of a copy.
    order = dataset._indices
    indices = None if order is None else order.column(0).to_numpy().astype(np.int64)
    return TableRows(dataset.data, indices, columns or shown)


def _from_pandas(frame: Any, columns: Sequence[str] | None) -> pa.Table:
    index = [name for name in frame.index.names if name is not None and name not in frame]
    found = [*frame.items(), *((name, frame.index.get_level_values(name)) for name in index)]
    require_columns(columns, (str(name) for name, _ in found), "the table")
    names, arrays = [], []
    for name, values in found:
        if columns and str(name) not in columns:
            continue
        names.append(str(name))
        try:  # among floats NaN stays a number, as it is in the frame
            floats = isinstance(values.dtype, np.dtype) and values.dtype.kind == "f"
            arrays.append(pa.array(values, from_pandas=not floats))
        except (pa.ArrowException, TypeError, OverflowError) as error:
            remedy = "leave it out with columns=, or use from_arrays(**frame)"
            add_context(error, f"in column {name!r}, which Arrow cannot hold; {remedy}")
            raise
    return pa.Table.from_arrays(arrays, names)
