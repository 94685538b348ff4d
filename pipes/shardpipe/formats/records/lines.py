"""Finding the lines of a file, and the source whose rows they are."""

from __future__ import annotations

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from functools import partial

import numpy as np

from shardpipe.core.block import Block, Columns, Objects
from shardpipe.core.node import stage
from shardpipe.formats.records.spans import MOST_RECORD_BYTES, Records, SpanSource, require_columns
from shardpipe.storage.files import File
from shardpipe.storage.indexes import Scanned
from shardpipe.storage.streams import check_unpacked

_CHUNK_BYTES = 2**19  # stays in the processor's cache between the read and the search
_SOLID = np.array([not bytes([byte]).isspace() for byte in range(256)])
_SHORT_LINE = 256  # bytes; longer ones are quicker to copy one by one


def whole_lines(file: File, nbytes: int, start: int = 0) -> Iterator[tuple[int, memoryview]]:
    """Runs of about so many bytes, each with its offset. The next run overwrites them."""
    buffer = bytearray(nbytes)
    with file.stream(has_lines=True) as stream:
        check_unpacked(file.path, stream.peek())  # type: ignore[attr-defined]
        head = stream.read(3)
        if head.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
            raise ValueError(f"{file.path} is UTF-16; pass encoding='utf-16'")
        at, kept = (3, 0) if head == BOM_UTF8 else (0, len(head))
        if start > at:
            at, kept = stream.seek(start), 0
        buffer[:kept] = head[:kept]
        while True:
            size = kept + stream.readinto(memoryview(buffer)[kept:])  # type: ignore[attr-defined]
            used = buffer.rfind(b"\n", 0, size) + 1
            if size < len(buffer):
                if at <= 3 and not used and b"\r" in buffer[:size][:-1]:
                    raise ValueError(f"{file.path} ends lines with CR alone; save it with LF")
                yield at, memoryview(buffer)[:size]
                return
            yield at, memoryview(buffer)[:used]
            at, kept = at + used, size - used
            if kept >= MOST_RECORD_BYTES:
                raise ValueError(f"{file.path} has a line of over {kept} bytes at byte {at}")
            rest, buffer = buffer[used:], buffer if used else bytearray(2 * size)
            buffer[:kept] = rest


def scan_lines(file: File, *, skip_blanks: bool) -> Scanned:
    """Spans without their line ends. "blanks" has the number of rows before each skipped line."""
    starts, stops, skipped, count = [], [], [], 0
    for at, run in whole_lines(file, _CHUNK_BYTES):
        data = np.frombuffer(run, np.uint8)
        borders = np.append(0, np.flatnonzero(data == ord("\n")) + 1)
        borders = np.append(borders, len(data)) if borders[-1] < len(data) else borders
        low, high = borders[:-1], borders[1:]
        for end in b"\n\r":
            high = high - ((data[high - 1] == end) & (high > low))
        if skip_blanks:
            blank = low == high
            if ((data[low] <= 32) & (data[high - 1] <= 32) & ~blank).any():
                blank = ~np.logical_or.reduceat(_SOLID[data], low)
            low, high = low[~blank], high[~blank]
            skipped.append(np.flatnonzero(blank) + count)
            count += len(blank)
        starts.append(low + at)
        stops.append(high + at)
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
