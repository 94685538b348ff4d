"""WebDataset shards: tar files whose members make one sample if they share a key."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np

from shardpipe.block import Block, Columns, Ints, Objects, offsets_of, spans
from shardpipe.node import stage
from shardpipe.sources.spans import ReadSpans, Records, require_columns
from shardpipe.storage.indexes import Scanned
from shardpipe.storage.mapped import map_file
from shardpipe.storage.paths import File

_BLOCK = 512
_END = bytes(_BLOCK)
_FILES = frozenset(b"0\x007")  # types of member
_HARD_LINK, _SOFT_LINK, _SPARSE, _PAX, _LONG_NAME, _LONG_LINK = b"12SxLK"
_EXTENSIONS = frozenset([_PAX, _LONG_NAME, _LONG_LINK])
_BODILESS = frozenset(b"123456")
_MOST_EXTENSION_BYTES = 2**20
_CHECKED_AT_ONCE = 4096
_NEXT = np.array([[0], [1]])
# Not in a top-level __folder__, not hidden, and with a dot after the last slash.
_MEMBER = re.compile(rb"(?!(?:\./)?__(?:MACOSX|[^/\0]*__)/)((?:[^/\0]*+/)*+[^/.\0]++)\.([^/\0]*+)")
_MEMBERS = re.compile(rb"%s\0|[^\0]*+\0" % _MEMBER.pattern)
_PAX_RECORD = re.compile(rb"0{0,20}([1-9]\d{0,6}) ([^=]+)=")


@contextmanager
def _opened(file: File) -> Iterator[Callable[[slice], bytes]]:
    """A function that gives slices of the contents, which must be asked for in order."""
    with file.open() if file.mappable else file.stream() as stream:

        def read(span: slice) -> bytes:
            stream.seek(span.start)
            return stream.read(span.stop - span.start)

        yield map_file(stream, file.size).__getitem__ if file.mappable else read


def _members(file: File) -> tuple[list[bytes], list[int], list[int]]:
    """The names, starts and stops of the files inside. `tarfile` is many times slower."""
    at, extended = 0, dict[bytes, bytes]()
    headers: dict[int, bytes] = {}  # not yet checked
    names: list[bytes] = []
    starts: list[int] = []
    stops: list[int] = []
    seen: dict[bytes, int] = {}  # filled only when a link needs it

    def damaged(place: int, problem: str = "is no tar file, or is damaged") -> ValueError:
        _check_sums(file, headers)  # an earlier fault may have led here
        return ValueError(f"{file.path} {problem} at byte {place}")

    with _opened(file) as read:
        while True:
            header = read(slice(at, start := at + _BLOCK))
            if header == _END:
                # Archives joined by `cat` go on after their end marks.
                while header == _END:
                    at += _BLOCK
                    header = read(slice(at, at + _BLOCK))
                if not header.strip(b"\0"):
                    break
                start = at + _BLOCK
            if len(header) < _BLOCK:
                raise damaged(max(headers, default=0), "is cut short in or after the member")
            if len(headers) == _CHECKED_AT_ONCE:
                _check_sums(file, headers)
                headers.clear()
                if file.watch and file.mappable:
                    file.watch(at)
            headers[at], kind = header, header[156]
            try:
                if extended and b"size" in extended:
                    size = int(extended[b"size"])
                elif header[124] == 0x80:
                    size = int.from_bytes(header[125:136])
                else:
                    size = int(header[124:136].rstrip(b"\0 ") or b"0", 8)
            except ValueError:
                raise damaged(at) from None
            if not 0 <= size < 2**60:
                raise damaged(at)
            at = start if kind in _BODILESS else start + -(-size // _BLOCK) * _BLOCK

            if kind in _EXTENSIONS:
                if size > _MOST_EXTENSION_BYTES:
                    raise damaged(start - _BLOCK, "has a header of over 1 MiB")
                if (fields := _extension(kind, read(slice(start, start + size)))) is None:
                    raise damaged(start, "is cut short or damaged in the long header")
                extended |= fields
                continue
            name = header[:100].partition(b"\0")[0]
            if header[345] and header[257:263] == b"ustar\0":
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            if extended:
                name = extended.get(b"path", name)
                kind = _SPARSE if any(k.startswith(b"GNU.sparse") for k in extended) else kind
            stop = start + size
            if kind not in _FILES:
                if kind not in (_HARD_LINK, _SOFT_LINK, _SPARSE) or not _MEMBER.fullmatch(name):
                    extended = {}
                    continue
                seen |= {names[i]: i for i in range(len(seen), len(names))}
                target = extended.get(b"linkpath", header[157:257].partition(b"\0")[0])
                if kind != _HARD_LINK or target not in seen:
                    what = "a sparse file" if kind == _SPARSE else "a link"
                    raise ValueError(
                        f"{file.path} has {os.fsdecode(name)} as {what}; "
                        "make the archive with tar --dereference, and without --sparse"
                    )
                start, stop = starts[seen[target]], stops[seen[target]]
            names.append(name)
            starts.append(start)
            stops.append(stop)
            if extended:
                extended = {}
    _check_sums(file, headers)
    return names, starts, stops


def _extension(kind: int, body: bytes) -> dict[bytes, bytes] | None:
    """None if it is malformed. No checksum covers it, and a spoilt name would drop its member."""
    fields, at, body = {}, 0, body.rstrip(b"\0")
    if kind != _PAX:
        fields, at = {b"path" if kind == _LONG_NAME else b"linkpath": body}, len(body)
    while match := _PAX_RECORD.match(body, at):
        at += int(match[1])
        if body[at - 1 : at] != b"\n":
            return None
        fields[match[2]] = body[match.end() : at - 1]
    return fields if at == len(body) and b"\0" not in fields.get(b"path", b"") else None


def _check_sums(file: File, headers: dict[int, bytes]) -> None:
    data = np.frombuffer(b"".join(headers.values()), np.uint8).reshape(-1, _BLOCK)
    field = data[:, 148:156].astype(np.int64)  # octal digits, which count as spaces in the sum
    sums = data.sum(1, np.uint32) - field.sum(1) + 8 * ord(" ")
    stated = np.zeros(len(data), np.int64)
    for digit in (field - ord("0")).T:
        stated = np.where((digit >= 0) & (digit < 8), stated * 8 + digit, stated)
    if len(wrong := np.flatnonzero(sums != stated)):
        place = list(headers)[wrong[0]]
        raise ValueError(f"{file.path} is no tar file, or is damaged at byte {place}")


def _numbered(items: list[bytes]) -> tuple[list[bytes], Ints]:
    """The different items in order of appearance, and each item's number among them."""
    numbers = dict(zip(dict.fromkeys(items), count()))
    return list(numbers), np.fromiter(map(numbers.__getitem__, items), np.int64, len(items))


