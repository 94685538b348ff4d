"""Transforms that move pixels: resizes, crops and flips."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn.functional import interpolate

from shardpipe.core.block import beside
from shardpipe.core.node import stage
from shardpipe.vision.arrays import Pixels, contiguous
from shardpipe.vision.base import SMALL, ImageTransform

Box = tuple[int, int, int, int]  # top, left, height, width
TRIES = 10  # to draw a box that fits, as in torchvision
# By name, as torchvision's enum has them, and by Pillow's numbers.
_INTERPOLATIONS: dict[Any, str] = {0: "nearest", 2: "bilinear", 3: "bicubic"}
_INTERPOLATIONS |= {name: name for name in _INTERPOLATIONS.values()} | {"nearest-exact": "nearest"}
_PADDING_MODES = "constant", "edge", "reflect", "symmetric"


class Resizing(ImageTransform):
    """A subclass declares these fields, in the places that torchvision gives them."""

    interpolation: Any
    antialias: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        if (
            name := getattr(self.interpolation, "value", self.interpolation)
        ) not in _INTERPOLATIONS:
            raise self._refuse("interpolation", '"bilinear", "bicubic" or "nearest"')
        self._settle(interpolation=_INTERPOLATIONS[name], antialias=bool(self.antialias))

    def resize(self, pixels: Pixels, size: Sequence[int], mask: bool) -> Pixels:
        *frames, height, width, channels = pixels.shape
        if (height, width) == size:
            return pixels
        # Wide integers are ids, between which there is nothing to interpolate.
        ids = pixels.dtype.kind != "f" and pixels.dtype not in (np.uint8, np.uint16, np.int16)
        if mask or ids or self.interpolation == "nearest":
            return pixels.take(_nearest(height, size[0]), -3).take(_nearest(width, size[1]), -2)
        if (self.interpolation, self.antialias) == ("bicubic", True) and pixels.dtype == np.uint8:
            return _resize_with_pillow(contiguous(pixels), size)
        work = pixels if pixels.dtype in (np.uint8, np.float64) else pixels.astype(np.float32)
        # On bytes with their channels last, torch's resize is three times as fast as Pillow's.
        stack = contiguous(work).reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
        made = interpolate(
            torch.from_numpy(stack), size, mode=self.interpolation, antialias=self.antialias
        )
        result: Pixels = made.numpy().transpose(0, 2, 3, 1).reshape(*frames, *size, channels)
        if result.dtype != pixels.dtype and pixels.dtype.kind != "f":
            result = result.round().clip(np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
        return result.astype(pixels.dtype, copy=False)


def _resize_with_pillow(pixels: Pixels, size: Sequence[int]) -> Pixels:
    """torch's bicubic is faster, but can be many levels off where a sharp edge overshoots."""
    from PIL import Image

    if pixels.ndim == 4:
        return np.stack([_resize_with_pillow(frame, size) for frame in pixels])
    # Pillow would take a second or a fourth channel for alpha.
    parts = [pixels] if pixels.shape[2] == 3 else pixels.transpose(2, 0, 1)
    bicubic = Image.Resampling.BICUBIC
    made = (Image.fromarray(own).resize((size[1], size[0]), bicubic) for own in parts)
    return np.dstack(list(map(np.asarray, made)))


def _nearest(old: int, new: int) -> Pixels:
    """The pixel under each new one's centre. Pillow adds the steps up, which decides the ties."""
    steps = np.full(new, old / new)
    steps[0] /= 2
    return steps.cumsum().astype(np.intp)


@stage
class Resize(Resizing):
    """To (height, width), or to a shorter side of `size` and a longer one within `max_size`."""

    size: Any
    interpolation: Any = "bilinear"
    max_size: int | None = None
    antialias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(size=self._integers("size", 1, 1, 2))
        if self.max_size is not None and (
            self.fixes_size or self._integers("max_size", 1, 1) <= self.size
        ):
            raise self._refuse("max_size", "above a size of one number")

    @property
    def fixes_size(self) -> bool:
        return len(self.size) == 2

    def edit(self, pixels: Pixels, draws: list[float], mask: bool) -> Pixels:
        return self.resize(pixels, self.output_size(*pixels.shape[-3:-1]), mask)

    def output_size(self, height: int, width: int) -> tuple[int, ...]:
        if self.fixes_size:
            return tuple(self.size)
        short, long = self.size[0], int(self.size[0] * max(height, width) / min(height, width))
        if self.max_size and long > self.max_size:
            short, long = max(int(self.max_size * short / long), 1), self.max_size
        return (long, short) if width <= height else (short, long)


