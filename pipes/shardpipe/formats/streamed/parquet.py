"""Parquet files, a few row groups at a time. The first file decides the columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardpipe.core.errors import Interrupted
from shardpipe.formats.hive import Folders
from shardpipe.formats.streamed.interleave import Run
from shardpipe.formats.tables import parquet
from shardpipe.formats.tables.arrow_columns import common_schema, conformed
from shardpipe.formats.tables.base import Partition, partition_of
from shardpipe.formats.tables.packed import Packing
from shardpipe.formats.tables.parquet_files import footer, opened
from shardpipe.formats.tables.parquet_values import scan_times
from shardpipe.storage.files import File

_RUN_BYTES, _RUN_ROWS = 2**22, 2**13
_FETCHED_BYTES = 2**25  # a larger row group is fetched as it is decoded


class Groups:
    """A mark has the number of a row group."""

    def __init__(
        self,
        first: File,
        folders: tuple[Sequence[Folders], set[str]],
        columns: Sequence[str] | None,
        filters: Any,
    ) -> None:
        self._folders, self._columns, self._filters = folders, columns, filters
        self._first = first.path, self._schema(first, 0)[0]
        common_schema([self._first], columns)
        self.filter = None if filters is None else parquet.parse_filters(filters, [self._first])[0]

    def _schema(self, file: File, number: int) -> tuple[pa.Schema, Partition]:
        with opened(file, footer(file)) as reader:
            schema = parquet.schema_of(reader)
        values, texts = self._folders
        own = partition_of(values[number] if values else {}, texts)
        own = {name: value for name, value in own.items() if name not in schema.names}
        return pa.schema([*schema, *((name, value.type) for name, value in own.items())]), own

    def runs(self, file: File, number: int, mark: Sequence[int] | None) -> Iterator[Run]:
        own, partition = self._schema(file, number)
        # A file with no rows has whatever types its writer fell back on.
        if not (metadata := footer(file)).num_rows:
            return
        schemas = [self._first, (file.path, own)]
        schema, tested = common_schema(schemas, self._columns), pa.schema([])
        if self.filter is not None:
            tested = parquet.parse_filters(self._filters, schemas)[1]
            if parquet.judge_partition(self.filter, tested, partition) is False:
                return
        needed = pa.schema({field.name: field.type for field in [*schema, *tested]})
        if "wide" in (times := scan_times(needed.names, file).info):
            raise ValueError(
                f"column {times['wide']!r} of {file.path} has INT96 times outside the years 1677 "
                "to 2262; leave out index=False, or that column"
            )
        sizes = [metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups)]
        step = int(np.clip(_RUN_BYTES * metadata.num_rows // max(sum(sizes), 1), 1, _RUN_ROWS))
        packing, (row, group) = Packing(schema, gathered=False), mark or (0, 0)
        while group < len(sizes):
            mark, total, stop = [row, group], sizes[group], group + 1
            while stop < len(sizes) and total + sizes[stop] <= _RUN_BYTES:
                total, stop = total + sizes[stop], stop + 1
            where = (metadata, 0), stop - group, total <= _FETCHED_BYTES
            for batch in parquet.read_batches(file, group, step, needed, partition, "ns", *where):
                file.check()
                for part in (
                    [batch]
                    if self.filter is None
                    else parquet.filtered(batch, self.filter).to_batches()
                ):
                    try:
                        yield Run(packing.unpack(conformed(part, schema)), mark)
                    except Interrupted as failure:
                        yield Run(failure.done, mark)
                        failure.cause.add_note(f"  in {file.path}, row {row + len(failure.done)}")
                        raise failure.cause from None
                    row += len(part)
            group = stop
