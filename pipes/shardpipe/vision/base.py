"""`ImageTransform`, and the pass that takes each image through several while it is in the cache.

A transform by itself is a pass of one, so fusing them can change no value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import field
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Ints
from shardpipe.core.errors import integer
from shardpipe.core.node import stage
from shardpipe.media.images import Jpeg
from shardpipe.vision.arguments import Checked
from shardpipe.vision.arrays import (
    Layout,
    Pixels,
    Results,
    channels_last,
    contiguous,
    copy,
    find_layout,
    laid_out,
)

Column = Tensor | Sequence[Any]
SMALL = 2**14  # values in an image


@stage
class ImageTransform(Checked):
    """The first `images` columns are pictures. The others are masks, such as ids or depths.

    A subclass defines `edit`, or `edit_stack`, which a device needs, or both. All columns of a row
    have one size and get the same draws, which keeps them aligned.
    """

    images: int = field(default=1, kw_only=True)

    runs_on_device: ClassVar[bool] = False
    most_stacked: ClassVar[int] = 0  # values in an image that is quicker to edit as one of a stack
    draws: ClassVar[int] = 0  # the uniform numbers that it takes for each row
    edits_masks: ClassVar[bool] = True
    gives_planes: ClassVar[bool] = False  # `store` puts the channels first, which ends a pass

    def __post_init__(self) -> None:
        self._settle(images=integer(self.images, self._label("images"), 0), random=self.draws > 0)
        self._settle(cost="device" if self.runs_on_device else "nogil")

    def __call__(self, *columns: Column, seeds: Ints) -> tuple[Column, ...]:
        return edit_columns([self], columns, [seeds])

    @property
    def fixes_size(self) -> bool:
        return False

    def rows_read(self, height: int, width: int, draws: list[float]) -> int:
        """How many of an image's first rows `edit` looks at."""
        return height

    def edit(self, pixels: Pixels, draws: list[float], mask: bool) -> Pixels:
        """One sample. The result may be a view of it."""
        stack = torch.from_numpy(contiguous(pixels)[None])
        return self.edit_stack(stack, np.array([draws]), mask)[0].numpy()

    def edit_stack(self, images: Tensor, draws: np.ndarray, mask: bool) -> Tensor:
        """Many samples, with their channels last."""
        raise NotImplementedError

    def store(self, pixels: Pixels, layout: Layout, results: Results, row: int) -> None:
        _store(pixels, layout, results, row)

    def touches(self, column: int) -> bool:
        return self.edits_masks or column < self.images


def _store(pixels: Pixels, layout: Layout, results: Results, row: int) -> None:
    out = results.reserve(row, laid_out(pixels, layout).shape, pixels.dtype)
    copy(pixels, channels_last(out, layout))


def edit_columns(
    chain: Sequence[ImageTransform],
    columns: Sequence[Column],
    seeds: Sequence[Ints],
    each: Callable[..., Any] = map,
) -> tuple[Column, ...]:
    """Run the transforms in turn, each with its own seeds. `each` may share out the rows.

    A cell may be a `partial` that gives the image, or a `Jpeg` of which only some rows are needed.
    """
    draws = [own.uniform(given, own.draws).numpy() for own, given in zip(chain, seeds, strict=True)]
    stacks = [column for column in columns if isinstance(column, Tensor)]
    if not all(is_plain(column if isinstance(column, Tensor) else column[0]) for column in columns):
        if not all(own.runs_on_device for own in chain):
            raise TypeError(
                "crops and resizes take CPU tensors, not bfloat16; put them before to()"
            )
        if len(stacks) == len(columns):
            return _edit_stacks(chain, stacks, draws)
        rows = [
            _edit_stacks(chain, [cell[None] for cell in row], [own[i : i + 1] for own in draws])
            for i, row in enumerate(zip(*columns, strict=True))
        ]
        return tuple([cell[0] for cell in column] for column in zip(*rows, strict=True))
    most = min(own.most_stacked for own in chain)
    if len(stacks) == len(columns) and 0 < math.prod(stacks[0].shape[1:]) <= most:
        return _edit_stacks(chain, stacks, draws)

    count, fixed = len(seeds[0]), any(own.fixes_size for own in chain)
    results = [Results(count, fixed or isinstance(column, Tensor)) for column in columns]
    cells = [
        column.numpy(force=True) if isinstance(column, Tensor) else column for column in columns
    ]
    steps = list(zip(chain, (own.tolist() for own in draws), strict=True))
    list(each(partial(_edit_row, steps, cells, results), range(count)))
    return tuple(own.finish() for own in results)


def is_plain(value: Any) -> bool:
    """Whether NumPy can view it."""
    return not isinstance(value, Tensor) or (value.is_cpu and value.dtype != torch.bfloat16)


def _edit_row(
    steps: Sequence[tuple[ImageTransform, list[list[float]]]],
    columns: Sequence[Any],
    results: Sequence[Results],
    row: int,
) -> None:
    (first, first_draws), last = steps[0], steps[-1][0]
    image: tuple[int, ...] = ()
    for number, column in enumerate(columns):
        cell = column[row]() if isinstance(column[row], partial) else column[row]
        if isinstance(cell, Jpeg):
            layout: Layout = "hwc"
            pixels = cell.decode(rows=first.rows_read(*cell.shape[:2], first_draws[row]))
        else:
            pixels = _to_array(cell)
            layout = find_layout(pixels.shape, pixels.dtype.kind == "f", image)
            pixels = channels_last(pixels, layout)
        image = _check_size(pixels.shape, image)
        for own, draws in steps:
            if own.touches(number):
                pixels = own.edit(pixels, draws[row], number >= own.images)
        (last.store if last.touches(number) else _store)(pixels, layout, results[number], row)


def _edit_stacks(
    chain: Sequence[ImageTransform], stacks: Sequence[Tensor], draws: Sequence[np.ndarray]
) -> tuple[Tensor, ...]:
    results = []
    image: tuple[int, ...] = ()
    for number, stack in enumerate(stacks):
        layout = find_layout(stack.shape[1:], stack.is_floating_point(), image)
        stack = channels_last(stack, layout)
        image = _check_size(stack.shape[1:], image)
        for own, given in zip(chain, draws, strict=True):
            if own.touches(number):
                stack = own.edit_stack(stack, given, number >= own.images)
                layout = "chw" if own.gives_planes else layout
        results.append(laid_out(stack, layout).contiguous())
    return tuple(results)


def _to_array(cell: Any) -> Pixels:
    if isinstance(cell, Tensor):
        return cell.numpy(force=True)
    if type(cell) is np.ndarray or hasattr(cell, "__array_interface__"):  # as Pillow's images have
        return np.asarray(cell)
    remedy = "name its column with input_col=" if isinstance(cell, dict | tuple) else "decode() it"
    remedy = "skip_errors or filter leaves such rows out" if cell is None else remedy
    raise TypeError(f"expected an image, got a {type(cell).__name__}; {remedy}")


def _check_size(shape: tuple[int, ...], image: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the first column's shape."""
    if image and shape[-3:-1] != image[-3:-1]:
        raise ValueError(
            f"columns that share a draw need one height and width, got {tuple(image[-3:-1])} and "
            f"{tuple(shape[-3:-1])}; Resize one first, and decode them without min_size"
        )
    return image or shape
