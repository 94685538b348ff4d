"""A source with one row for each file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardpipe.core.block import Block, Columns, Ints, Objects
from shardpipe.core.errors import Interrupted, each
from shardpipe.core.faults import store_fault
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import stage
from shardpipe.core.protocols import Positions
from shardpipe.core.source import BlockSource
from shardpipe.formats.records.spans import require_columns
from shardpipe.storage.files import File, fingerprint, version_of
from shardpipe.storage.ranges import RangeCache, fetching


class Listing:
    """The files, whose bytes are read as stored. Copies of the node share one."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = [replace(f, compression=None) if f.compression else f for f in files]
        self.ranges = None
        if any(file.remote for file in files):
            sizes = np.array([file.size for file in files])
            self.ranges = RangeCache(self.files, np.arange(len(files)), np.zeros_like(sizes), sizes)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.files)

    def data(self, numbers: Ints) -> list[bytes]:
        if self.ranges:
            buffers, which = self.ranges.get(numbers)
            return [buffers[i][:] for i in which.tolist()]
        return each(_contents, [self.files[i] for i in numbers.tolist()])


def _contents(file: File) -> bytes:
    """It takes half the system calls of a file object."""
    try:
        descriptor = os.open(file.path, os.O_RDONLY)
        try:
            data, status = os.read(descriptor, file.size + 1), os.fstat(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        store_fault(error)
        raise
    if len(data) == file.size and file.matches(status):
        return data
    with file.open() as handle:  # a call may stop short, as on Linux at 2 GiB
        return handle.read()


@stage
class FileSource(BlockSource):
    listing: Listing
    columns: tuple[str, ...]

    reads_ahead, reader = True, "read_files"

    def __post_init__(self) -> None:
        require_columns(self.columns, ["path", "data"], self.reader)

    def fingerprint(self) -> str:
        return f"{self.reader}({self.listing.fingerprint})"

    def version(self) -> str:
        files = [file if file.remote else file.current() for file in self.listing.files]
        return f"{self.reader} {self.columns} {version_of(files)}"

    def files(self) -> Sequence[File]:
        return self.listing.files

    def __len__(self) -> int:
        return len(self.listing.files)

    def expect(self, at: Positions) -> None:
        if self.listing.ranges and "data" in self.columns:
            self.listing.ranges.expect(at.positions.numpy())

    def finish(self) -> None:
        if self.listing.ranges:
            self.listing.ranges.finish()

    def read(self, rows: Ints) -> Block:
        return fetching(self._read, rows)

    def _read(self, numbers: Ints) -> Block:
        try:
            return self._rows(numbers, self.listing.data(numbers) if "data" in self.columns else [])
        except Interrupted as stop:
            done = self._rows(numbers[: len(stop.done)], stop.done.rows())
            raise Interrupted(done, stop.cause) from None

    def _rows(self, numbers: Ints, data: list[Any]) -> Block:
        columns = {"path": [self.listing.files[i].path for i in numbers.tolist()], "data": data}
        return Columns({name: Objects(columns[name]) for name in self.columns})

    def origin(self, row: int) -> tuple[str, int]:
        return self.listing.files[row].path, 0

    def where(self, row: int) -> str:
        return self.listing.files[row].path
