"""Megatron's documents: tokens end to end in a `.bin` file, and their borders in an `.idx`."""

from __future__ import annotations

import glob
import posixpath
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from shardpipe.core.block import Block, Columns, Ints, Ragged, offsets_of
from shardpipe.core.blocks.views import Store, Views
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import stage
from shardpipe.execution.cores import for_each
from shardpipe.formats.memory import block_of
from shardpipe.formats.records.spans import Records, SpanSource
from shardpipe.storage import cache
from shardpipe.storage.files import File
from shardpipe.storage.indexes import Scanned
from shardpipe.storage.mapped import map_file
from shardpipe.storage.paths import Options, Paths, entries, find_files, suffixed

HEADER = struct.Struct("<9sQBQQ")
MAGIC = b"MMIDIDX\0\0"
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats
_PIECE = 2**20  # sequences or documents
_FETCHED_BYTES = 2**25


@stage
class MegatronSource(SpanSource):
    """Tokens stay as narrow as the files have them."""

    lends: bool = False

    reader, kind = "read_megatron", "megatron 2"

    @staticmethod
    def scan(file: File) -> Scanned:
        """The .idx may be larger than memory, so it is worked through a piece at a time."""
        index = partner(file, ".idx")
        dtype, lengths, starts, documents = _read_index(index)
        size = 0
        for first in range(0, len(lengths), _PIECE):
            own = lengths[first : first + _PIECE]
            bounds = size + offsets_of(own) * np.dtype(dtype).itemsize
            if (wrong := (starts[first : first + _PIECE] != bounds[:-1]) | (own < 0)).any():
                number = first + wrong.argmax()
                raise ValueError(f"{index.path} is damaged: sequence {number} is out of place")
            size = int(bounds[-1])
        if size != file.size:
            raise ValueError(
                f"{file.path} has {file.size} bytes, but {index.path} describes {size}; "
                "it is cut short, or they are no pair"
            )
        marked = len(documents) > 1 or documents.any()  # some writers mark no documents
        if marked and (documents[0] or documents[-1] != len(lengths)):
            raise ValueError(f"{index.path} is damaged: its documents do not cover its sequences")
        count, empty = len(documents) if marked else len(lengths) + 1, False
        with cache.scratch() as handle:
            for first in range(0, count, _PIECE):
                stop = min(first + _PIECE + 1, count)
                own = documents[first:stop] if marked else np.arange(first, stop)
                if (wrong := np.diff(own) < 0).any():
                    number = first + wrong.argmax()
                    problem = f"document {number} ends before it starts"
                    raise ValueError(f"{index.path} is damaged: {problem}")
                borders, inside = np.full(len(own), size), own < len(lengths)
                borders[inside] = starts[own[inside]]
                empty |= not np.diff(borders).all()
                handle.write(borders[:_PIECE].data)
            handle.flush()
            borders = np.frombuffer(map_file(handle, 8 * count), np.int64)
        return Scanned({"starts": borders[:-1], "stops": borders[1:]}, [dtype, empty])

    @cached_property
    def _widths(self) -> Ints:
        summary = self.spans.index.summary
        return np.array([np.dtype(dtype).itemsize for dtype, _ in summary.infos])[summary.which]

    @cached_property
    def _kinds(self) -> set[np.dtype[Any]]:
        return {np.dtype(dtype) for dtype, _ in self.spans.index.summary.infos}

    def lengths(self, column: str) -> Ints | None:
        return self.lengths_at(column, np.arange(len(self)))

    def lengths_at(self, column: str, rows: Ints) -> Ints | None:
        if column != "input_ids":
            return None
        numbers, rows = self.spans.place(rows)
        # Documents adjoin, so one array tells, and scattered rows touch half as many pages.
        before = np.maximum(rows - 1, 0)
        starts, stops = (self.spans.index.gather("stops", numbers, n) for n in (before, rows))
        return (stops - starts * (rows > 0)) // self._widths[numbers]  # type: ignore[no-any-return]

    def block_totals(self, column: str) -> Ints | None:
        blocks, infos = self.spans.ranges, self.spans.index.summary.infos
        if column != "input_ids" or not blocks or any(empty for _, empty in infos):
            return None
        return (blocks.stops - blocks.starts) // self._widths[blocks.numbers]

    def lending(self, columns: Sequence[str]) -> MegatronSource:
        return replace(self, lends=len(self._kinds) == 1)

    def parse(self, records: Records) -> Block:
        dtype = np.result_type(*self._kinds)
        if self.lends:
            width, lows = dtype.itemsize, records.starts + records.shifts
            stores = [Store.of(np.frombuffer(b, dtype, len(b) // width)) for b in records.buffers]
            if records.mapped:
                records.mapped.approach(lows, records.stops + records.shifts)
            counts = (records.stops - records.starts) // width
            return Columns({"input_ids": Views(stores, records.which, lows // width, counts)})
        if len(self._kinds) == 1:
            tokens = np.frombuffer(bytearray().join(records.data()), dtype)
        else:
            own = (self.spans.index.info[number][0] for number in records.numbers.tolist())
            tokens = np.concatenate(list(map(np.frombuffer, records.data(), own)), dtype=dtype)
        offsets = offsets_of((records.stops - records.starts) // self._widths[records.numbers])
        return Columns({"input_ids": Ragged(block_of(tokens), offsets, stacked=True)})


def _read_index(file: File) -> tuple[str, Ints, Ints, Ints]:
    """The tokens' dtype, each sequence's length and first byte, and each document's sequence."""
    with cache.scratch() if file.remote else file.open() as handle:
        for start in range(0, file.size * file.remote, _FETCHED_BYTES):
            handle.write(file.read(start, start + _FETCHED_BYTES))
        handle.flush()
        data = map_file(handle, file.size)
    if len(data) < HEADER.size or data[: len(MAGIC)] != MAGIC:
        raise ValueError(f"{file.path} is cut short or no Megatron index: it starts {data[:9]!r}")
    _, version, code, sequences, documents = HEADER.unpack_from(data)
    if version != 1 or code not in DTYPES:
        raise ValueError(
            f"{file.path} has version {version} and dtype code {code}; "
            "only version 1 with integer tokens can be read"
        )
    size = HEADER.size + 12 * sequences + 8 * documents
    if len(data) not in (size, size + sequences):  # multimodal data adds a byte for each
        raise ValueError(
            f"{file.path} has {len(data)} bytes, but its header describes {size}; "
            "it is cut short or damaged"
        )
    lengths: Any = np.frombuffer(data, "<i4", sequences, HEADER.size)
    rest = np.frombuffer(data, "<i8", sequences + documents, HEADER.size + 4 * sequences)
    return DTYPES[code], lengths, rest[:sequences], rest[sequences:]


def stated_dtype(tokens: File) -> np.dtype[Any] | None:
    """That of the index beside this file, if it has one."""
    with suppress(FileNotFoundError, struct.error):
        magic, _, code, *_ = HEADER.unpack(partner(tokens, ".idx").read(0, HEADER.size))
        if magic == MAGIC and code in DTYPES:
            return np.dtype(DTYPES[code])
    return None


def partner(file: File, suffix: str) -> File:
    """The other file of a pair."""
    return file.sibling(posixpath.splitext(posixpath.basename(file.path))[0] + suffix)


def megatron_files(paths: Paths, options: Options) -> list[File]:
    """The `.bin` files of prefixes, folders or patterns, or of either file of a pair."""
    found: list[File] = []
    for entry in entries(paths):
        try:
            files = find_files(suffixed(entry, ".bin"), (".bin",), options)
            if glob.has_magic(entry):  # which would pass over a pair that has lost its .bin
                files += find_files(suffixed(entry, ".idx"), (".idx",), options)
        except FileNotFoundError:
            files = find_files(entry, (".bin", ".idx"), options)
        found += {posixpath.splitext(file.path)[0]: file for file in files}.values()
    return for_each(_tokens_of, found)


def _tokens_of(file: File) -> File:
    if not file.path.endswith((".bin", ".idx")):
        raise ValueError(f"{file.path} is no .bin or .idx file; pass the prefix of such a pair")
    tokens, index = (file if file.path.endswith(s) else partner(file, s) for s in (".bin", ".idx"))
    # What is cached about the tokens comes from their index, and must go when that changes.
    return replace(tokens, version=f"{tokens.version}|{index.size} {index.version}")
