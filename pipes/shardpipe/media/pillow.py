"""Decoding with Pillow, around the places where it would lose bits or hide damage."""

from __future__ import annotations

import io
import struct
import sys
import zlib
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.media.decoders import RawPixels

if TYPE_CHECKING:
    from PIL import Image

_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_BITS_PER_SAMPLE, _ORIENTATION, _PLANAR_CONFIGURATION = 258, 274, 284  # TIFF tags


def check_pixels(height: int, width: int) -> None:
    import PIL.Image

    if (most := PIL.Image.MAX_IMAGE_PIXELS) and height * width > 2 * most:
        raise ValueError(
            f"an image of {width} by {height} pixels may be a decompression bomb; "
            "raise PIL.Image.MAX_IMAGE_PIXELS to read it"
        )


def decode(data: bytes, mode: str | None, shrink: int = 1) -> NDArray[Any]:
    """(height, width, channels), as stored: no EXIF orientation is applied."""
    from PIL import Image, UnidentifiedImageError

    undo = 1
    try:
        if isinstance(data, RawPixels):
            width, height, length = struct.unpack_from("<3I", data)
            check_pixels(height, width)
            stored = data[12 : 12 + length].decode()
            image = Image.frombytes(stored, (width, height), data[12 + length :])
        else:
            if data.startswith(b"\x89PNG"):
                _check_chunks(data)
            image = Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS)
            if shrink > 1:
                image.draft(None, (image.width // shrink, image.height // shrink))
            if image.format == "TIFF":  # Pillow applies its orientation, and no other format's
                undo = {6: 8, 8: 6}.get(applied := read_orientation(data), applied)
            if _is_narrowed(image, data):
                if mode is None:
                    return turn(_both_bytes(image, data), undo)
                if _has_planes(image) and image.info["compression"] == "raw":
                    raise _too_deep(image)  # Pillow would take each byte for a sample
        return turn(np.atleast_3d(np.array(_converted(image, mode))), undo)
    except UnidentifiedImageError:
        raise ValueError(
            f"not an image, or a damaged one, or a kind that Pillow lacks: it starts with "
            f"{data[:16]!r}"
        ) from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"{error} Raise PIL.Image.MAX_IMAGE_PIXELS to read it") from None
    except (OSError, SyntaxError, struct.error) as error:
        raise ValueError(f"the image is truncated or damaged: {error}") from None


def read_orientation(data: bytes) -> int:
    """The EXIF tag: 1 for upright, up to 8. Metadata that is damaged turns nothing."""
    from PIL import Image

    try:
        tag = Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS).getexif().get(_ORIENTATION)
    except (OSError, SyntaxError, ValueError, struct.error):
        return 1
    return tag if isinstance(tag, int) and 1 <= tag <= 8 else 1


def turn(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Upright, as EXIF numbers the eight ways in which an image may lie."""
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    down, across = ((1, 1), (1, -1), (-1, -1), (-1, 1))[(orientation - 1) % 4]
    return pixels[::down, ::across].copy() if orientation > 1 else pixels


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
        return np.array(again)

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