@stage
class Cropping(ImageTransform):
    """A subclass says where the box lies, which may be partly outside the image."""

    size: Any

    most_stacked = 2 * SMALL

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(size=self._size())

    @property
    def fixes_size(self) -> bool:
        return True

    def place(self, height: int, width: int, draws: list[float]) -> Box:
        raise NotImplementedError

    def rows_read(self, height: int, width: int, draws: list[float]) -> int:
        top, _, rows, _ = self.place(height, width, draws)
        return top + rows if top >= 0 else height  # padding may reflect any row

    def edit(self, pixels: Pixels, draws: list[float], mask: bool) -> Pixels:
        height, width = pixels.shape[-3:-1]
        return self._cut(pixels, self.place(height, width, draws), mask)

    def edit_stack(self, images: Tensor, draws: np.ndarray, mask: bool) -> Tensor:
        """One gather, from the part that holds all the boxes."""
        height, width = images.shape[-3:-1]
        boxes = [self.place(height, width, own) for own in draws.tolist()]
        tops, lefts, _, _ = zip(*boxes, strict=True)
        top, left = min(tops), min(lefts)
        whole = top, left, max(tops) - top + self.size[0], max(lefts) - left + self.size[1]
        part = self._cut(images.numpy(force=True), whole, mask)
        windows = sliding_window_view(part, self.size, (-3, -2))
        windows = np.moveaxis(windows, (-5, -4, -3), (1, 2, -1))  # (row, top, left, ..., h, w, c)
        chosen = np.arange(len(boxes)), np.subtract(tops, top), np.subtract(lefts, left)
        return torch.from_numpy(windows[chosen])

    def _cut(self, pixels: Pixels, box: Box, mask: bool) -> Pixels:
        (height, width), (top, left, rows, columns) = pixels.shape[-3:-1], box
        down, across = (-top, top + rows - height), (-left, left + columns - width)
        if max(*down, *across) > 0:
            widths = [(max(before, 0), max(after, 0)) for before, after in (down, across)]
            pixels, top, left = self.pad(pixels, widths, mask), max(top, 0), max(left, 0)
        return pixels[..., top : top + rows, left : left + columns, :]

    def pad(self, pixels: Pixels, widths: list[tuple[int, int]], mask: bool) -> Pixels:
        return _pad_with(pixels, widths, 0)


def _pad_with(pixels: Pixels, widths: list[tuple[int, int]], fill: Any) -> Pixels:
    *frames, height, width, channels = pixels.shape
    (top, bottom), (left, right) = widths
    padded = np.empty(
        (*frames, top + height + bottom, left + width + right, channels), pixels.dtype
    )
    padded[...] = fill
    padded[..., top : top + height, left : left + width, :] = pixels
    return padded


def pick(draw: float, room: int) -> int:
    """One of 0 to `room`, both included."""
    return int(draw * (room + 1))


