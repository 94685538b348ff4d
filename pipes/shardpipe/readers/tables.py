"""Readers of formats with typed columns. Each imports pyarrow when it is called."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

from shardpipe.core.protocols import Reading
from shardpipe.formats.records.spans import chosen
from shardpipe.pipe import Pipe
from shardpipe.readers.records import Names, Rows
from shardpipe.readers.streamed import stream_files
from shardpipe.storage.indexes.finding import Index, data_files
from shardpipe.storage.paths import Options, Paths, entries


def read_parquet(
    path: Paths,
    *,
    columns: Names = None,
    filters: Any = None,
    index: Index = None,
    storage_options: Options = None,
) -> Rows:
    """The rows of Parquet files, with a column for each `key=value` folder.

    `filters` is as in pyarrow: `[("year", ">=", 2020)]`, a list of such lists, or an expression.
    """
    from shardpipe.formats.tables.parquet import Parquet
    from shardpipe.formats.tables.source import TableSource

    if index is False:
        return Pipe(stream_files("read_parquet", path, columns, storage_options, filters=filters))
    given, names = entries(path), chosen("read_parquet", columns)
    files = data_files("read_parquet", given, index, storage_options)
    return Pipe(Reading((), TableSource(Parquet(files, given, names, filters))))


def read_arrow(
    path: Paths, *, columns: Names = None, index: Index = None, storage_options: Options = None
) -> Rows:
    """The rows of Arrow IPC files or streams, or of a folder that `save_to_disk` wrote."""
    from shardpipe.formats.tables.arrow import Arrow, arrow_files
    from shardpipe.formats.tables.source import TableSource

    given, names = entries(path), chosen("read_arrow", columns)
    find = partial(arrow_files, options=storage_options)
    files = data_files("read_arrow", given, index, storage_options, find)
    return Pipe(Reading((), TableSource(Arrow(files, given, names))))


def read_csv(
    path: Paths,
    *,
    columns: Names = None,
    names: Names = None,
    header: bool | Literal["auto"] = "auto",
    types: Mapping[str, Any] | None = None,
    delimiter: str | None = None,
    quote: str | None = "auto",
    escape: str | None = None,
    unescape: bool = True,
    decimal: str | None = None,
    skip_spaces: bool | None = None,
    skip: int = 0,
    encoding: str = "utf-8",
    index: Index = None,
    storage_options: Options = None,
) -> Rows:
    """The rows of CSV or TSV files, after `skip` lines and a header unless `names` are given.

    A file's first lines show its `delimiter`, and whether to `skip_spaces` after it. A column is
    numeric or bool if all its values are, and text otherwise; `types` overrides.
    `header=True` accepts names that look like data, and `quote='"'` a quoted field that looks like
    rows. `unescape=False` keeps the apostrophes that `write` puts before formulas and numbers.
    """
    from shardpipe.formats.tables.csv.dialect import Dialect
    from shardpipe.formats.tables.csv.reader import Csv
    from shardpipe.formats.tables.source import TableSource

    wanted = chosen("read_csv", columns)
    dialect = Dialect(
        names, delimiter, quote, skip, encoding, header, unescape, escape, decimal, skip_spaces
    ).checked()
    files = data_files("read_csv", given := entries(path), index, storage_options)
    return Pipe(Reading((), TableSource(Csv(files, given, wanted, types, dialect))))
