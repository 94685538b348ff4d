"""Grouping rows into lists, with equally many on every rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from shardpipe.core.block import Block, Ints, Ragged, offsets_of, spans
from shardpipe.core.chunk import Chunk, Cursor, regroup
from shardpipe.core.errors import integer
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import (
    ENDLESS,
    Context,
    Node,
    Positions,
    Request,
    Size,
    StreamContext,
    format_call,
    stage,
)


@stage
class Batch(Node):
    """With `divided`, `rows` is for all ranks together until they are known."""

    rows: int
    drop_last: bool
    divided: bool = False

    keeps_order = allows_gaps = True
    weighed = False

    def __repr__(self) -> str:
        size = f"global_size={self.rows}" if self.divided else self.rows
        return format_call("batch", size, drop_last=self.drop_last)

    def _plain(self, size: int) -> int:
        return size // self.rows if self.drop_last else -(-size // self.rows)

    @cached_property
    def _steps(self) -> int | None:
        """The steps that all ranks take, where their rows differ and this stage can even them."""
        least, most = self.input.spread
        if not self.input.strict or least is None or most in (None, least, ENDLESS):
            return None
        if not self.indexed:
            return None
        steps = self._plain(least if self.drop_last else most or 0)
        return steps if steps <= least else None

    def length(self, *sizes: Size) -> Size:
        if sizes[0] is None:
            return None
        return self._plain(sizes[0]) if self._steps is None else self._steps

    @cached_property
    def settled(self) -> bool:
        return not self.divided and self.input.settled

    @cached_property
    def rows_per_output(self) -> int:
        return self.input.rows_per_output * self.rows

    def _cuts(self, steps: Ints) -> Ints:
        """Where these steps start. A short rank leaves one row for each step still to come."""
        cuts, size = steps * self.rows, self.input.size or 0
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

    def apply(self, blocks: Sequence[Block], work: Context) -> Block:
        assert work.offsets[0] is not None
        return Ragged(blocks[0], work.offsets[0])

    def stream(self, flow: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        for chunk in regroup(flow.open(self.input, cursor), self.rows):
            count = len(chunk)
            if self.drop_last and count < self.rows:
                return
            offsets = np.arange(0, count + self.rows, self.rows)
            offsets[-1] = count
            block = Ragged(chunk.block, offsets)
            yield chunk.derive(block, offsets[:-1], partial(_mark, chunk.cursor, offsets))

    @cached_property
    def regrouped(self) -> bool:
        return True

    @cached_property
    def behind(self) -> int:
        return -(-self.input.behind // self.rows)

    def position(self, count: int) -> int | None:
        if count < 0:
            return None
        count = min(count, self.spread[1] or 0)
        if self._steps is not None and not self.drop_last and count < self._steps:
            least, left = self.input.spread[0], self._steps - count
            if (least or 0) - left < count * self.rows:
                return self.input.position(-left)
        return self.input.position(count * self.rows)


def _mark(cursor: Callable[[int], Cursor], offsets: Ints, count: int) -> Cursor:
    return cursor(int(offsets[count]))


def build_batch(node: Node, size: int | None, global_size: int | None, drop_last: bool) -> Batch:
    if (size is None) == (global_size is None):
        raise TypeError("batch takes either a batch_size for each rank or a global_size for all")
    if size is None:
        return Batch((node,), integer(global_size, "batch(global_size)", 1), bool(drop_last), True)
    return Batch((node,), integer(size, "batch(batch_size)", 1), bool(drop_last))
