"""Transforms that change the values of pixels, and leave masks alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardpipe import kernels
from shardpipe.core import buffers
from shardpipe.core.block import beside
from shardpipe.core.node import stage
from shardpipe.vision.arrays import Layout, Pixels, Results, contiguous, laid_out
from shardpipe.vision.base import SMALL, ImageTransform, is_plain
from shardpipe.vision.geometry import TRIES, draw_sides, pick

_WHITE = {torch.uint8: 255, torch.uint16: 65535}
_STORED_AS = {2: np.int16, 4: np.float32, 8: np.float64}  # by size, since NumPy has no bfloat16


def _white(dtype: torch.dtype) -> int:
    if not dtype.is_floating_point and dtype not in _WHITE:
        raise TypeError(f"{dtype} pixels have no fixed range; a mask goes after the image's column")
    return _WHITE.get(dtype, 1)


def _float_planes(images: Tensor) -> Tensor:
    planes = images.movedim(-1, -3)
    return planes.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


@stage
class Normalize(ImageTransform):
    """`(pixels / 255 - mean) / std`, with the channels first. Floats are not divided by 255."""

    mean: Any
    std: Any
    dtype: torch.dtype = field(default=torch.float32, kw_only=True)

    runs_on_device, most_stacked = True, 8 * SMALL
    edits_masks, gives_planes = False, True

    def __post_init__(self) -> None:
        super().__post_init__()
        mean, std = self._numbers("mean"), self._numbers("std", low=1e-30)
        if len(mean) != len(std):
            raise self._refuse("std", "as long as mean")
        if self.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise self._refuse("dtype", "float32, float16, bfloat16 or float64")
        self._settle(mean=mean, std=std, _lines={})

    def _line(self, dtype: torch.dtype, channels: int) -> Pixels:
        """(2, channels) float32: the factor, and what is added after it."""
        lines: dict[Any, Pixels] = vars(self)["_lines"]
        if (dtype, channels) not in lines:
            if len(self.mean) not in (1, channels):
                raise ValueError(f"an image has {channels} channels, and mean has {len(self.mean)}")
            line = np.array([np.full(len(self.std), 1 / _white(dtype)), np.negative(self.mean)])
            lines[dtype, channels] = (line / self.std * np.ones(channels)).astype(np.float32)
        return lines[dtype, channels]

    def edit(self, pixels: Pixels, draws: list[float], mask: bool) -> Pixels:
        return pixels

    def store(self, pixels: Pixels, layout: Layout, results: Results, row: int) -> None:
        shape, results.dtype = laid_out(pixels, "chw").shape, self.dtype
        out = results.reserve(row, shape, _STORED_AS[self.dtype.itemsize])
        if pixels.dtype == np.uint8 and self.dtype == torch.float32:
            self._write(pixels, out)
        else:
            made = self.edit_stack(torch.from_numpy(contiguous(pixels)), np.empty(0), False)
            torch.from_numpy(out).view(self.dtype).copy_(made.movedim(-1, -3))

    def _write(self, pixels: Pixels, out: Pixels) -> None:
        area, channels = math.prod(pixels.shape[-3:-1]), pixels.shape[-1]
        frames, line = (
            contiguous(pixels).reshape(-1, area, channels),
            self._line(torch.uint8, channels),
        )
        kernels.pixels.normalise(frames, line, out.reshape(-1, channels, area))

    def edit_stack(self, images: Tensor, draws: np.ndarray, mask: bool) -> Tensor:
        planes = images.movedim(-1, -3)
        if images.is_cpu and images.dtype == torch.uint8:
            self._write(images.numpy(), out := buffers.empty(planes.shape, np.float32))
            planes = torch.from_numpy(out)
        else:
            line = torch.from_numpy(self._line(images.dtype, images.shape[-1]))
            factor, shift = beside(line, images.device)[..., None, None]
            # In two steps, which round as the kernel's do.
            planes = _float_planes(images).mul_(factor).add_(shift)
        return planes.to(self.dtype).movedim(-3, -1)


@stage
class ColorJitter(ImageTransform):
    """Each argument is the largest change, or (least, most). They act in a random order."""

    brightness: Any = None
    contrast: Any = None
    saturation: Any = None
    hue: Any = None

    runs_on_device, most_stacked = True, SMALL
    draws, edits_masks = 8, False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _ADJUSTMENTS:
            centre, low, high = (0, -0.5, 0.5) if name == "hue" else (1, 0, math.inf)
            if getattr(self, name) is None:
                continue
            if len(self._items(name, (1, 2))) == 1:
                (most,) = self._numbers(name, low=0, high=high)
                self._settle(**{name: (max(centre - most, low), centre + most)})
            bounds = self._range(name, low, high)
            self._settle(**{name: None if bounds == (centre, centre) else bounds})

    def edit(self, pixels: Pixels, draws: list[float], mask: bool) -> Pixels:
        if pixels.dtype != np.uint8 or pixels.shape[-1] != 3:
            return super().edit(pixels, draws, mask)
        bounds = [getattr(self, name) for name in _ADJUSTMENTS]
        steps = np.array([step for step in np.argsort(draws[4:]) if bounds[step]], np.int64)
        pairs = zip(bounds, draws, strict=False)
        factors = np.array([_between(own, draw) if own else 0 for own, draw in pairs], np.float32)
        frames = contiguous(pixels).reshape(-1, math.prod(pixels.shape[-3:]))
        kernels.pixels.jitter(frames, steps, factors, results := np.empty_like(frames))
        return results.reshape(pixels.shape)

    def edit_stack(self, images: Tensor, draws: np.ndarray, mask: bool) -> Tensor:
        if (channels := images.shape[-1]) not in (1, 3):
            raise ValueError(f"ColorJitter takes 1 or 3 channels, got {channels}")
        if images.is_cpu and images.dtype == torch.uint8 and channels == 3:
            samples = zip(images.numpy(), draws.tolist(), strict=True)
            return torch.from_numpy(np.stack([self.edit(*own, mask=False) for own in samples]))
        white = _white(images.dtype)
        planes = _float_planes(images)
        for turn in draws[:, 4:].argsort(1).T:
            for number, (name, adjust) in enumerate(_ADJUSTMENTS.items()):
                rows, bounds = np.flatnonzero(turn == number), getattr(self, name)
                if not (bounds and len(rows)) or (channels == 1 and number > 1):
                    continue
                drawn = _between(bounds, draws[rows, number])
                factors = beside(torch.from_numpy(drawn).float(), images.device)
                index = beside(torch.from_numpy(rows), images.device)
                own = planes if len(rows) == len(planes) else planes[index]
                made = adjust(own, factors.view(-1, *[1] * (own.ndim - 1)), white).clamp_(0, white)
                made = made.floor_() if white > 1 else made
                planes = made if own is planes else planes.index_copy_(0, index, made)
        return planes.to(images.dtype).movedim(-3, -1)


def _between(bounds: tuple[float, float], draws: Any) -> Any:
    return bounds[0] + draws * (bounds[1] - bounds[0])


def _grey(planes: Tensor, white: int) -> Tensor:
    if planes.shape[-3] == 1:
        return planes
    red, green, blue = planes.split(1, -3)
    grey: Tensor = (red * 0.2989).add_(green * 0.587).add_(blue * 0.114)
    return grey.floor_() if white > 1 else grey


def _adjust_brightness(planes: Tensor, factors: Tensor, white: int) -> Tensor:
    return planes.mul_(factors)


def _adjust_contrast(planes: Tensor, factors: Tensor, white: int) -> Tensor:
    mean = _grey(planes, white).mean((-2, -1), keepdim=True, dtype=torch.float64).float()
    return planes.mul_(factors).add_(mean * (1 - factors))


def _adjust_saturation(planes: Tensor, factors: Tensor, white: int) -> Tensor:
    grey = _grey(planes, white)
    return planes.mul_(factors).add_(grey.mul_(1 - factors))


def _adjust_hue(planes: Tensor, turns: Tensor, white: int) -> Tensor:
    """To hue, chroma and value, and back. The hue is counted in sixths of a turn."""
    red, green, blue = planes.split(1, -3)
    value = planes.amax(-3, keepdim=True)
    chroma = value - planes.amin(-3, keepdim=True)
    others = torch.where(value == green, blue - red + chroma * 2, red - green + chroma * 4)
    hue = torch.where(value == red, green - blue, others).div_(chroma.clamp_min(1e-12))
    hue.add_(turns * 6)
    # A channel is full within a sixth of its own hue, and empty beyond two sixths.
    away = torch.cat([(hue + (9 - own)).remainder_(6) for own in (0, 2, 4)], -3)
    lack = away.sub_(3).abs_().sub_(1).clamp_(0, 1).mul_(chroma)
    return lack.neg_().add_(value + 0.5 * (white > 1))


_ADJUSTMENTS: dict[str, Callable[[Tensor, Tensor, int], Tensor]] = {
    "brightness": _adjust_brightness,
    "contrast": _adjust_contrast,
    "saturation": _adjust_saturation,
    "hue": _adjust_hue,
}


@stage
class RandomErasing(ImageTransform):
    """Fills a random box with `value`: a number, one for each channel, or "random" for noise."""

    p: float = 0.5
    scale: Any = (0.02, 0.33)
    ratio: Any = (0.3, 3.3)
    value: Any = 0.0

    runs_on_device, most_stacked = True, 8 * SMALL
    draws, edits_masks = 4 + 2 * TRIES, False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._numbers("p", 1, low=0, high=1)
        self._settle(scale=self._range("scale", 0, 1), ratio=self._range("ratio", 1e-9))
        if not (isinstance(self.value, str) and self.value == "random"):
            value = self._numbers("value")
            self._settle(value=value if value[1:] else value[0])

    def edit(self, pixels: Pixels, draws: list[float], mask: bool) -> Pixels:
        if found := self._place(pixels.shape, draws):
            pixels = pixels.copy("K")
            pixels[found[0]] = found[1].astype(pixels.dtype)  # or each value would be cast
        return pixels

    def edit_stack(self, images: Tensor, draws: np.ndarray, mask: bool) -> Tensor:
        images, shape = images.clone(), tuple(images.shape)
        pixels = (
            images.detach().numpy() if is_plain(images) else None
        )  # which is far quicker to index
        for row, own in enumerate(draws.tolist()):
            if not (found := self._place(shape, own)):
                continue
            if pixels is None:
                images[row][found[0]] = beside(torch.from_numpy(found[1]), images.device)
            else:
                pixels[row][found[0]] = found[1].astype(pixels.dtype)
        return images

    def _place(self, shape: tuple[int, ...], draws: list[float]) -> tuple[Any, Pixels] | None:
        """The box as an index, and what goes there; None if nothing is erased."""
        height, width, channels = shape[-3:]
        if isinstance(self.value, tuple) and len(self.value) != channels:
            raise ValueError(f"an image has {channels} channels, and value has {len(self.value)}")
        for at in range(4, self.draws, 2) if draws[0] < self.p else ():
            rows, columns = draw_sides(height * width, self.scale, self.ratio, *draws[at : at + 2])
            if rows < height and columns < width:
                top, left = pick(draws[1], height - rows), pick(draws[2], width - columns)
                box = np.s_[..., top : top + rows, left : left + columns, :]
                if self.value != "random":
                    return box, np.array(self.value, np.float32)
                noise = np.random.default_rng(int(draws[3] * 2**53))
                return box, noise.standard_normal((rows, columns, channels), np.float32)
        return None
