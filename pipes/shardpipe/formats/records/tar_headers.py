"""Finding the files inside a tar archive. `tarfile` is many times slower."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from shardpipe.storage.files import File
from shardpipe.storage.mapped import map_file
from shardpipe.storage.streams import check_unpacked

_BLOCK = 512
_RECORD = 20 * _BLOCK  # most writers pad an archive to a multiple of it
_MOST_PADDING = 2**22
_END = bytes(_BLOCK)
_FILES = frozenset(b"0\x007")  # types of member
_HARD_LINK, _SOFT_LINK, _SPARSE, _PAX, _LONG_NAME, _LONG_LINK = b"12SxLK"
_EXTENSIONS = frozenset([_PAX, _LONG_NAME, _LONG_LINK])
_BODILESS = frozenset(b"123456")
_MOST_EXTENSION_BYTES = 2**20
_CHECKED_AT_ONCE = 4096
_PAX_RECORD = re.compile(rb"0{0,20}([1-9]\d{0,6}) ([^=]+)=")
# The usual header: an ordinary file's name, with no prefix, and its size in octal.
_USUAL = re.compile(rb"(?=([^\0]{,100})).{124}([0-7]{11})[\0 ].{20}0.{188}\0.{166}", re.S)


@contextmanager
def opened(file: File) -> Iterator[Callable[[slice], bytes]]:
    """A function that gives slices of the contents, which must be asked for in order."""
    if file.remote and not (file.sequential or file.watch):
        with file.download() as download:
            yield download.cut
        return
    with file.open() if file.mappable else file.stream() as stream:

        def read(span: slice) -> bytes:
            stream.seek(span.start)
            return stream.read(span.stop - span.start)

        yield map_file(stream, file.size).__getitem__ if file.mappable else read


class Members(NamedTuple):
    names: list[bytes]
    starts: list[int]
    stops: list[int]
    headers: dict[int, bytes]  # the last, and those not yet checked

    def check_sums(self, file: File) -> None:
        _check_sums(file, self.headers)
        last = self.headers.popitem()
        self.headers.clear()
        self.headers.update([last])


def members(
    file: File, used: Callable[[bytes], object]
) -> tuple[list[bytes], list[int], list[int]]:
    """Their names, starts and stops. One that has no bytes to give is an error if it is `used`."""
    with opened(file) as read:
        deque(walk(file, read, used, found := Members([], [], [], {})), 0)
    return found[:3]


def walk(
    file: File,
    read: Callable[[slice], bytes],
    used: Callable[[bytes], object],
    found: Members,
    at: int = 0,
) -> Iterator[None]:
    """Add the members from byte `at` on to `found`, and pause after each for it to be read."""
    (names, starts, stops, headers), archive, extended = found, 0, dict[bytes, bytes]()
    seen: dict[bytes, int] = {}  # filled only when a link needs it
    usual = _USUAL.match

    def damaged(place: int, problem: str = "is no tar file, or is damaged") -> ValueError:
        _check_sums(file, headers)  # an earlier fault may have led here
        return ValueError(f"{file.path} {problem} at byte {place}")

    while True:
        header = read(slice(at, start := at + _BLOCK))
        if len(headers) == _CHECKED_AT_ONCE and header:
            found.check_sums(file)
            if file.watch and file.mappable:
                file.watch(at)
        if not extended and (match := usual(header)):
            headers[at] = header
            names.append(match[1])
            starts.append(start)
            stops.append(stop := start + int(match[2], 8))
            at = stop + -stop % _BLOCK
            yield
            continue

        if not at:
            check_unpacked(file.path, header)
        if header == _END:
            first = at
            while header == _END and at - first <= _MOST_PADDING:
                at += _BLOCK
                header = read(slice(at, start := at + _BLOCK))
            # Archives joined by `cat` go on after their end marks. Other zeros are a hole.
            last, zeros, length = not header.strip(b"\0"), at - first, at - archive
            joint = zeros == 2 * _BLOCK or (zeros > _BLOCK and length % _RECORD == 0)
            # `tar -A` pads twice, and `tar -b` may have made a record a larger power of two.
            record = max(2 * _RECORD, (length & -length) * (first > archive))
            padding = zeros <= _BLOCK + record if last else joint
            if extended or zeros > _MOST_PADDING or not padding:
                raise damaged(first, "has zeros in place of a header, and so is damaged")
            if last:
                break
            archive = at
        if len(header) < _BLOCK:
            raise damaged(max(headers, default=0), "is cut short in or after the member")
        headers[at], kind = header, header[156]
        if (size := _size(header, extended)) is None:
            raise damaged(at)
        stop = start + size
        at = start if kind in _BODILESS else stop + -stop % _BLOCK

        if kind in _EXTENSIONS:
            if size > _MOST_EXTENSION_BYTES:
                raise damaged(start - _BLOCK, "has a header of over 1 MiB")
            if (fields := _extension(kind, read(slice(start, stop)))) is None:
                raise damaged(start, "is cut short or damaged in the long header")
            extended |= fields
            continue
        fields, extended = extended, {}
        if (name := _name(header, fields)) is None:
            raise damaged(start - _BLOCK, "has a damaged long name for the member")
        if any(key.startswith(b"GNU.sparse") for key in fields):
            kind = _SPARSE
        if kind not in _FILES:
            if kind not in (_HARD_LINK, _SOFT_LINK, _SPARSE) or not used(name):
                continue
            seen |= {names[i]: i for i in range(len(seen), len(names))}
            target = fields.get(b"linkpath", header[157:257].partition(b"\0")[0])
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
        yield
    _check_sums(file, headers)


def _size(header: bytes, fields: dict[bytes, bytes]) -> int | None:
    try:
        if b"size" in fields:
            size = int(fields[b"size"])
        elif header[124] == 0x80:
            size = int.from_bytes(header[125:136])
        else:
            size = int(header[124:136].rstrip(b"\0 ") or b"0", 8)
    except ValueError:
        return None
    return size if 0 <= size < 2**60 else None


def _name(header: bytes, fields: dict[bytes, bytes]) -> bytes | None:
    """None if a GNU long name differs from its start in the header, which has a checksum."""
    name = header[:100].partition(b"\0")[0]
    if long := fields.get(b"GNU.name"):
        copied = len(name) == 100 and not name.startswith(b"@PathCut")  # as 7-Zip has it
        return None if copied and not long.startswith(name) else fields.get(b"path", long)
    if header[345] and header[257:263] == b"ustar\0":
        name = header[345:500].partition(b"\0")[0] + b"/" + name
    return fields.get(b"path", name)


def _extension(kind: int, body: bytes) -> dict[bytes, bytes] | None:
    """None if it is malformed. No checksum covers it, and a spoilt name would drop its member."""
    if kind != _PAX:
        name, key = body.removesuffix(b"\0"), b"GNU.name" if kind == _LONG_NAME else b"linkpath"
        return {key: name} if name and b"\0" not in name else None
    fields, at = {}, 0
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
