"""From an image file to pixels, and back. JPEGs go through libjpeg-turbo where it can read them."""

from __future__ import annotations

import io
import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.media import pillow
from shardpipe.media.decoders import RawPixels

MODES = {"RGB": 3, "RGBA": 4, "L": 1}  # with their channels
_COLOUR_SPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}
# libjpeg-turbo's complaints that mean pixels are lost. Pillow would paint those grey.
_DAMAGE = re.compile(r"remature end|Corrupt JPEG data: (?!\d+ extraneous)")
_LEFT_OVER = "extraneous bytes before marker 0xd9"  # its complaint once every row is decoded
_BASELINE, _RESTARTS, _SCAN, _METADATA = 0xC0, 0xDD, 0xDA, 0xE1  # JPEG markers
_CONTEXT_ROWS = 4  # a row's colour is interpolated from those below it


@dataclass(frozen=True)
class ImageDecoder:
    """The content decides the format, so a wrong name does no harm."""

    mode: str | None
    orient: bool | None = None
    min_size: int | None = None

    def decode(self, data: bytes) -> NDArray[Any]:
        """(height, width, channels)"""
        image = self.open(data)
        return image.decode() if isinstance(image, Jpeg) else image

    def open(self, data: bytes) -> NDArray[Any] | Jpeg:
        """The pixels, or a JPEG that can wait until it is known which rows are needed."""
        jpeg = self.open_jpeg(data)
        bare = jpeg and self.orient and _METADATA not in _find_segments(data)
        turn = pillow.read_orientation(data) if self.orient and not bare else 1
        if jpeg and turn == 1:
            return jpeg
        return pillow.turn(jpeg.decode() if jpeg else pillow.decode(data, self.mode), turn)

    def open_jpeg(self, data: bytes) -> Jpeg | None:
        """None unless libjpeg-turbo can decode it by itself."""
        if not data.startswith(b"\xff\xd8") or isinstance(data, RawPixels):
            return None
        # One encoder gives all images of a size one header, up to the end of the first scan's own.
        head = data[: data.find(b"\xff\xda", 0, 2048) + 14]
        if not (header := _recall_header(head) or _read_header(data)):
            return None
        height, width, colours = header
        pillow.check_pixels(height, width)
        shrink = 1
        # A tiny image could have one size at two scales, of which simplejpeg would take the other.
        least = max(self.min_size, 8) if self.min_size else math.inf
        while shrink < 8 and min(height, width) >= 2 * shrink * least:
            shrink *= 2
        channels = MODES[self.mode or ("L" if colours == "Gray" else "RGB")]
        return Jpeg(data, (-(-height // shrink), -(-width // shrink), channels), self.mode, shrink)


@dataclass(slots=True)
class Jpeg:
    data: bytes
    shape: tuple[int, int, int]  # once decoded
    mode: str | None
    shrink: int = 1

    def decode(self, out: NDArray[np.uint8] | None = None, rows: int | None = None) -> NDArray[Any]:
        """Into `out` if possible. Given `rows`, those below them may be left unwritten."""
        out = np.empty(self.shape, np.uint8) if out is None else out
        if rows is not None and self._fill_top(out[: rows + _CONTEXT_ROWS]):
            return out
        if not (complaint := self._fill(self.data, out)):
            return out
        if _DAMAGE.search(complaint):
            raise ValueError(f"the image is truncated or damaged: {complaint}")
        return pillow.decode(self.data, self.mode, self.shrink)

    def _fill_top(self, out: NDArray[np.uint8]) -> bool:
        """Told in its header that the image ends sooner, libjpeg-turbo passes over the rest.

        It still finds a file that is cut short. Any such complaint is left to a whole decode.
        """
        segments = _find_segments(self.data)
        if len(out) == self.shape[0] or _BASELINE not in segments or _RESTARTS in segments:
            return False
        shorter, at = bytearray(self.data), segments[_BASELINE] + 5
        shorter[at : at + 2] = (len(out) * self.shrink).to_bytes(2)
        return not (complaint := self._fill(shorter, out)) or complaint.endswith(_LEFT_OVER)

    def _fill(self, data: bytes | bytearray, out: NDArray[np.uint8]) -> str:
        """Returns libjpeg-turbo's first complaint, if it has any."""
        import simplejpeg

        height, width, channels = out.shape
        least = {"min_height": height, "min_width": width} if self.shrink > 1 else {}
        try:
            simplejpeg.decode_jpeg(data, _COLOUR_SPACES[channels], buffer=out, **least)
        except ValueError as error:
            return str(error)
        return ""


def _read_header(jpeg: bytes) -> tuple[int, int, str] | None:
    """The height, the width and the colour space."""
    import simplejpeg

    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(jpeg)
    except (ValueError, KeyError):  # the latter for an unusual subsampling
        return None
    return None if colours in ("CMYK", "YCCK") else (height, width, colours)


_recall_header = lru_cache(256)(_read_header)


def _find_segments(jpeg: bytes) -> dict[int, int]:
    """The offset of each segment before the pixels, by its marker."""
    found, at, last = {}, 2, len(jpeg) - 4
    while at <= last and jpeg[at] == 0xFF and (marker := jpeg[at + 1]) != _SCAN:
        found[marker] = at
        at += 1 if marker == 0xFF else 2 + 256 * jpeg[at + 2] + jpeg[at + 3]
    return found


def encode_image(pixels: NDArray[Any], extension: str, quality: int) -> bytes:
    """A JPEG or a PNG of (height, width) or (height, width, channels)."""
    import simplejpeg
    from PIL import Image

    pixels, png = np.atleast_3d(pixels), extension == "png"
    forms = {("uint8", n) for n in ((1, 2, 3, 4) if png else (1, 3))} | {("uint16", png)}
    if pixels.ndim != 3 or not pixels.size or (pixels.dtype.name, pixels.shape[2]) not in forms:
        channels = "1 to 4 channels, or uint16 with one" if png else "1 or 3 channels"
        raise ValueError(
            f"{pixels.dtype} pixels of shape {pixels.shape} make no {extension}, which takes "
            f"h w c uint8 with {channels}; give the column another name to store it as .npy"
        )
    if png:
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()
    colours, sampling = ("GRAY", "Gray") if pixels.shape[2] == 1 else ("RGB", "444")
    data: bytes = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colours, sampling)
    return data
