"""A limit on the lines of a compressed file, since a line costs far more than its bytes."""

from __future__ import annotations

import io
from dataclasses import replace
from typing import Any, BinaryIO, cast

import numpy as np

from shardpipe.storage.files import File
from shardpipe.storage.streams import Decompressed, Recoded

# A file is refused once it has passed both of these.
FREE_LINES = 2**23
MOST_LINES_PER_BYTE = 64
_USUAL_GROWTH = 8  # up to which the bytes are too few to be worth counting


class _Counted(Decompressed):
    _lines = 0

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        if self._at > _USUAL_GROWTH * self._raw.tell():
            data = np.frombuffer(buffer, np.uint8, count)
            self._lines += max(int(np.count_nonzero(data == end)) for end in b"\r\n")
        if self._lines > max(FREE_LINES, MOST_LINES_PER_BYTE * self._raw.tell()):
            raise ValueError(
                f"{self._path} has over {FREE_LINES} lines, and over {MOST_LINES_PER_BYTE} for "
                "each compressed byte; if that is right, decompress it first"
            )
        return count


def open_lines(file: File) -> BinaryIO:
    """`file.stream()`, within the limit."""
    if not file.compression:
        return file.stream()
    stored = replace(file, compression=None, encoding=None).stream()
    stream: Any = io.BufferedReader(_Counted(stored, file.compression, file.path), 2**16)
    if file.encoding:
        stream = io.BufferedReader(Recoded(stream, file.encoding, file.path), 2**16)
    return cast(BinaryIO, stream)
