"""An entry holds what one scan found in one file.

It is a line of JSON and then its arrays, each padded to a multiple of 8 bytes, and a seal. It
travels as compressed pages, each of which has a checksum.
"""

from __future__ import annotations

import io
import json
import mmap
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardpipe.core.block import Ints, offsets_of
from shardpipe.core.lazy import cached_property
from shardpipe.storage.files import File

PAGE = 2**20  # bytes
SEALED_BYTES = 2**16
_FORMAT = 4


class Scanned(NamedTuple):
    arrays: Mapping[str, NDArray[Any] | Sequence[int] | bytes]  # the same names for every file
    info: Any = None  # a little JSON


Scan = Callable[[File], Scanned]


class Brief(NamedTuple):
    """What a start needs of one entry."""

    shapes: list[Any]  # the name, length and width of its first line and of each array
    early: dict[str, NDArray[Any]]
    info: Any


@dataclass(eq=False)
class Summary:
    """The briefs of many files, with no object for each."""

    widths: dict[str, int]
    counts: dict[str, Ints]  # (files,) each
    early: dict[str, NDArray[Any]]  # the files' arrays end to end, as narrow as they can be
    infos: list[Any]  # the different ones
    which: Ints  # (files,): each one's number in `infos`

    @classmethod
    def of(cls, briefs: Sequence[Brief]) -> Summary:
        widths = {name: width for name, _, width in briefs[0].shapes}
        counts = np.array([[count for _, count, _ in brief.shapes] for brief in briefs]).T
        early = {k: np.concatenate([brief.early[k] for brief in briefs]) for k in briefs[0].early}
        texts: dict[str, int] = {}
        which = np.array([texts.setdefault(json.dumps(b.info), len(texts)) for b in briefs])
        infos = list(map(json.loads, texts))
        return cls(widths, dict(zip(widths, counts.copy(), strict=True)), early, infos, which)

    def brief(self, number: int) -> Brief:
        shapes = [[name, int(self.counts[name][number]), w] for name, w in self.widths.items()]
        early = {name: self.part(number, name) for name in self.early}
        return Brief(shapes, early, self.infos[self.which[number]])

    def take(self, numbers: Ints) -> Summary:
        if np.array_equal(numbers, np.arange(len(self.which))):
            return self
        return Summary.of(list(map(self.brief, numbers.tolist())))

    @cached_property
    def firsts(self) -> dict[str, Ints]:
        """Where each file's part of an early array starts."""
        return {name: offsets_of(self.counts[name]) for name in self.early}

    def part(self, number: int, name: str) -> NDArray[Any]:
        return self.early[name][slice(*self.firsts[name][number : number + 2])]

    def file_infos(self) -> list[Any]:
        return list(map(self.infos.__getitem__, self.which.tolist()))

    def entry_sizes(self) -> Ints:
        sizes = (padded(self.counts[name] * width) for name, width in self.widths.items())
        return np.add(sum(sizes), 8)  # type: ignore[no-any-return]

    def dumps(self) -> bytes:
        arrays = {f"early {name}": array for name, array in self.early.items()}
        counts = np.stack(list(self.counts.values()))
        return to_npz([self.widths, self.infos], counts=counts, which=self.which, **arrays)

    @classmethod
    def loads(cls, data: bytes) -> Summary:
        (widths, infos), arrays = from_npz(data)
        counts = dict(zip(widths, arrays.pop("counts"), strict=True))
        which = arrays.pop("which")
        early = {name.removeprefix("early "): array for name, array in arrays.items()}
        return cls(widths, counts, early, infos, which)


class Entries(Protocol):
    """Where the entries of some files are."""

    files: Sequence[File]
    summary: Summary
    parts: int  # the mappings that all the entries take
    remote: bool  # whether `place` waits for a server

    def version(self) -> str:
        """A key for what is cached about the files."""

    def place(
        self, number: int, offset: int, memory: mmap.mmap, start: int, stop: int
    ) -> tuple[int, int]:
        """Map at least the page at this offset of an entry, whose place is `start` to `stop`.

        Returns the span of `memory` that it filled.
        """


def to_npz(facts: Any, /, **arrays: Any) -> bytes:
    text = np.frombuffer(json.dumps(facts).encode(), np.uint8)
    np.savez_compressed(buffer := io.BytesIO(), json=text, **arrays)
    return buffer.getvalue()


def from_npz(data: bytes) -> tuple[Any, dict[str, NDArray[Any]]]:
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        arrays = dict(archive)
    return json.loads(arrays.pop("json").tobytes()), arrays


def padded(size: Any) -> Any:
    return -(-size // 8) * 8


def write_entry(handle: IO[bytes], scanned: Scanned, **facts: Any) -> None:
    arrays = {
        name: np.frombuffer(a, "u1") if isinstance(a, bytes) else np.ascontiguousarray(a, "<i8")
        for name, a in sorted(scanned.arrays.items())
    }
    shapes = [[name, array.size, array.itemsize] for name, array in arrays.items()]
    header = {"format": _FORMAT, "arrays": shapes, "info": scanned.info, **facts}
    line = json.dumps(header).encode() + b"\n"
    for part in np.frombuffer(line, "u1"), *arrays.values():
        handle.write(part.data)
        handle.write(bytes(-handle.tell() % 8))
    handle.write(_seal(handle, line, handle.tell()))


def _seal(handle: IO[bytes], line: bytes, size: int) -> bytes:
    """A checksum of the first line, the size and the end. Reading all would slow every start."""
    start = handle.seek(max(size - SEALED_BYTES, 0))
    return zlib.crc32(line + size.to_bytes(8) + handle.read(size - start)).to_bytes(8)


def read_entry(handle: IO[bytes], early: Sequence[str]) -> tuple[dict[str, Any], Brief] | None:
    """Its first line and its brief, if it is whole."""
    handle.seek(0)
    line, size = handle.readline(), handle.seek(0, os.SEEK_END)
    whole = size > 8 and _seal(handle, line, size - 8) == handle.read()
    if not whole or (header := json.loads(line))["format"] != _FORMAT:
        return None
    shapes: list[Any] = [["", len(line), 1], *header["arrays"]]
    arrays, at = {}, 0
    for name, count, width in shapes:
        if name in early:
            handle.seek(at)
            array = np.frombuffer(handle.read(count * width), "<i8")
            arrays[name] = array.astype(np.min_scalar_type(~int(abs(array).max(initial=0))))
        at += padded(count * width)
    return header, Brief(shapes, arrays, header["info"])


def compress_pages(handle: IO[bytes]) -> Iterator[bytes]:
    """Offsets rise by little, so the differences have bytes that are mostly zero."""
    handle.seek(0)
    while page := handle.read(PAGE):
        steps = np.diff(np.frombuffer(page, "<i8"), prepend=0)
        yield zlib.compress(steps.view(np.uint8).reshape(-1, 8).T.tobytes(), 3)


def expand_pages(data: bytes, target: IO[bytes]) -> list[int]:
    """Write the pages that lie end to end in `data`, and return their compressed sizes."""
    sizes: list[int] = []
    at = 0
    while at < len(data):
        reader, part = zlib.decompressobj(), memoryview(data)[at : at + 2 * PAGE]
        planes = np.frombuffer(reader.decompress(part, PAGE + 1), np.uint8)
        if not reader.eof or len(planes) % 8:
            raise zlib.error("a page is cut short")
        target.write(planes.reshape(8, -1).T.copy().view("<i8").cumsum().data)
        sizes.append(len(part) - len(reader.unused_data))
        at += sizes[-1]
    return sizes