@stage
class CenterCrop(Cropping):
    """A smaller image is padded with zeros."""

    def place(self, height: int, width: int, draws: list[float]) -> Box:
        spare = height - self.size[0], width - self.size[1]
        top, left = (round(own / 2) if own >= 0 else -(-own // 2) for own in spare)
        return top, left, self.size[0], self.size[1]


@stage
class RandomCrop(Cropping):
    """`padding` is one number, (across, down) or (left, top, right, bottom)."""

    padding: Any = None
    pad_if_needed: bool = False
    fill: Any = 0
    padding_mode: str = "constant"
    mask_fill: float = field(default=0, kw_only=True)

    draws = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.padding is not None:
            self._settle(padding=(self._integers("padding", 0, 1, 2, 4) * 4)[:4])
        fill = self._numbers("fill")
        self._settle(fill=fill if fill[1:] else fill[0], mask_fill=self._numbers("mask_fill", 1)[0])
        if self.padding_mode not in _PADDING_MODES:
            raise self._refuse("padding_mode", f"one of {_PADDING_MODES}")

    def place(self, height: int, width: int, draws: list[float]) -> Box:
        left, top, right, bottom = self.padding or (0, 0, 0, 0)
        down, across = top + height + bottom - self.size[0], left + width + right - self.size[1]
        if min(down, across) < 0 and not self.pad_if_needed:
            raise ValueError(
                f"an image of height {height} and width {width} is smaller than the crop "
                f"{self.size}; pass pad_if_needed=True, or Resize it first"
            )
        # What is lacking is added on both sides, so the image may lie anywhere in the crop.
        top = pick(draws[0], abs(down)) + min(down, 0) - top
        return top, pick(draws[1], abs(across)) + min(across, 0) - left, self.size[0], self.size[1]

    def pad(self, pixels: Pixels, widths: list[tuple[int, int]], mask: bool) -> Pixels:
        if self.padding_mode != "constant":
            every = [*[(0, 0)] * (pixels.ndim - 3), *widths, (0, 0)]
            return np.pad(pixels, every, self.padding_mode)  # type: ignore[call-overload,no-any-return]
        return _pad_with(pixels, widths, self.mask_fill if mask else self.fill)


@stage
class RandomResizedCrop(Cropping, Resizing):
    """A box with a random share of the area and a random ratio of width to height, resized."""

    scale: Any = (0.08, 1.0)
    ratio: Any = (3 / 4, 4 / 3)
    interpolation: Any = "bilinear"
    antialias: bool = True

    draws, most_stacked = 2 + 2 * TRIES, 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(scale=self._range("scale"), ratio=self._range("ratio", 1e-9))

    def place(self, height: int, width: int, draws: list[float]) -> Box:
        for at in range(2, self.draws, 2):
            columns, rows = draw_sides(height * width, self.scale, self.ratio, *draws[at : at + 2])
            if 0 < rows <= height and 0 < columns <= width:
                return pick(draws[0], height - rows), pick(draws[1], width - columns), rows, columns
        rows = max(round(width / self.ratio[0]), 1) if width / height < self.ratio[0] else height
        columns = max(round(height * self.ratio[1]), 1) if width / height > self.ratio[1] else width
        return (height - rows) // 2, (width - columns) // 2, rows, columns

    def edit(self, pixels: Pixels, draws: list[float], mask: bool) -> Pixels:
        return self.resize(super().edit(pixels, draws, mask), self.size, mask)


def draw_sides(
    area: int, scale: Sequence[float], ratio: Sequence[float], share: float, shape: float
) -> tuple[int, int]:
    """Two sides whose product is uniform in `scale`, and whose ratio is log-uniform in `ratio`."""
    product = area * (scale[0] + share * (scale[1] - scale[0]))
    quotient = ratio[0] * (ratio[1] / ratio[0]) ** shape
    return round(math.sqrt(product * quotient)), round(math.sqrt(product / quotient))


@stage
class RandomHorizontalFlip(ImageTransform):
    p: float = 0.5

    runs_on_device, most_stacked, draws = True, SMALL, 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._numbers("p", 1, low=0, high=1)

    def edit(self, pixels: Pixels, draws: list[float], mask: bool) -> Pixels:
        return pixels[..., ::-1, :] if draws[0] < self.p else pixels

    def edit_stack(self, images: Tensor, draws: np.ndarray, mask: bool) -> Tensor:
        chosen = beside(torch.from_numpy(draws[:, 0] < self.p), images.device)
        signed = images.view(torch.int16) if images.dtype == torch.uint16 else images  # for `flip`
        chosen = chosen.view(-1, *[1] * (images.ndim - 1))
        return torch.where(chosen, signed.flip(-2), signed).view(images.dtype)
