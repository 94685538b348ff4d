"""Where the items of a JSON array or object lie. A scan follows brackets, and parses no value."""

from __future__ import annotations

import json
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.core.block import Ints
from shardpipe.formats.records.spans import MOST_RECORD_BYTES
from shardpipe.storage.files import File

_CHUNK_BYTES = 2**18  # stays in the processor's cache between the searches
_QUOTE, _COMMA, _COLON, _BACKSLASH = b'",:\\'
_OPEN, _CLOSE = b"{}"  # square brackets differ from these in one bit


class Marks(NamedTuple):
    """Brackets, commas and colons outside strings."""

    places: Ints
    signs: NDArray[np.uint8]
    depths: Ints  # of the array or object that each belongs to, from 1

    def where(self, which: NDArray[np.bool_] | slice) -> Marks:
        return Marks(*(each[which] for each in self))  # type: ignore[arg-type]


def _find_marks(data: bytes, depth: int, colons: bool) -> Marks:
    """`data` starts outside a string, inside `depth` brackets."""
    array = np.frombuffer(data, np.uint8)
    curly = array | 32
    found = (array == _QUOTE) | (array == _COMMA) | (curly == _OPEN) | (curly == _CLOSE)
    places = np.flatnonzero(found | (array == _COLON) if colons else found)
    quotes = array[places] == _QUOTE
    escaped = quotes & (array.take(places - 1, mode="clip") == _BACKSLASH)
    if (array[places[escaped & (places > 1)] - 2] == _BACKSLASH).any():  # seldom, and slow
        return _find_marks(data.replace(b"\\\\", b"__"), depth, colons)
    places = places[~(np.logical_xor.accumulate(quotes & ~escaped) | quotes)]
    signs = array[places]
    opens, closes = signs | 32 == _OPEN, signs | 32 == _CLOSE
    return Marks(places, signs, np.cumsum(opens.view(np.int8) - closes) + depth + closes)


def _chunks(file: File, colons: bool) -> Iterator[tuple[int, bytes, Marks]]:
    """Each one's offset, bytes and marks. A chunk starts right after the last mark before it."""
    with file.stream(has_lines=True) as stream:
        data, at, depth = stream.read(3), 0, 0
        data = b"   " if data == BOM_UTF8 else data
        while len(data) < MOST_RECORD_BYTES:
            data += (more := stream.read(max(_CHUNK_BYTES, len(data))))
            if len((marks := _find_marks(data, depth, colons)).places):
                if len(stray := marks.places[marks.depths < 1]):
                    at, data = at + stray[0], data[stray[0] :]
                    break
                yield at, data, marks
                used = int(marks.places[-1]) + 1
                depth = int(marks.depths[-1]) - (int(marks.signs[-1]) | 32 == _CLOSE)
                at, data = at + used, data[used:]
            if not more:
                if not depth and not data.strip():
                    return
                break
    raise ValueError(
        f"{file.path} is cut short, damaged or no JSON: its brackets and quotes do not pair up, "
        f"by byte {at}, at {data[:40]!r}"
    )


@dataclass(frozen=True)
class Outline:
    """A file's marks down to the depth of the rows, which lie under the keys in `field`."""

    path: str
    field: tuple[str, ...]
    marks: Marks
    keys: dict[int, bytes]  # before each colon, by its place
    ends: dict[int, int]  # of what is not blank before each closing bracket, by its place

    @staticmethod
    def of(file: File, field: tuple[str, ...], several: bool) -> Outline | None:
        """None as soon as a second outermost value begins, unless there may be `several`."""
        parts, keys, ends, values = [], {}, {}, 0
        for at, data, marks in _chunks(file, bool(field)):
            values += int(np.count_nonzero((marks.depths == 1) & (marks.signs | 32 == _OPEN)))
            if values > 1 and not several:
                return None
            colons = marks.signs == _COLON
            kept = marks.depths + colons <= len(field) + 1
            parts.append(marks._replace(places=marks.places + at).where(kept))
            for i in np.flatnonzero(kept & (colons | (marks.signs | 32 == _CLOSE))).tolist():
                start, stop = int(marks.places[i - 1]) + 1 if i else 0, int(marks.places[i])
                if colons[i]:
                    keys[at + stop] = data[start:stop]
                else:
                    ends[at + stop] = at + start + len(data[start:stop].rstrip())
        if not parts:
            raise ValueError(f"{file.path} holds no JSON array or object")
        marks = Marks(*map(np.concatenate, zip(*parts, strict=True)))
        return Outline(file.path, field, marks, keys, ends)

    def values(self) -> tuple[Ints, Ints]:
        """The starts and stops of the outermost values, with whatever lies between them."""
        marks = self.marks
        stops = marks.places[(marks.depths == 1) & (marks.signs | 32 == _CLOSE)] + 1
        return np.append(0, stops[:-1]), stops

    def holder(self) -> Marks:
        """The brackets and commas of the array or object under `field`."""
        marks = self.marks
        for depth, name in enumerate(self.field, 1):
            colons = np.flatnonzero((marks.depths == depth) & (marks.signs == _COLON))
            found = {self._key(int(marks.places[i])): i for i in colons.tolist()}
            if name not in found:
                raise ValueError(f"{self.path} has no field {name!r}; it has {[*found][:20]}")
            marks = marks.where(slice(found[name] + 1, None))
            marks = marks.where(slice(int((marks.depths == depth).argmax())))
            if not len(marks.places):
                raise ValueError(f"field {name!r} of {self.path} is no array or object")
        if marks.signs[-1] != marks.signs[0] + 2:
            raise ValueError(f"{self.path} has the wrong bracket at byte {marks.places[-1]}")
        return marks

    def items(self, holder: Marks) -> tuple[Ints, Ints]:
        """Their starts and stops. A comma may follow the last."""
        starts, stops = holder.places[:-1] + 1, holder.places[1:]
        count = len(starts) - (self.ends[int(stops[-1])] == starts[-1])
        return starts[:count], stops[:count]

    def _key(self, colon: int) -> str:
        try:
            return str(json.loads(self.keys[colon]))
        except ValueError:
            text = self.keys[colon].strip()[:40]
            raise ValueError(f"{self.path} has the bad key {text!r} before byte {colon}") from None
