"""From a file's bytes to a value. Nothing here unpickles or starts another program."""

from __future__ import annotations

import gzip
import io
import json
import math
import re
import struct
import sys
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.core import buffers
from shardpipe.media import npy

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
_BITS_PER_SAMPLE, _ORIENTATION, _PLANAR_CONFIGURATION = 258, 274, 284  # TIFF tags
# libjpeg-turbo's complaints that mean pixels are lost. Pillow would paint those grey.
_DAMAGE = re.compile(r"remature end|Corrupt JPEG data: (?!\d+ extraneous)")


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
            if _is_narrowed(image, data):
                if mode is None:
                    return _both_bytes(image, data)
                if _has_planes(image) and image.info["compression"] == "raw":
                    raise _too_deep(image)  # Pillow would take each byte for a sample
        return np.atleast_3d(np.array(_converted(_unturned(image), mode)))
    except UnidentifiedImageError:
        raise ValueError(
            f"not an image, or a damaged one, or a kind that Pillow lacks: it starts with "
            f"{data[:16]!r}"
        ) from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"{error} Raise PIL.Image.MAX_IMAGE_PIXELS to read it") from None
    except (OSError, SyntaxError, struct.error) as error:
        raise ValueError(f"the image is truncated or damaged: {error}") from None


def _unturned(image: Image.Image) -> Image.Image:
    """The pixels as stored. Pillow applies the orientation of a TIFF, and of no other format."""
    from PIL.Image import Transpose

    if image.format != "TIFF":
        return image
    undo = {
        2: Transpose.FLIP_LEFT_RIGHT,
        3: Transpose.ROTATE_180,
        4: Transpose.FLIP_TOP_BOTTOM,
        5: Transpose.TRANSPOSE,
        6: Transpose.ROTATE_90,
        7: Transpose.TRANSVERSE,
        8: Transpose.ROTATE_270,
    }.get(image.getexif().get(_ORIENTATION, 1))
    return image if undo is None else image.transpose(undo)


def _is_narrowed(image: Any, data: bytes) -> bool:
    """Whether the file has more than the 8 bits a sample that Pillow would give."""
    if image.mode.startswith(("I", "F", "1")):
        return False
    match image.format:
        case "PNG":
            return data[24] > 8
        case "TIFF":
            return bool(max(image.tag_v2.get(_BITS_PER_SAMPLE, [1])) > 8)
        case "PPM":
            return bool(image.tile[0].codec_name != "raw" and image.tile[0].args[-1] > 255)
        case "JPEG2000":  # the first component's depth, less one, in the SIZ segment
            return data[data.index(b"\xff\x4f\xff\x51") + 42] & 0x7F > 7
        case "AVIF":  # high_bitdepth, in the codec's configuration box
            return bool(data[data.index(b"av1C") + 6] & 0x40)
    return False


def _has_planes(image: Any) -> bool:
    return bool(image.format == "TIFF" and image.tag_v2.get(_PLANAR_CONFIGURATION) == 2)


def _too_deep(image: Image.Image) -> ValueError:
    return ValueError(
        f"Pillow cannot read all the bits of this {image.format} image's samples; "
        "save it as a PNG, or decode it with map()"
    )


def _both_bytes(image: Any, data: bytes) -> NDArray[np.uint16]:
    """16-bit colour. Pillow keeps the high byte, so told the other byte order it keeps the low."""
    from PIL import Image

    if image.format in ("AVIF", "JPEG2000"):
        raise _too_deep(image)
    codec, _, _, args = image.tile[0]
    if codec == "ppm_plain" or _has_planes(image):
        raise _too_deep(image)

    def unpack(layout: str) -> NDArray[np.uint8]:
        again: Any = Image.open(io.BytesIO(data), formats=[image.format])
        again.tile = [
            tile._replace(codec_name="raw", args=layout)
            if codec == "ppm"
            else tile._replace(args=layout if codec == "zip" else (layout, *tile.args[1:]))
            for tile in again.tile
        ]
        return np.array(_unturned(again))

    stored = "RGB;16B" if codec == "ppm" else args if codec == "zip" else args[0]
    if stored == "LA;16B":  # its four bytes fit the channels of the image that Pillow makes
        return unpack("RGBA").view(">u2").astype(np.uint16)
    layout = stored[:-1].upper()  # "RGBa" would have each byte divided by its alpha
    big = stored[-1] == "B" or (stored[-1] == "N" and sys.byteorder == "big")
    high, low = (unpack(layout + order) for order in ("BL" if big else "LB"))
    return np.stack([high, low], -1).view(">u2")[..., 0].astype(np.uint16)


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
