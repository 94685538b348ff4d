"""Sources with a row on each line: plain text and JSON Lines."""

from __future__ import annotations

import json
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice, repeat
from typing import Any, TypedDict, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardpipe.core.block import Block, Columns, Ints, Objects
from shardpipe.core.node import stage
from shardpipe.formats.hive import Folders, folder_values
from shardpipe.formats.line_ends import open_lines
from shardpipe.formats.records.spans import MOST_RECORD_BYTES, Records, SpanSource, require_columns
from shardpipe.storage.files import File
from shardpipe.storage.indexes import Scanned
from shardpipe.storage.paths import named
from shardpipe.storage.streams import check_unpacked

_CHUNK_BYTES = 2**19  # stays in the processor's cache between the read and the search
_SEARCHED_LINES = 100_000
_SOLID = np.array([not bytes([byte]).isspace() for byte in range(256)])
_SHORT_LINE = 256  # bytes; longer ones are quicker to copy one by one


def _lines(file: File) -> Iterator[tuple[int, NDArray[np.uint8], Ints]]:
    """Runs of whole lines: where each run starts, its bytes, and the borders of lines in it."""
    buffer = np.empty(_CHUNK_BYTES, np.uint8)
    with open_lines(file) as stream:
        check_unpacked(file.path, stream.peek())  # type: ignore[attr-defined]
        head = stream.read(3)
        if head.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
            raise ValueError(f"{file.path} is UTF-16; save it as UTF-8")
        at, kept = (3, 0) if head == BOM_UTF8 else (0, len(head))
        buffer[:kept] = list(head[:kept])
        while True:
            size = kept + stream.readinto(buffer[kept:])  # type: ignore[attr-defined]
            borders = np.append(0, np.flatnonzero(buffer[:size] == ord("\n")) + 1)
            if size < len(buffer):
                if at <= 3 and len(borders) == 1 and ord("\r") in buffer[:size][:-1]:
                    raise ValueError(f"{file.path} ends lines with CR alone; save it with LF")
                yield (
                    at,
                    buffer,
                    np.append(borders, size) if borders[-1] < size else borders,
                )
                return
            yield at, buffer, borders
            used = int(borders[-1])
            at, kept = at + used, size - used
            if kept >= MOST_RECORD_BYTES:
                raise ValueError(f"{file.path} has a line of over {kept} bytes at byte {at}")
            rest, buffer = buffer[used:], buffer if used else np.empty(2 * size, np.uint8)
            buffer[:kept] = rest


def _scan(file: File, *, skip_blanks: bool) -> Scanned:
    """Spans without their line ends. "blanks" has the number of rows before each skipped line."""
    starts, stops, skipped, count = [], [], [], 0
    head: list[bytes] = []
    for at, data, borders in _lines(file):
        low, high = borders[:-1], borders[1:]
        for end in b"\n\r":
            high = high - ((data[high - 1] == end) & (high > low))
        if skip_blanks:
            blank = low == high
            if ((data[low] <= 32) & (data[high - 1] <= 32) & ~blank).any():
                blank = ~np.logical_or.reduceat(_SOLID[data[: borders[-1]]], low)
            skipped.append(np.flatnonzero(blank) + count)
            count += len(low)
            low, high = low[~blank], high[~blank]
            head += (data[low[i] : high[i]].tobytes() for i in range(min(3 - len(head), len(low))))
        starts.append(low + at)
        stops.append(high + at)
    if head:
        _check_json_lines(file, head)
    lines = np.concatenate([np.empty(0, np.int64), *skipped])
    blanks = lines - np.arange(len(lines))
    return Scanned(
        {"starts": np.concatenate(starts), "stops": np.concatenate(stops), "blanks": blanks}
    )


def _check_json_lines(file: File, head: list[bytes]) -> None:
    """Raise if these first lines are plain JSON. A damaged line is left to fail at its row."""
    lines = [line.decode(errors="replace").strip() for line in head]
    try:
        reached = json.JSONDecoder().raw_decode("\n".join(lines))[1]
    except (ValueError, RecursionError) as error:
        reached = getattr(error, "pos", 0)
    if reached > len(lines[0]) + 1:
        cause = "is indented JSON, with a value that spans lines"
    elif len(lines) == 1 and lines[0][:1] == "[" and file.plain_path.lower().endswith(".json"):
        cause = "is one JSON array"
    else:
        return
    raise ValueError(
        f"{file.path} {cause}, not JSON Lines; "
        "put each item on its own line, or use from_sequence(json.load(...))"
    )


def _parse_lines(records: Records, parse: Callable[[bytes], Any]) -> list[Any]:
    """Short lines that follow one another are copied together, and split."""
    first, last = records.starts[0] + records.shifts[0], records.stops[-1] + records.shifts[-1]
    if len(records.buffers) == 1 and 0 < last - first < _SHORT_LINE * (len(records) - 1):
        gaps = (records.starts + records.shifts)[1:] - (records.stops + records.shifts)[:-1]
        end = b"\n" if gaps[0] == 1 else b"\r\n"
        if (gaps == len(end)).all():
            lines = records.buffers[0][first:last].split(end)
            if len(lines) == len(records):
                return list(map(parse, lines))
    return records.parsed(parse)


