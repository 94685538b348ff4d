"""A source's answers in Arrow's types. They get the forms that Parquet's columns have."""

from __future__ import annotations

import pyarrow as pa

from shardpipe.core.block import Block
from shardpipe.formats.tables.arrow_columns import cast, conformed, plain, to_block


def plain_batch(table: pa.Table | pa.RecordBatch) -> pa.RecordBatch:
    schema = pa.schema([(field.name, plain(field.type)) for field in table.schema])
    if isinstance(table, pa.RecordBatch):
        return conformed(table, schema)
    # Cast first: chunks may differ in their dictionaries, or together pass 32-bit offsets.
    parts = [conformed(batch, schema) for batch in table.to_batches()]
    if len(parts) == 1:
        return parts[0]
    return pa.concat_batches(parts or [pa.RecordBatch.from_pylist([], schema)])


def column_block(values: pa.Array | pa.ChunkedArray) -> Block:
    kind = plain(values.type)
    if isinstance(values, pa.ChunkedArray):
        values = pa.chunked_array([cast(own, kind) for own in values.chunks], kind).combine_chunks()
    return to_block(cast(values, kind))
