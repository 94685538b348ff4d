"""A contact sheet: the images among the outputs, small and side by side in one PNG."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from torch import Tensor

from shardpipe.core.block import Block
from shardpipe.core.blocks.typed import numbers
from shardpipe.core.errors import integer
from shardpipe.formats.writing.sink import Sink, chosen
from shardpipe.media import decoders as media
from shardpipe.media.images import ImageDecoder

_MOST_PIXELS = 2**26
_CHANNELS = 1, 3, 4
_GAP = 2


class Sheet(Sink):
    """`mean` and `std` undo a `Normalize`, in float images with as many channels."""

    def __init__(
        self,
        handle: BinaryIO,
        *,
        column: Hashable = None,
        size: int = 128,
        mean: Sequence[float] = (),
        std: Sequence[float] = (),
    ) -> None:
        super().__init__(handle)
        if np.ndim(mean) != 1 or np.shape(mean) != np.shape(std):
            raise ValueError(f"mean and std must be lists of one length, got {mean} and {std}")
        self._scale = np.array([mean, std], np.float64)
        self._column, self._size = column, integer(size, "write(size)", 1)
        self._images: list[Image.Image] = []

    def encode(self, block: Block) -> list[Image.Image]:
        box, made = (self._size, self._size), []
        most = _MOST_PIXELS // (self._size + _GAP) ** 2
        for row in chosen(block, self._column).rows():
            grey = self._column is not None or isinstance(row, Tensor | np.ndarray)
            if not (own := [_fitted(image, box) for image in _images(row, grey, self._scale)]):
                raise ValueError(
                    "this output has no image: no image file, and no tensor with 1, 3 or 4 "
                    "channels. For grey images with no axis of channels, pass column="
                )
            made += own
            if len(self._images) + len(made) > most:
                raise ValueError(
                    f"a sheet holds {most} images of this size; pass rows_per_file= or a smaller "
                    "size=, or take a header()"
                )
        return made

    def put(self, encoded: list[Image.Image]) -> None:
        self._images += encoded

    def finish(self) -> None:
        if not self._images:
            raise ValueError("there are no outputs to make a sheet of")
        across, step = math.ceil(math.sqrt(len(self._images))), self._size + _GAP
        down = math.ceil(len(self._images) / across)
        sheet = Image.new("RGB", (across * step - _GAP, down * step - _GAP), "white")
        for number, image in enumerate(self._images):
            sheet.paste(image, (number % across * step, number // across * step), image)
        sheet.save(self.handle, "PNG")


def _fitted(image: Image.Image, box: tuple[int, int]) -> Image.Image:
    scale = box[0] / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    method = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BICUBIC
    return image.convert("RGBA").resize(size, method)


def _images(value: Any, grey: bool, scale: Any) -> Iterator[Image.Image]:
    """With `grey`, any matrix is an image."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _images(item, grey, scale)
    elif isinstance(value, Image.Image):
        yield value
    elif isinstance(value, bytes) and media.IMAGE_MAGIC.match(value):
        yield from _images(ImageDecoder("RGB").decode(value), grey, scale)
    elif isinstance(value, Tensor | np.ndarray) and value.ndim >= 3 - grey and 0 not in value.shape:
        array = numbers(value) if isinstance(value, Tensor) else value
        if array.ndim == 3 and array.shape[2] not in _CHANNELS and len(array) in _CHANNELS:
            array = array.transpose(1, 2, 0)
        if array.ndim == 3 and array.dtype.kind == "f" and scale.shape[1] in (1, array.shape[2]):
            array = (array * scale[1] + scale[0]).clip(0, 1)
        if array.ndim == 3 and array.shape[2] == 1:
            array = array[..., 0]
        if array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS):
            yield Image.fromarray(_bytes(array))
        else:
            yield from _images(list(array), grey, scale)


def _bytes(array: Any) -> Any:
    """Values within 0 to 1 keep their brightness; others are stretched to that range."""
    if array.dtype == np.uint8:
        return array
    array = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    low, high = (0, 1) if 0 <= array.min() <= array.max() <= 1 else (array.min(), array.max())
    return ((array - low) / (high - low or 1) * 255).round().astype(np.uint8)
