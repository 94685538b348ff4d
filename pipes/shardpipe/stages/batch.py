"""Grouping rows into lists, with equally many on every rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from shardpipe.core.block import Block, Ints, Ragged, offsets_of, spans
from shardpipe.core.chunk import Chunk, Cursor, regroup
from shardpipe.core.errors import integer
from shardpipe.core.info import ENDLESS, PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, Traits, format_call, stage
from shardpipe.core.protocols import (
    Applying,
    Batching,
    Context,
    Indexed,
    Positions,
    Request,
    StreamContext,
    Streaming,
)
from shardpipe.plan.resume import Resumable, save_position


@stage
class Batch(Batching, Indexed, Applying, Streaming, Resumable):
    traits = Traits("batch", keeps_order=True, shares_cursor=True, regroups=True)
    allows_gaps = True
    weighed = False

    def describe(self) -> str:
        size = f"global_size={self.rows}" if self.divided else self.rows
        return format_call("batch", size, drop_last=self.drop_last)

    def _plain(self, size: int) -> int:
        return size // self.rows if self.drop_last else -(-size // self.rows)

    @cached_property
    def _steps(self) -> int | None:
        """The steps that all ranks take, where their rows differ and this stage can even them."""
        least, most = self.input.info.spread
        if not self.input.info.strict or least is None or most in (None, least, ENDLESS):
            return None
        if not self.input.info.indexed:
            return None
        steps = self._plain(least if self.drop_last else most or 0)
        return steps if steps <= least else None

    def length(self, *sizes: Size) -> Size:
        if sizes[0] is None:
            return None
        return self._plain(sizes[0]) if self._steps is None else self._steps

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(
            settled=info.settled and not self.divided,
            rows_per_output=info.rows_per_output * self.rows,
            behind=-(-info.behind // self.rows),
        )

    def _cuts(self, steps: Ints) -> Ints:
        """Where these steps start. A short rank leaves one row for each step still to come."""
        cuts, size = steps * self.rows, self.input.info.size or 0
        if size >= 2**63:
            return cuts
        if self._steps is None or self.drop_last:
            return np.minimum(cuts, size)
        return np.minimum(cuts, size - (self._steps - steps))

    def locate(self, at: Positions) -> Sequence[Request]:
        steps = at.positions.numpy()
        starts = self._cuts(steps)
        lengths = self._cuts(steps + 1) - starts
        offsets = offsets_of(lengths)
        epoch = at.epoch
        if not isinstance(epoch, int):
            epoch = epoch.repeat_interleave(torch.from_numpy(lengths))
        return [Request(Positions(torch.from_numpy(spans(starts, offsets)), epoch), offsets)]

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        assert context.offsets[0] is not None
        return Ragged(blocks[0], context.offsets[0])

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        for chunk in regroup(context.open(self.input, cursor), self.rows):
            count = len(chunk)
            if self.drop_last and count < self.rows:
                return
            offsets = np.arange(0, count + self.rows, self.rows)
            offsets[-1] = count
            block = Ragged(chunk.block, offsets)
            yield chunk.derive(block, offsets[:-1], partial(_mark, chunk.cursor, offsets))

    def save(self, count: int) -> int | None:
        if count < 0:
            return None
        count = min(count, self.info.spread[1] or 0)
        if self._steps is not None and not self.drop_last and count < self._steps:
            least, left = self.input.info.spread[0], self._steps - count
            if (least or 0) - left < count * self.rows:
                return save_position(self.input, -left)
        return save_position(self.input, count * self.rows)


def _mark(cursor: Callable[[int], Cursor], offsets: Ints, count: int) -> Cursor:
    return cursor(int(offsets[count]))


def build_batch(node: Node, size: int | None, global_size: int | None, drop_last: bool) -> Batch:
    if (size is None) == (global_size is None):
        raise TypeError("batch takes either a batch_size for each rank or a global_size for all")
    if size is None:
        return Batch((node,), integer(global_size, "batch(global_size)", 1), bool(drop_last), True)
    return Batch((node,), integer(size, "batch(batch_size)", 1), bool(drop_last))
