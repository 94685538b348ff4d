"""The `collate` stage, and the checks of its options."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field
from itertools import pairwise
from typing import Any

import numpy as np

from shardpipe.core.block import Block, Objects, Ragged
from shardpipe.core.errors import each, integer
from shardpipe.core.info import PlanInfo
from shardpipe.core.node import INCIDENTAL, Node, format_call, stage
from shardpipe.core.protocols import Context, RowStage
from shardpipe.stages.collate.blocks import BlockCollator
from shardpipe.stages.collate.flattening import flatten
from shardpipe.stages.collate.rows import LISTED, check_batch


@stage
class Collate(RowStage):
    ragged: str | None = None
    pad: Any = 0
    fill_null: Any = None
    # These reach the names of caches through `describe`, and so only where they are given.
    lengths: bool = field(default=False, metadata=INCIDENTAL)
    max_length: Any = field(default=None, metadata=INCIDENTAL)
    left: bool = field(default=False, metadata=INCIDENTAL)
    dim: Any = field(default=None, metadata=INCIDENTAL)

    weighed = False

    def describe(self) -> str:
        return format_call(
            "collate",
            ragged=self.ragged,
            pad=self.pad or None,
            fill_null=self.fill_null,
            lengths=self.lengths,
            max_length=self.max_length,
            side=self.left and "left",
            dim=self.dim,
        )

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(batch_axes=info.batch_axes + 1)

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        padding = self.lengths, self.max_length, self.left, self.dim
        block, root = blocks[0], BlockCollator(self.ragged, self.pad, self.fill_null, *padding)
        if isinstance(block, Ragged) and not block.stacked:
            return root.of_runs(block.values, block.offsets)
        return Objects(each(lambda batch: root.of_rows(check_batch(batch)), block.rows()))


@stage
class FlatCollate(Collate):
    """Puts a batch's sequences end to end, as transformers takes them."""

    ragged: str | None = "jagged"

    def describe(self) -> str:
        return format_call("collate", format="transformers")

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        if isinstance(block := blocks[0], Ragged) and not block.stacked:
            runs = [block.values.cut(*bounds) for bounds in pairwise(block.offsets.tolist())]
            return Objects(each(flatten, runs))
        return Objects(each(lambda batch: flatten(Objects(check_batch(batch))), block.rows()))


def _plain(value: Any, option: str, kinds: Any, wanted: str) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(own, option, kinds, wanted) for name, own in value.items()}
    value = (
        value.item() if isinstance(value, np.generic) and value.dtype.kind not in "mM" else value
    )
    if not isinstance(value, kinds) or (isinstance(value, list) and value):
        raise TypeError(f"collate({option}) must be {wanted} or a dict by column, got {value!r}")
    return value


def _integers(value: Any, option: str, least: int | None = None) -> Any:
    if isinstance(value, Mapping):
        return {name: _integers(own, option, least) for name, own in value.items()}
    return None if value is None else integer(value, f"collate({option})", least)


def build_collate(
    node: Node,
    ragged: str | None,
    pad: Any,
    fill_null: Any,
    lengths: bool = False,
    max_length: Any = None,
    side: str = "right",
    dim: Any = None,
    format: str | None = None,
) -> Collate:
    if ragged not in (None, "pad", "jagged"):
        raise ValueError(f'collate(ragged) must be "pad" or "jagged", got {ragged!r}')
    if side not in ("left", "right"):
        raise ValueError(f'collate(side) must be "left" or "right", got {side!r}')
    if format not in (None, "transformers"):
        raise ValueError(f'collate(format) must be "transformers", got {format!r}')
    if lengths or max_length is not None or side == "left":
        if ragged == "jagged":
            raise ValueError('collate\'s lengths=, max_length= and side= need ragged="pad"')
        ragged = "pad"
    elif dim is not None:
        raise ValueError('collate(dim) does nothing without lengths=, max_length= or side="left"')
    pad = _plain(pad, "pad", int | float, "a number")
    if pad != 0 and ragged != "pad":
        raise ValueError(f'collate(pad={pad!r}) pads nothing without ragged="pad"')
    if format:
        if ragged or fill_null is not None:
            raise ValueError('collate(format="transformers") pads nothing, and takes no options')
        return FlatCollate((node,))
    kinds = int, float, list, type(None), *LISTED
    fill_null = _plain(fill_null, "fill_null", kinds, "a number, text, a time, []")
    max_length, dim = _integers(max_length, "max_length", 1), _integers(dim, "dim")
    return Collate((node,), ragged, pad, fill_null, bool(lengths), max_length, side == "left", dim)
