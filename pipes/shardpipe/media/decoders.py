"""From a file's bytes to a value. Nothing here unpickles or starts another program."""

from __future__ import annotations

import gzip
import io
import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from shardpipe.media import npy

MOST_UNPACKED = 2**30  # bytes
IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "jp2"}
    | {"pbm", "pgm", "ppm", "pnm"}
)
IMAGE_MAGIC = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*", re.S)


class ImageFile(bytes):
    """Bytes that their format declares to be an image, whatever the column's name."""


class RawPixels(ImageFile):
    """MDS's `pil` encoding: width, height and length of the mode; the mode; the pixels."""


@lru_cache(maxsize=1024)
def _split(name: str) -> tuple[str, bool]:
    # The query is no part of a URL's name.
    base = (name.partition("?")[0] if "://" in name else name).lower()
    return base.removesuffix(".gz").rpartition(".")[2], base.endswith(".gz")


def split_extension(name: Any) -> tuple[str, bool]:
    """The extension of a column or a path, and whether `.gz` follows it."""
    return _split(name) if isinstance(name, str) else ("", False)


def gunzip(data: bytes) -> bytes:
    pieces, size = [], 0
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while piece := file.read(2**20):
            pieces.append(piece)
            _check_unpacked(size := size + len(piece))
    return b"".join(pieces)


def _check_unpacked(size: int) -> None:
    if size > MOST_UNPACKED:
        raise ValueError(f"the value unpacks to more than {MOST_UNPACKED} bytes; is it a bomb?")


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig")


def _numpy(data: bytes) -> Any:
    if not data.startswith((b"\x93NUMPY", b"PK")):  # np.load would advise unpickling it
        raise ValueError(f"not a NumPy file: it starts with {data[:16]!r}")
    loaded = np.load(io.BytesIO(data), allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded:
        _check_unpacked(sum(member.file_size for member in loaded.zip.infolist()))
        for member in loaded.zip.infolist():
            with loaded.zip.open(member) as stream:
                npy.check_header(stream.read(npy.PREFIX_BYTES))
        return dict(loaded)


def _msgpack(data: bytes) -> Any:
    import msgspec

    return msgspec.msgpack.decode(data)


PARSERS: dict[str, Callable[[bytes], Any]] = {  # to Python objects
    **dict.fromkeys(("txt", "text", "transcript"), _text),
    **dict.fromkeys(("cls", "cls2"), int),
    **dict.fromkeys(("json", "jsn"), json.loads),
    **dict.fromkeys(("mp", "msg", "msgpack"), _msgpack),
}
DECODERS = PARSERS | dict.fromkeys(("npy", "npz"), _numpy)
