"""From a file's bytes to a value. Nothing here unpickles or starts another program."""

from __future__ import annotations

import gzip
import io
import json
import math
import re
import struct
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardpipe import buffers

if TYPE_CHECKING:
    from PIL import Image

MOST_UNPACKED = 2**30  # bytes
MODES = {"RGB": 3, "RGBA": 4, "L": 1}  # with their channels
_COLOUR_SPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}
IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "jp2"}
    | {"pbm", "pgm", "ppm", "pnm"}
)
IMAGE_MAGIC = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*", re.S)
_JPEG_HEAD = re.compile(rb".{,2048}?\xff\xda\0(?:\x08.{6}|\x0c.{10})", re.S)  # up to the first scan
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
# libjpeg-turbo's complaints that mean pixels are lost. Pillow would paint those grey.
_DAMAGE = re.compile(r"remature end|Corrupt JPEG data: (?!\d+ extraneous)")


class ImageFile(bytes):
    """Bytes that their format declares to be an image, whatever the column's name."""


class RawPixels(ImageFile):
    """MDS's `pil` encoding: width, height and length of the mode; the mode; the pixels."""


def jpeg_shape(data: bytes, mode: str | None) -> tuple[int, int, int] | None:
    """The shape of an image that libjpeg-turbo can decode by itself; None for any other."""
    import simplejpeg

    if not data.startswith(b"\xff\xd8") or isinstance(data, RawPixels):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # the latter for an unusual subsampling
        return None
    if colours in ("CMYK", "YCCK"):
        return None
    _check_pixels(height, width)
    return height, width, MODES[mode or ("L" if colours == "Gray" else "RGB")]


def decode_image(data: bytes, mode: str | None) -> NDArray[Any]:
    """(height, width, channels). The content decides the format, so a wrong name does no harm."""
    shape = jpeg_shape(data, mode)
    return _jpeg(data, np.empty(shape, np.uint8), mode) if shape else _with_pillow(data, mode)


class Stack:
    """One array for JPEGs that seem to be of one shape. Threads may fill it side by side."""

    def __init__(self, files: list[bytes], shape: tuple[int, int, int], mode: str | None) -> None:
        self._files, self._shape, self._mode = files, shape, mode
        memory = buffers.empty((len(files) * math.prod(shape) + 32,), np.uint8)
        # At a multiple of 32, libjpeg-turbo would write past the cache, which is slower.
        start = (16 - memory.ctypes.data) % 32
        self.pixels = memory[start : start - 32].reshape(len(files), *shape)
        # One encoder gives all images of a size the same header, which need not be parsed again.
        head = match[0] if (match := _JPEG_HEAD.match(files[0])) else b""
        self._heads = (head,) if jpeg_shape(head, mode) == shape else ()

    def fill(self, i: int) -> NDArray[Any] | None:
        """Decode one file. It is returned only if it could not go into `pixels`."""
        data, mode = self._files[i], self._mode
        if not data.startswith(self._heads) and jpeg_shape(data, mode) != self._shape:
            return decode_image(data, mode)
        image = _jpeg(data, out := self.pixels[i], mode)
        return None if image is out else image


def _jpeg(data: bytes, out: NDArray[np.uint8], mode: str | None) -> NDArray[Any]:
    import simplejpeg

    try:
        simplejpeg.decode_jpeg(data, _COLOUR_SPACES[out.shape[2]], buffer=out)
    except ValueError as error:
        if _DAMAGE.search(str(error)):
            raise ValueError(f"the image is truncated or damaged: {error}") from None
        return _with_pillow(data, mode)
    return out


def _check_pixels(height: int, width: int) -> None:
    import PIL.Image

    if (most := PIL.Image.MAX_IMAGE_PIXELS) and height * width > 2 * most:
        raise ValueError(
            f"an image of {width} by {height} pixels may be a decompression bomb; "
            "raise PIL.Image.MAX_IMAGE_PIXELS to read it"
        )


def _with_pillow(data: bytes, mode: str | None) -> NDArray[Any]:
    from PIL import Image, UnidentifiedImageError

    try:
        if isinstance(data, RawPixels):
            width, height, length = struct.unpack_from("<3I", data)
            _check_pixels(height, width)
            stored = data[12 : 12 + length].decode()
            image = Image.frombytes(stored, (width, height), data[12 + length :])
        else:
            if data.startswith(b"\x89PNG"):
                _check_chunks(data)
            image = Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS)
        return np.atleast_3d(np.array(_converted(image, mode)))
    except UnidentifiedImageError:
        raise ValueError(f"not an image, or a damaged one: it starts with {data[:16]!r}") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"{error} Raise PIL.Image.MAX_IMAGE_PIXELS to read it") from None
    except (OSError, SyntaxError, struct.error) as error:
        raise ValueError(f"the image is truncated or damaged: {error}") from None


def _check_chunks(png: bytes) -> None:
    """Pillow passes over the checksums of the pixels, and would decode zeros in their place."""
    at, view = 8, memoryview(png)
    while (chunk := struct.unpack_from(">I4s", png, at))[1] != b"IEND":
        start, at = at + 4, at + 12 + chunk[0]
        checked = chunk[1] in (b"IDAT", bytes(4))
        if checked and zlib.crc32(view[start : at - 4]).to_bytes(4) != png[at - 4 : at]:
            raise SyntaxError(f"the chunk at byte {start - 4} fails its checksum")


def _converted(image: Image.Image, mode: str | None) -> Image.Image:
    from PIL import Image

    if mode is None:
        return image.convert("L") if image.mode == "1" else image
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        pixels = np.asarray(image)
        if image.mode == "F" or pixels.min() < 0 or pixels.max() >= 2**16:
            raise ValueError(f"{pixels.dtype} pixels have no fixed range; use decode(mode=None)")
        image = Image.fromarray((pixels >> 8).astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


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
