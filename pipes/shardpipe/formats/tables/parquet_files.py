"""Opening a Parquet file, and reading no more of its footer than one row group needs.

A footer is a struct in Thrift's compact protocol. Its field 4 lists the row groups, which in a
large file take more bytes than any one group's data.
"""

from __future__ import annotations

import os
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardpipe.execution.cores import for_each
from shardpipe.formats.tables.base import reading
from shardpipe.storage.files import File
from shardpipe.storage.indexes import Indexes
from shardpipe.storage.streams import Ranges

_GAP_BYTES = 2**13  # between columns, that are fetched to save a request
_SMALL_FOOTER, _KEPT_FOOTER = 2**14, 2**19  # bytes
_LIST, _STRUCT, _ROW_GROUPS = 9, 12, 4
_FIXED_BYTES = {1: 0, 2: 0, 3: 1, 7: 8, 13: 16}  # by type; a field's header holds its bool


@contextmanager
def opened(
    file: File,
    metadata: pq.FileMetaData | None,
    unit: str = "ns",
    read_dictionary: Iterable[int] | None = None,
    chunks: Sequence[tuple[int, int]] = (),
) -> Iterator[pq.ParquetFile]:
    """`unit` is that of INT96 times. A remote file's `chunks` are fetched at once."""
    with reading(file, "Parquet"), ExitStack() as stack:
        source = stack.enter_context(_fetch(file, chunks) if file.remote else pa.OSFile(file.path))
        if not file.remote:
            file.check()
        # A buffer keeps a large column from being read whole. With `pre_buffer`, Arrow's own
        # threads would wait for the store, and abort the process if it ended meanwhile.
        yield pq.ParquetFile(
            source,
            metadata=metadata,
            read_dictionary=read_dictionary,
            pre_buffer=False,
            buffer_size=0 if chunks else 2**20,
            coerce_int96_timestamp_unit=unit,
            page_checksum_verification=True,
        )


def chunks_of(
    metadata: pq.FileMetaData, groups: range, names: Sequence[str]
) -> list[tuple[int, int]]:
    """Where these columns lie in these row groups, with ranges that nearly adjoin made one."""
    paths = (metadata.schema.column(leaf).path for leaf in range(metadata.num_columns))
    stems = tuple(f"{name}." for name in names)
    leaves = [leaf for leaf, path in enumerate(paths) if f"{path}.".startswith(stems)]
    spans: list[tuple[int, int]] = []
    for group in map(metadata.row_group, groups):
        for chunk in map(group.column, leaves):
            start = min(
                filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0
            )
            stop = start + chunk.total_compressed_size
            joins = spans and 0 <= start - spans[-1][1] <= _GAP_BYTES
            spans.append((spans.pop()[0] if joins else start, stop))
    return sorted(spans)


def _fetch(file: File, chunks: Sequence[tuple[int, int]]) -> Ranges:
    held = for_each(lambda span: file.read(*span), chunks, len(chunks) > 1)

    def read(start: int, stop: int) -> Any:
        number = bisect_right(chunks, (start, file.size)) - 1
        if number < 0 or stop > chunks[number][1]:
            return file.read(start, stop)
        return memoryview(held[number])[start - chunks[number][0] : stop - chunks[number][0]]

    return Ranges(read, file.size)


@lru_cache(maxsize=32)
def _slot(file: File, pid: int) -> tuple[threading.Lock, list[pq.FileMetaData]]:
    return threading.Lock(), []


def footer(file: File) -> pq.FileMetaData:
    """Read once, however many threads want it."""
    lock, found = _slot(file, os.getpid())
    with lock:
        if not found:
            with opened(file, None) as parquet:
                found.append(parquet.metadata)
    return found[0]


def split_footer(file: File, size: int) -> dict[str, Any]:
    """The arrays of an index for a footer of this size. "frame" has all of a small one.

    Another has its row groups cut out. "cuts" has the place of the cut and their borders in the
    file, and "groups" has their bytes, unless those are so many that they are best left there.
    """
    data = file.read(start := file.size - 8 - size, file.size - 8)
    at = field = 0
    while size > _SMALL_FOOTER and data[at] >> 4:  # a header with a field's number, less the last
        kind, field, at = data[at] & 15, field + (data[at] >> 4), at + 1
        if field == _ROW_GROUPS:
            count, _, first = _list_header(data, at)
            borders = list(accumulate(range(count), lambda b, _: _skip(data, b), initial=first))
            return {
                "frame": data[:at] + bytes([1 << 4 | _STRUCT]) + data[borders[-1] :],
                "cuts": [at + 1, *(start + border for border in borders)],
                "groups": data[first : borders[-1]] if size <= _KEPT_FOOTER else b"",
            }
        at = _skip(data, at, kind)
    return {"frame": data, "cuts": [], "groups": b""}


def group_footer(index: Indexes, number: int, group: int) -> tuple[pq.FileMetaData, int]:
    """A footer that has this row group of a file, and the group's number in it."""
    file = index.files[number]
    frame, cuts, groups = (index.array(number, name) for name in ("frame", "cuts", "groups"))
    data = frame.tobytes()
    if len(cuts):
        start, stop = cuts[group + 1 : group + 3].tolist()
        own = groups[start - cuts[1] : stop - cuts[1]].tobytes() or file.read(start, stop)
        data, group = data[: cuts[0]] + own + data[cuts[0] :], 0
    with reading(file, "Parquet"):
        return _parse_footer(data), group


@lru_cache(maxsize=32)  # a small one serves all of its file's row groups
def _parse_footer(data: bytes) -> pq.FileMetaData:
    whole = b"PAR1" + data + len(data).to_bytes(4, "little") + b"PAR1"
    return pq.read_metadata(pa.BufferReader(whole))


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
        if data[at - 1] < 128:
            return value, at


def _list_header(data: bytes, at: int) -> tuple[int, int, int]:
    """The number of items, their type, and where they start."""
    count, start = (data[at] >> 4, at + 1) if data[at] < 0xF0 else _varint(data, at + 1)
    return count, data[at] & 15, start


def _skip(data: bytes, at: int, kind: int = _STRUCT) -> int:
    """Where a value ends. Parquet has no maps."""
    if 4 <= kind <= 6:  # integers
        while data[at] > 127:
            at += 1
        return at + 1
    if kind == _STRUCT:
        while header := data[at]:
            at = _skip(data, at + 1 if header >> 4 else _varint(data, at + 1)[1], header & 15)
        return at + 1
    if kind in (_LIST, _LIST + 1):
        count, kind, at = _list_header(data, at)
        for _ in range(count):
            at = _skip(data, at, max(kind, 3))  # a bool in a list is a byte
        return at
    return at + _FIXED_BYTES[kind] if kind in _FIXED_BYTES else sum(_varint(data, at))
