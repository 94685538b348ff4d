"""Bare sketches of the remote text workloads: fetch, decode, shuffle and batch, with no state.

They know each file's layout beforehand, and check nothing.
"""

import io
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from bench.harness import Batches
from bench.workloads.jsonl import BATCH, Rows

SLICE = 512  # rows


def _ahead(make: Callable[[Any], Any], items: Iterable[Any], threads: int, count: int) -> Iterator:
    pool, calls = ThreadPoolExecutor(threads), deque()
    try:
        for item in items:
            calls.append(pool.submit(make, item))
            if len(calls) > count:
                yield calls.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _fetched(url: str, spans: list[tuple], count: int) -> Iterator[tuple[bytes, tuple]]:
    """Each span starts with a file, and a range of its bytes."""
    own = threading.local()

    def get(span: tuple) -> tuple[bytes, tuple]:
        if not vars(own):
            own.connection = HTTPConnection(url.removeprefix("http://"))
        headers = {"Range": f"bytes={span[1]}-{span[2] - 1}"}
        own.connection.request("GET", f"/{os.path.basename(span[0])}", headers=headers)
        return own.connection.getresponse().read(), span

    return _ahead(get, itertools.cycle(spans), count, count)


def lines(url: str, files: list[str]) -> Batches:
    def unpack(found: tuple[bytes, tuple]) -> list[pa.Buffer]:
        # Arrow takes the GIL back less often than the other decompressors.
        stream = pa.CompressedInputStream(pa.BufferReader(found[0]), "zstd")
        return list(iter(lambda: stream.read_buffer(2**22), pa.py_buffer(b"")))

    spans, parse = [(f, 0, os.path.getsize(f)) for f in files], msgspec.json.Decoder().decode_lines
    rest, left = b"", []
    for text in itertools.chain.from_iterable(_ahead(unpack, _fetched(url, spans, 2), 1, 2)):
        window = io.BytesIO(text).readlines()
        window[0] = rest + window[0]
        rest = b"" if window[-1].endswith(b"\n") else window.pop()
        whole = len(window := left + window) // BATCH * BATCH
        window, left = window[:whole], window[whole:]
        window = list(map(window.__getitem__, np.random.permutation(len(window)).tolist()))
        for start in range(0, len(window), 2 * BATCH):
            rows = parse(b"".join(window[start : start + 2 * BATCH]))
            ids, texts = (list(map(itemgetter(name), rows)) for name in ("id", "text"))
            yield from _batches(np.array(ids), texts)


def groups(url: str, files: list[str]) -> Batches:
    def decode(found: tuple[bytes, tuple]) -> pa.Table:
        data, (_, start, stop, footer, group) = found
        # Arrow reads this without the GIL, and must not stray outside the range.
        placed = pa.foreign_buffer(pa.py_buffer(data).address - start, stop, data)
        file = pq.ParquetFile(pa.BufferReader(placed), metadata=footer, pre_buffer=False)
        return file.read_row_group(group, use_threads=False)

    spans = []
    for file, footer in zip(files, map(pq.read_metadata, files), strict=True):
        for group in range(footer.num_row_groups):
            ids, texts = map(footer.row_group(group).column, (0, 1))
            stop = texts.dictionary_page_offset + texts.total_compressed_size
            spans.append((file, ids.dictionary_page_offset, stop, footer, group))
    tables = _ahead(decode, _fetched(url, spans, 32), 1, 24)
    while True:
        (window,) = pa.concat_tables(itertools.islice(tables, 8)).combine_chunks().to_batches()
        order = np.random.permutation(len(window))
        for start in range(0, len(order), SLICE):
            rows = window.take(order[start : start + SLICE])
            yield from _batches(rows["id"].to_numpy().copy(), rows["text"].to_pylist())


def _batches(ids: np.ndarray, texts: list[str]) -> Batches:
    for at in range(0, len(texts), BATCH):
        yield Rows({"id": torch.from_numpy(ids[at : at + BATCH]), "text": texts[at : at + BATCH]})
