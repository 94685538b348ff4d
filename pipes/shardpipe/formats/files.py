"""A source whose rows hold whole files."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shardpipe.core.block import Block, Columns, Ints, Objects
from shardpipe.core.errors import Interrupted, each
from shardpipe.core.faults import store_fault
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import stage
from shardpipe.core.protocols import Positions
from shardpipe.core.source import BlockSource
from shardpipe.formats.records.spans import require_columns
from shardpipe.media.decoders import IMAGE_MAGIC, ImageFile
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

    def read(self, numbers: Ints) -> Block:
        if self.ranges:
            buffers, which = self.ranges.get(numbers)
            return Objects([buffers[i][:] for i in which.tolist()])
        return Objects(each(_contents, [self.files[i] for i in numbers.tolist()]))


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


def _tag(image: bytes | None) -> bytes | None:
    """`decode` knows most by their first bytes. It must refuse a damaged one too."""
    return image if image is None or IMAGE_MAGIC.match(image) else ImageFile(image)


@stage
class FileSource(BlockSource):
    reader: str
    listing: Listing
    columns: tuple[str, ...]
    mains: Ints  # (rows,): the number of the file that each row stands for
    members: Mapping[str, Ints]  # by column, (rows,): the number of a row's file, or -1
    values: Mapping[str, Block]  # whole columns, from names and metadata

    reads_ahead = True

    def __post_init__(self) -> None:
        require_columns(self.columns, [*self.values, *self.members], self.reader)

    def fingerprint(self) -> str:
        return f"{self.reader}({self.listing.fingerprint})"

    def version(self) -> str:
        files = [file if file.remote else file.current() for file in self.listing.files]
        return f"{self.reader} {self.columns} {version_of(files)}"

    def read_version(self) -> str:
        """A read refuses a file that has changed, so there is no need to look at millions."""
        return self.reader

    def files(self) -> Sequence[File]:
        return self.listing.files

    def __len__(self) -> int:
        return len(self.mains)

    def selecting(self, columns: Sequence[Hashable]) -> BlockSource:
        return replace(self, columns=tuple(c for c in self.columns if c in columns) or self.columns)

    @cached_property
    def _file_columns(self) -> list[str]:
        return [name for name in self.columns if name in self.members]

    def _numbers(self, rows: Ints) -> Ints:
        """(rows, columns of files)"""
        numbers = np.array([self.members[name][rows] for name in self._file_columns], np.int64)
        return numbers.reshape(len(self._file_columns), len(rows)).T

    def expect(self, at: Positions) -> None:
        if self.listing.ranges:
            numbers = self._numbers(at.positions.numpy())
            self.listing.ranges.expect(numbers[numbers >= 0])

    def finish(self) -> None:
        if self.listing.ranges:
            self.listing.ranges.finish()

    def read(self, rows: Ints) -> Block:
        numbers = self._numbers(rows)
        try:
            block = fetching(self.listing.read, numbers[numbers >= 0])
        except Interrupted as stop:
            good = int((numbers >= 0).sum(1).cumsum().searchsorted(len(stop.done), "right"))
            done = self._assemble(rows[:good], numbers[:good] >= 0, stop.done)
            raise Interrupted(done, stop.cause) from None
        return self._assemble(rows, numbers >= 0, block)

    def _assemble(self, rows: Ints, present: NDArray[np.bool_], contents: Block) -> Block:
        cells = np.full(present.shape, None)
        cells[present] = np.fromiter(contents.rows(), object, present.sum())
        found = dict(zip(self._file_columns, cells.T.tolist(), strict=True))
        if "image" in found:
            found["image"] = list(map(_tag, found["image"]))
        return Columns(
            {
                name: Objects(found[name]) if name in found else self.values[name].take(rows)
                for name in self.columns
            }
        )

    def origin(self, row: int) -> tuple[str, int]:
        return self.where(row), 0

    def where(self, row: int) -> str:
        return self.listing.files[int(self.mains[row])].path
