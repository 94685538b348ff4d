"""Reading parts of samples, and nothing else, from arrays and from the sources that hold them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, join, part_order
from shardpipe.core.info import PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, stage
from shardpipe.core.protocols import Applying, Context, OnDevice, Reading, row_groups_of
from shardpipe.formats.arrays.fixed import ReadNpy
from shardpipe.formats.memory import FromArrays, block_of, indexed
from shardpipe.plan.split import FlagPadding
from shardpipe.stages.shapes.samples import ROW, picked
from shardpipe.storage.files import File


def crop(array: Any, row: tuple[int, ...], start: list[int], size: tuple[int, ...]) -> Block:
    part = array[(*row, *(slice(at, at + n) for at, n in zip(start, size, strict=True)))]
    return Dense(part[None].clone()) if isinstance(part, Tensor) else block_of(part[None].copy())


def crops(array: Any, rows: Tensor, starts: Tensor, size: tuple[int, ...]) -> Block:
    """One tile from each of these rows of the array, touching no other byte."""
    if not isinstance(array, Tensor) and type(array) not in (np.ndarray, np.memmap):
        pairs = zip(rows.tolist(), starts.tolist(), strict=True)
        return join([crop(array, (row,), start, size) for row, start in pairs])
    strides, axes = array.stride() if isinstance(array, Tensor) else array.strides, len(size)
    places = [n - own + 1 for n, own in zip(array.shape[1:], size, strict=False)]
    shape = len(array), *places, *size, *array.shape[axes + 1 :]  # (row, *start, *a tile's axes)
    stride = *strides[: axes + 1], *strides[1:]
    if isinstance(array, Tensor):
        view = array.as_strided(shape, stride)
        return Dense(indexed(view, rows, *starts.unbind(1)).contiguous())
    tiles = np.lib.stride_tricks.as_strided(array, shape, stride, writeable=False)
    return block_of(tiles[rows.numpy(), *starts.numpy().T])


@stage
class Unread(Reading, OnDevice):
    """A source that gives row numbers in the place of the columns that `Tile` will read."""

    source: FromArrays | ReadNpy
    names: tuple[Hashable, ...]

    def fingerprint(self) -> str:
        return self.source.fingerprint()

    @property
    def files(self) -> Sequence[File]:
        return self.source.files

    def length(self, *sizes: Size) -> Size:
        return self.source.length()

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(device=self.source.info.device)

    @property
    def output_device(self) -> torch.device | None:
        return self.source.info.device

    @property
    def version(self) -> str | None:
        return self.source.version

    def prepare(self) -> None:
        self.source.prepare()

    def where(self, position: int) -> str:
        return self.source.where(position)

    def origin(self, position: int) -> tuple[str | None, int]:
        return self.source.origin(position)

    @cached_property
    def _stored(self) -> dict[Hashable, Any]:
        source = self.source
        stored = source.arrays if isinstance(source, FromArrays) else source.columns
        return {ROW if name is None else name: each for name, each in stored.items()}

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        numbers = Dense(context.at.positions)
        if ROW in self._stored:
            return numbers
        rest: Any = {name: each for name, each in self._stored.items() if name not in self.names}
        read = type(self.source)((), rest, site=self.site).apply([], context) if rest else None
        return Columns(
            {n: picked(read, n) if read and n in rest else numbers for n in self._stored}
        )

    def crops(self, name: Hashable, rows: Tensor, starts: Tensor, size: tuple[int, ...]) -> Block:
        stored = self._stored[name]
        if isinstance(self.source, FromArrays):
            return crops(stored, rows, starts, size)
        files = stored.firsts.searchsorted(rows.numpy(), "right") - 1
        parts = []
        for file in np.unique(files).tolist():
            own = torch.from_numpy(files == file)
            within = rows[own] - int(stored.firsts[file])
            parts.append(crops(stored.array(file), within, starts[own], size))
        order = part_order(files)
        return join(parts).take(order) if len(parts) > 1 else parts[0]


def only_picks(node: Node) -> bool:
    # The flag of uneven="pad" is put in after a plan is built, and touches no other column.
    untouched = not isinstance(node, Applying) or isinstance(node, FlagPadding)
    return len(node.inputs) == 1 and untouched and not node.traits.streams


def source_of(node: Node) -> Node:
    return source_of(node.input) if only_picks(node) else node


def left_unread(node: Node, names: tuple[Hashable, ...]) -> Node:
    if only_picks(node):
        return node.on(left_unread(node.input, names))
    if isinstance(node, FromArrays | ReadNpy) and row_groups_of(node) is None:
        unread = Unread((), node, names, site=node.site)
        if all(name in unread._stored for name in names):  # not so for a structured array's fields
            return unread
    return node
