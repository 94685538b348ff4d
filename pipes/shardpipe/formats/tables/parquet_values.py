"""What a Parquet footer does not say: the size of repeated strings, and the range of INT96 times.

Each scan reads only the column chunks in doubt. A leaf is a column's innermost field.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardpipe.core.block import Ints
from shardpipe.formats.tables.arrow_columns import numbers_of
from shardpipe.formats.tables.base import PIECE_BYTES
from shardpipe.formats.tables.parquet_files import footer, opened
from shardpipe.storage.files import File
from shardpipe.storage.indexes import Scanned

_ROWS = 2**16  # at a time
_HARMLESS_BYTES = 2**21  # times the most pieces that are decoded ahead, this is their budget


def may_repeat(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether these strings may decode to far more than their pages."""
    if not chunk.physical_type.endswith("BYTE_ARRAY") or not chunk.num_values:
        return False
    if not any("DICTIONARY" in encoding for encoding in chunk.encodings):
        return False
    first = chunk.dictionary_page_offset
    # Some writers do not say where the dictionary ends.
    indices = chunk.total_compressed_size - (chunk.data_page_offset - first) if first else 0
    longest = chunk.total_uncompressed_size - indices
    # Values that mostly differ take about the bits to number them all, or more if stored plainly.
    few = 8 * indices / chunk.num_values < math.log2(chunk.num_values) - 2
    return bool(few and longest * chunk.num_values > _HARMLESS_BYTES)


def peaks(sizes: Ints, rows: Sequence[int]) -> Ints:
    """Of bytes by (row group, leaf), the most in a group and in a row, as (2, leaves)."""
    counts = np.array(rows, np.int64)[:, None]
    return np.stack([sizes * (counts > 0), sizes // np.maximum(counts, 1)]).max(1, initial=0)  # type: ignore[no-any-return]


def _leaf(parquet: pq.ParquetFile, groups: Sequence[int], leaf: int) -> Iterator[pa.Array]:
    for batch in parquet.reader.iter_batches(_ROWS, groups, [leaf], use_threads=False):
        array = batch.column(0)
        while (wrapped := isinstance(array, pa.ExtensionArray)) or array.type.num_fields:
            if wrapped:
                array = array.storage
            else:
                array = array.field(0) if isinstance(array, pa.StructArray) else array.values
        yield array


def _decoded_bytes(arrays: Iterator[pa.Array]) -> int:
    """Pieces have equal rows, so strings that fill several all count as their densest run."""
    total, count, density = 0, 0, 0.0
    for array in filter(len, arrays):
        coded = isinstance(array, pa.DictionaryArray)
        lengths = pc.binary_length(array.dictionary if coded else array)
        sizes = numbers_of(lengths.take(array.indices) if coded else lengths).astype(np.int64)
        for run in _ROWS >> np.arange(_ROWS.bit_length()):
            if (peak := np.add.reduceat(sizes, np.arange(0, len(sizes), run)).max()) <= PIECE_BYTES:
                break
        total, count, density = total + sizes.sum(), count + len(sizes), max(density, peak / run)
    return int(max(total, count * density * (total > 2 * PIECE_BYTES)))


def scan_strings(names: Sequence[str], file: File) -> Scanned:
    """The bytes that repeats add to the pages of these columns."""
    metadata = footer(file)
    added = np.zeros((metadata.num_row_groups, metadata.num_columns), np.int64)
    with opened(file, metadata, read_dictionary=range(metadata.num_columns)) as parquet:
        leaves = [i for i, path in enumerate(parquet.reader.column_paths) if path[0] in names]
        for group in range(metadata.num_row_groups):
            for leaf in leaves:
                if may_repeat(chunk := metadata.row_group(group).column(leaf)):
                    size = metadata.schema.column(leaf).length * chunk.num_values
                    if chunk.physical_type == "BYTE_ARRAY":
                        size = _decoded_bytes(_leaf(parquet, [group], leaf))
                    added[group, leaf] = max(size - chunk.total_uncompressed_size, 0)
    rows = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    return Scanned({"peaks": peaks(added, rows)})


def scan_times(names: Sequence[str], file: File) -> Scanned:
    """The info names a column that is too "wide" for nanoseconds, and one too "fine" for others."""
    metadata, found = footer(file), {}
    groups = range(metadata.num_row_groups)
    with opened(file, metadata) as nanos, opened(file, metadata, "us") as micros:
        for leaf, (name, *_) in enumerate(nanos.reader.column_paths):
            if name not in names or metadata.schema.column(leaf).physical_type != "INT96":
                continue
            for pair in zip(_leaf(nanos, groups, leaf), _leaf(micros, groups, leaf), strict=True):
                fine, coarse = (numbers_of(array.view(pa.int64())) for array in pair)
                if (abs(fine // 1000 - coarse) > 1).any():
                    found["wide"] = name
                if (fine != coarse * 1000).any():  # both sides wrap alike
                    found["fine"] = name
    return Scanned({}, found)