@stage
class ReadTar(ReadSpans):
    reader, kind = "read_tar", "tar 1"

    @staticmethod
    def scan(file: File) -> Scanned:
        """Sample i has the members from `members[i]` to `members[i + 1]`."""
        names, starts, stops = _members(file)
        # One search of all the names gives the key and the field of each, None if it has none.
        parts = _MEMBERS.split(b"".join([name + b"\0" for name in names]))
        kept = np.array([key is not None for key in parts[1::3]], bool)
        keys, samples = _numbered([key for key in parts[1::3] if key])
        fields, codes = _numbered([field.lower() for field in parts[2::3] if field is not None])
        pairs, counts = np.unique(samples * len(fields) + codes, return_counts=True)
        if len(pairs) < len(samples):
            sample, field = divmod(int(pairs[counts.argmax()]), len(fields))
            name = os.fsdecode(keys[sample] + b"." + fields[field])
            raise ValueError(f"{file.path} has two members for {name}")
        order = samples.argsort(kind="stable")
        lows, highs = np.array([starts, stops], np.int64)[:, kept][:, order]
        members = offsets_of(np.bincount(samples))
        arrays = {
            "starts": np.minimum.reduceat(lows, members[:-1]),
            "stops": np.maximum.reduceat(highs, members[:-1]),
            "members": members,
            "fields": codes[order],
            "lows": lows,
            "highs": highs,
            "key_offsets": offsets_of(np.array([len(key) + 1 for key in keys], np.int64)),
        }
        text = b"".join(key + b"\0" for key in keys)
        return Scanned({**arrays, "keys": text}, [_text(field) for field in fields])

    @property
    def slice_bytes(self) -> int:
        return 2**22  # finding the members costs the same for few samples as for many

    def __post_init__(self) -> None:
        if self.columns and self.spans.firsts[-1]:
            require_columns(self.columns, ["__key__", *self._fields[0]], "the data")

    @cached_property
    def _fields(self) -> tuple[list[str], Ints, Ints]:
        """All the names; each file's own, end to end, as numbers; and where each file's start."""
        info, numbers = self.spans.index.info, dict[str, int]()
        codes = [numbers.setdefault(name, len(numbers)) for names in info for name in names]
        return list(numbers), np.array(codes, np.int64), offsets_of(np.array([*map(len, info)]))

    def parse(self, records: Records) -> Block:
        firsts, counts = self._runs("members", records.numbers, records.rows)
        if (counts == counts[0]).all():
            members = firsts + np.arange(counts[0])[:, None]  # (fields, records)
            codes = self._codes(records.numbers, members)
            if (codes == codes[:, :1]).all():
                names = [self._fields[0][code] for code in codes[:, 0].tolist()]
                return self._columns(records, dict(zip(names, members, strict=True)))
        return self._rows(records, counts, spans(firsts, offsets_of(counts)))

    def _columns(self, records: Records, members: dict[str, Ints]) -> Block:
        """Samples that all have these fields."""

        def column(name: str) -> list[Any]:
            if name in members:
                return self._data(records, slice(None), members[name])
            return self._keys(records) if name == "__key__" else [None] * len(records)

        names = self.columns or ("__key__", *members)
        return Columns({name: Objects(column(name)) for name in names})

    def _rows(self, records: Records, counts: Ints, members: Ints) -> Block:
        names, owners = self._fields[0], np.repeat(np.arange(len(records)), counts)
        codes = self._codes(records.numbers[owners], members)
        if self.columns:
            kept = np.isin(codes, [i for i, name in enumerate(names) if name in self.columns])
            owners, members, codes = owners[kept], members[kept], codes[kept]
            counts = np.bincount(owners, minlength=len(records))
        data = self._data(records, owners, members)
        pairs = zip(map(names.__getitem__, codes.tolist()), data, strict=True)
        rows: list[dict[str, Any]] = [
            dict([("__key__", key), *islice(pairs, size)])
            for key, size in zip(self._keys(records), counts.tolist(), strict=True)
        ]
        return Objects(
            [{k: row.get(k) for k in self.columns} for row in rows] if self.columns else rows
        )

    def _codes(self, numbers: Ints, members: Ints) -> Ints:
        _, table, firsts = self._fields
        return table.take(firsts[numbers] + self.spans.index.gather("fields", numbers, members))

    def _data(self, records: Records, owners: Ints | slice, members: Ints) -> list[bytes]:
        gather, numbers = self.spans.index.gather, records.numbers[owners]
        return records.parts(owners, *(gather(end, numbers, members) for end in ("lows", "highs")))

    def _keys(self, records: Records) -> list[str]:
        starts, sizes = self._runs("key_offsets", records.numbers, records.rows)
        numbers, letters = records.numbers.repeat(sizes), spans(starts, offsets_of(sizes))
        return _text(self.spans.index.gather("keys", numbers, letters).tobytes()).split("\0")[:-1]

    def _runs(self, name: str, numbers: Ints, rows: Ints) -> tuple[Ints, Ints]:
        """The start and the length of each row's run in an array of offsets."""
        low, high = self.spans.index.gather(name, numbers, rows + _NEXT)
        return low, high - low


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")