@stage
class _Lines(SpanSource):
    def where(self, row: int) -> str:
        (number,), (within,) = self.spans.place(np.array([row]))
        skipped = self.spans.index.array(number, "blanks").searchsorted(within, "right")
        return f"{self.spans.files[number].path}, line {within + skipped + 1}"


@stage
class TextSource(_Lines):
    reader, kind = "read_text", "text 1"
    scan = staticmethod(partial(_scan, skip_blanks=False))

    def __post_init__(self) -> None:
        require_columns(self.columns, ["text"], "read_text")

    def parse(self, records: Records) -> Block:
        try:
            lines = _parse_lines(records, bytes.decode)
        except UnicodeDecodeError as error:
            error.add_note("  the file must be UTF-8")
            raise
        return Columns({"text": Objects(lines, made_of=records.nbytes, text=True)})


@stage
class JsonlSource(_Lines):
    folders: tuple[Folders, ...] = ()  # for each file, if any has some

    reader, kind = "read_jsonl", "jsonl 2"
    scan = staticmethod(partial(_scan, skip_blanks=True))

    def version(self) -> str:
        return f"{super().version()}{self.folders or ''}"

    def slice_bytes(self) -> int:
        return 2**20  # parsed rows are visited again, and should still be in the core's cache

    def checked(self, given: Sequence[str]) -> JsonlSource:
        """`given` has the paths as the user spelled them."""
        files, counts = self.spans.files, self.spans.index.counts("starts").tolist()
        single = [
            f for f, n in zip(files, counts, strict=True) if n == 1 and f.path.endswith(".json")
        ]
        beside = single and any(file.plain_path.endswith((".jsonl", ".ndjson")) for file in files)
        if beside and not any(name.endswith(".json") for name in named(given)):
            raise ValueError(
                f"{single[0].path} is one JSON value, and may describe the JSON Lines beside "
                'it; choose with a pattern such as "*.jsonl", or name it in a list'
            )
        folders, _ = folder_values(files, given)
        if self.columns:
            folders = [{k: own[k] for k in own if k in self.columns} for own in folders]
        # A row may lack a column, but a name that no early row has is taken for a slip.
        if self.columns and len(self):
            seen = dict.fromkeys(key for own in folders for key in own)
            with closing(_first_lines(self.spans.files)) as lines:
                for line in islice(lines, _SEARCHED_LINES):
                    with suppress(ValueError, TypeError):  # raised when the row is due
                        seen |= dict.fromkeys({**_value(line)})
                    if seen.keys() >= {*self.columns}:
                        break
            require_columns(self.columns, seen, f"the data, up to line {_SEARCHED_LINES},")
        return replace(self, folders=tuple(folders)) if any(folders) else self

    def parse(self, records: Records) -> Block:
        names = self.columns
        try:
            rows = _parse_lines(records, _decoder(names))
        except (ValueError, RecursionError):
            rows = records.parsed(partial(_value, names=names))
        if self.folders:
            rows = list(map(self._add, rows, records.numbers.tolist()))
        if not names:
            return Objects(rows, made_of=records.nbytes)
        return Columns({k: Objects(list(map(dict.get, rows, repeat(k)))) for k in names})

    def _add(self, row: Any, number: int) -> Any:
        """The row with the values of its file's folders, where it has none of its own."""
        if not (own := self.folders[number]):
            return row
        if not isinstance(row, dict):
            raise ValueError(
                f"the folders give the columns {[*own]}, which need an object on each line, got "
                f"{row!r:.60}; read each folder by its own path, and concat()"
            )
        for key, value in own.items():
            row.setdefault(key, value)
        return row


def _first_lines(files: Sequence[File]) -> Generator[bytes, None, None]:
    for file in files:
        with file.stream() as stream:
            yield from stream


@lru_cache(maxsize=64)
def _decoder(names: tuple[str, ...] | None) -> Callable[[bytes], Any]:
    """Given names, it passes over the other keys' values without building them."""
    row: Any = dict if names else Any
    if names and "".join(names).isascii():  # msgspec finds no other key of a TypedDict
        row = cast(Any, TypedDict)("Row", dict.fromkeys(names, Any), total=False)
    return msgspec.json.Decoder(row).decode


def _value(line: bytes, names: tuple[str, ...] | None = None) -> Any:
    with suppress(ValueError):
        return _decoder(names)(line)
    try:  # Python writes more than JSON allows: NaN, Infinity and lone surrogates
        row = json.loads(line.decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 30, 0) : error.pos + 30]
        raise ValueError(
            f"bad JSON at column {error.pos + 1}, in {near!r}: {error.msg}; "
            "each line must hold one whole value"
        ) from None
    if names and not isinstance(row, dict):
        raise ValueError(f"columns= needs an object on each line, got {row!r:.60}")
    return row
