"""Finding the lines of a file, and the source whose rows they are."""

from __future__ import annotations

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.core import buffers
from shardpipe.core.block import Block, Columns, Ints, Objects
from shardpipe.core.node import stage
from shardpipe.formats.records.spans import MOST_RECORD_BYTES, Records, SpanSource, require_columns
from shardpipe.storage.files import File
from shardpipe.storage.indexes import Scanned
from shardpipe.storage.streams import check_unpacked

_CHUNK_BYTES = 2**19  # stays in the processor's cache between the read and the search
_SOLID = np.array([not bytes([byte]).isspace() for byte in range(256)])
_SHORT_LINE = 256  # bytes; longer ones are quicker to copy one by one


class WholeLines(NamedTuple):
    """A part of a file."""

    at: int
    data: NDArray[np.uint8]
    borders: Ints  # (lines + 1,), from 0 to len(data)

    def stops(self) -> Ints:
        """Where the lines stop, without their ends."""
        starts, stops = self.borders[:-1], self.borders[1:]
        for end in b"\n\r":
            stops = stops - ((self.data[stops - 1] == end) & (stops > starts))
        return stops

    def blanks(self) -> Ints:
        """The numbers of the lines that have only white space."""
        data, starts = self.data, self.borders[:-1]
        if not (spaced := data[starts] <= 32).any():
            return starts[:0]
        blank = starts == (stops := self.stops())
        if (spaced & (data[stops - 1] <= 32) & ~blank).any():
            blank = ~np.logical_or.reduceat(_SOLID[data], starts)
        return np.flatnonzero(blank)


def _line_starts(data: NDArray[np.uint8]) -> Ints:
    """In only two calls of NumPy, each of which lets go of the GIL and then has to wait for it."""
    starts_here = buffers.empty((len(data) + 1,), np.bool_)
    starts_here[0] = True
    np.equal(data, ord("\n"), out=starts_here[1:])
    return np.flatnonzero(starts_here)


def whole_lines(file: File, nbytes: int, start: int = 0) -> Iterator[WholeLines]:
    """Runs of about so many bytes."""
    with file.stream(has_lines=True) as stream:
        check_unpacked(file.path, stream.peek())  # type: ignore[attr-defined]
        head = stream.read(3)
        if head.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
            raise ValueError(f"{file.path} is UTF-16; pass encoding='utf-16'")
        at, rest = (3, b"") if head == BOM_UTF8 else (0, head)
        if start > at:
            at, rest = stream.seek(start), b""
        while True:
            data = buffers.empty((nbytes,), np.uint8)
            data.data[: len(rest)] = rest
            size = len(rest) + stream.readinto(data.data[len(rest) :])  # type: ignore[attr-defined]
            used = int((borders := _line_starts(data[:size]))[-1])
            if size < nbytes:
                break
            yield WholeLines(at, data[:used], borders)
            at, rest = at + used, data[used:].tobytes()
            if len(rest) >= MOST_RECORD_BYTES:
                raise ValueError(f"{file.path} has a line of over {len(rest)} bytes at byte {at}")
            nbytes *= 1 if used else 2
        if at <= 3 and not used and ord("\r") in data[:size][:-1]:
            raise ValueError(f"{file.path} ends lines with CR alone; save it with LF")
        yield WholeLines(at, data[:size], np.append(borders, size) if used < size else borders)


def scan_lines(file: File, *, skip_blanks: bool) -> Scanned:
    """Spans without their line ends. "blanks" has the number of rows before each skipped line."""
    starts, stops, skipped, count = [], [], [], 0
    for run in whole_lines(file, _CHUNK_BYTES):
        blanks = run.blanks() if skip_blanks else np.arange(0)
        starts.append(np.delete(run.borders[:-1], blanks) + run.at)
        stops.append(np.delete(run.stops(), blanks) + run.at)
        skipped.append(blanks + count)
        count += len(run.borders) - 1
    lines = np.concatenate([np.empty(0, np.int64), *skipped])
    blanks = lines - np.arange(len(lines))
    return Scanned(
        {"starts": np.concatenate(starts), "stops": np.concatenate(stops), "blanks": blanks}
    )


def copy_lines(records: Records) -> list[bytes]:
    """Short lines that follow one another are copied together, and split."""
    first, last = records.starts[0] + records.shifts[0], records.stops[-1] + records.shifts[-1]
    if len(records.buffers) == 1 and 0 < last - first < _SHORT_LINE * (len(records) - 1):
        gaps = (records.starts + records.shifts)[1:] - (records.stops + records.shifts)[:-1]
        end = b"\n" if gaps[0] == 1 else b"\r\n"
        if (gaps == len(end)).all():
            lines = records.buffers[0][first:last].split(end)
            if len(lines) == len(records):
                return lines
    return records.data()


@stage
class Lines(SpanSource):
    def where(self, row: int) -> str:
        (number,), (within,) = self.spans.place(np.array([row]))
        skipped = self.spans.index.array(number, "blanks").searchsorted(within, "right")
        return f"{self.spans.files[number].path}, line {within + skipped + 1}"


@stage
class TextSource(Lines):
    reader, kind = "read_text", "text 1"
    scan = staticmethod(partial(scan_lines, skip_blanks=False))

    def __post_init__(self) -> None:
        require_columns(self.columns, ["text"], "read_text")

    def parse(self, records: Records) -> Block:
        return text_block(copy_lines(records), records.nbytes)


def text_block(lines: list[bytes], nbytes: int) -> Block:
    try:
        return Columns({"text": Objects(list(map(bytes.decode, lines)), made_of=nbytes, text=True)})
    except UnicodeDecodeError as error:
        error.add_note("  the file is not UTF-8; pass encoding=")
        raise
