"""Opening a Parquet file, and keeping its footer."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache

import pyarrow as pa
import pyarrow.parquet as pq

from shardpipe.formats.tables.base import reading
from shardpipe.storage.files import File


@contextmanager
def opened(
    file: File,
    metadata: pq.FileMetaData | None,
    unit: str = "ns",
    read_dictionary: Iterable[int] | None = None,
) -> Iterator[pq.ParquetFile]:
    """`unit` is that of INT96 times."""
    with reading(file, "Parquet"), ExitStack() as stack:
        source = stack.enter_context(file.open() if file.remote else pa.OSFile(file.path))
        if not file.remote:
            file.check()
        # A buffer keeps a large column from being read whole. A store wants few requests instead.
        yield pq.ParquetFile(
            source,
            metadata=metadata,
            read_dictionary=read_dictionary,
            pre_buffer=file.remote,
            buffer_size=0 if file.remote else 2**20,
            coerce_int96_timestamp_unit=unit,
            page_checksum_verification=True,
        )


@lru_cache(maxsize=128)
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
