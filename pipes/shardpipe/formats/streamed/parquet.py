"""Parquet files, a few row groups at a time. The first file decides the columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from shardpipe.core.block import Block, Columns, Mixed, Objects
from shardpipe.core.errors import Interrupted
from shardpipe.core.node import stage
from shardpipe.core.protocols import Context
from shardpipe.formats.hive import Folders
from shardpipe.formats.streamed.encoded import Encoded
from shardpipe.formats.streamed.interleave import Run
from shardpipe.formats.streamed.records import ParseLines
from shardpipe.formats.tables import parquet
from shardpipe.formats.tables.arrow_columns import common_schema, conformed, to_block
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
        self._first = first.path, self._schema(first, footer(first), 0)[0]
        common_schema([self._first], columns)
        self.filter = None if filters is None else parquet.parse_filters(filters, [self._first])[0]

    def _schema(self, file: File, metadata: Any, number: int) -> tuple[pa.Schema, Partition]:
        with opened(file, metadata) as reader:
            schema = parquet.schema_of(reader)
        values, texts = self._folders
        own = partition_of(values[number] if values else {}, texts)
        own = {name: value for name, value in own.items() if name not in schema.names}
        return pa.schema([*schema, *((name, value.type) for name, value in own.items())]), own

    def runs(self, file: File, number: int, mark: Sequence[int] | None) -> Iterator[Run | None]:
        own, partition = self._schema(file, metadata := footer(file), number)
        # A file with no rows has whatever types its writer fell back on.
        if not metadata.num_rows:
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
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        sizes, counts = [own.total_byte_size for own in groups], [own.num_rows for own in groups]
        step = int(np.clip(_RUN_BYTES * metadata.num_rows // max(sum(sizes), 1), 1, _RUN_ROWS))
        row, group = mark or (0, 0)
        while group < len(sizes):
            mark, total, stop = [row, group], sizes[group], group + 1
            while stop < len(sizes) and total + sizes[stop] <= _RUN_BYTES:
                total, stop = total + sizes[stop], stop + 1
            whole, left = total <= _FETCHED_BYTES, sum(counts[group:stop])
            where = (metadata, 0), stop - group, whole
            batches = parquet.read_batches(file, group, step, needed, partition, "ns", *where)
            file.check()
            while left > 0:
                if whole or not file.remote:
                    yield None
                # Reading on to the end frees the reader's buffers, which outweigh a batch.
                found = list(islice(batches, 1 if left > step else None))
                left -= sum(map(len, found)) or left
                if not whole:
                    file.check()
                try:
                    block = _unpack(list(parquet.filtered(found, self.filter)), schema)
                except Interrupted as failure:
                    yield Run(failure.done, mark)
                    failure.cause.add_note(f"  in {file.path}, row {row + len(failure.done)}")
                    raise failure.cause from None
                yield Run(block, mark)
                row += len(block)
            group = stop


def _unpack(batches: list[pa.RecordBatch], schema: pa.Schema) -> Block:
    def column(array: pa.Array) -> Block:
        plain = array.type == pa.large_string() and not array.null_count
        return Encoded.of(array) if plain else to_block(array)

    if not batches:
        return Objects([])
    batch = conformed(pa.concat_batches(batches) if batches[1:] else batches[0], schema)
    with suppress(ValueError, OverflowError, pa.ArrowException):
        return Columns(dict(zip(schema.names, map(column, batch.columns), strict=True)))
    return Packing(schema, gathered=False).unpack(batch)  # which finds the bad row


@stage
class DecodeText(ParseLines):
    """Making the strings also checks their UTF-8."""

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return _decode(blocks[0])


def _decode(block: Block) -> Block:
    match block:
        case Encoded():
            texts = block.gathered().view(pa.large_string()).to_pylist()
            return Objects(texts, made_of=block.nbytes(), text=True)
        case Columns():
            return Columns({name: _decode(own) for name, own in block.columns.items()}, block.kind)
        case Mixed():
            return Mixed(list(map(_decode, block.parts)), block.which)
    return block
