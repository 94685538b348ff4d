"""The layouts that images come in, and the memory that results go to."""

from __future__ import annotations

import threading
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from shardpipe import kernels
from shardpipe.core import buffers

Pixels: TypeAlias = NDArray[Any]  # (h, w, c) or (t, h, w, c), with any strides
Layout: TypeAlias = Literal["hwc", "chw", "hw"]  # of the last axes
_MOST_CHANNELS = 4


def find_layout(shape: tuple[int, ...], floats: bool, image: tuple[int, ...] = ()) -> Layout:
    """A sample's layout. `image` is the `h w c` shape of the first column, if this is another."""
    if len(shape) == 2 or (image and shape == image[:-1]):
        return "hw"
    if len(shape) not in (3, 4) or 0 in shape:
        raise ValueError(f"expected an h w c image or a t h w c clip, got the shape {tuple(shape)}")
    # `Normalize` gives floats with their channels first.
    first = shape[-3] <= _MOST_CHANNELS and (floats or shape[-1] > _MOST_CHANNELS)
    return "chw" if first else "hwc"


def channels_last(array: Any, layout: Layout) -> Any:
    """A view of an array or a tensor."""
    if layout == "chw":
        return array.swapaxes(-3, -2).swapaxes(-2, -1)
    return array[..., None] if layout == "hw" else array


def laid_out(array: Any, layout: Layout) -> Any:
    """The inverse of `channels_last`."""
    if layout == "chw":
        return array.swapaxes(-2, -1).swapaxes(-3, -2)
    return array[..., 0] if layout == "hw" else array


def copy(pixels: Pixels, out: Pixels) -> None:
    """NumPy would take several times as long over a flipped view."""
    if pixels.strides[-2] < 0 and pixels.dtype == np.uint8 and out.flags.c_contiguous:
        frames = np.ascontiguousarray(pixels[..., ::-1, :]).reshape(-1, *pixels.shape[-3:])
        kernels.pixels.mirror(frames, out.reshape(frames.shape))
    else:
        out[...] = pixels


def contiguous(pixels: Pixels) -> Pixels:
    """Memory that torch can take."""
    if not (pixels.flags.c_contiguous and pixels.flags.writeable and min(pixels.strides) >= 0):
        copy(pixels, pixels := np.empty(pixels.shape, pixels.dtype))
    return pixels


class Results:
    """One column's results. If `alike`, those like the first go straight into one tensor."""

    def __init__(self, count: int, alike: bool) -> None:
        self._rows: list[Any] = [None] * count
        self._alike, self._lock = alike, threading.Lock()
        self._stack: NDArray[Any] | None = None
        self.dtype: torch.dtype | None = None  # to view them as, where NumPy lacks it

    def reserve(self, row: int, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """The memory for one row. Threads may ask side by side."""
        with self._lock:
            if self._stack is None and self._alike:
                self._stack = buffers.empty((len(self._rows), *shape), dtype)
            stack = self._stack
            if stack is None or stack.shape[1:] != shape or stack.dtype != dtype:
                self._alike, self._rows[row] = False, buffers.empty(shape, dtype)
            else:
                self._rows[row] = stack[row]
        return self._rows[row]  # type: ignore[no-any-return]

    def finish(self) -> Tensor | list[Tensor]:
        """A row that reserved nothing is None."""
        return (
            self._to_tensor(self._stack) if self._alike else list(map(self._to_tensor, self._rows))
        )

    def _to_tensor(self, array: NDArray[Any] | None) -> Any:
        if array is None:
            return None
        return torch.from_numpy(array).view(self.dtype) if self.dtype else torch.from_numpy(array)
