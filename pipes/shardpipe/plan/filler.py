"""Padding for a stream that ends before the other ranks' do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import field, replace

import numpy as np
import torch

from shardpipe.core.block import Block, Ragged
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.info import Size
from shardpipe.core.node import Traits, stage
from shardpipe.core.protocols import StreamContext, Streaming
from shardpipe.plan.split import PAD, flagged


class NoRowsError(ValueError):
    """A rank has nothing to repeat, which is no fault if the others have nothing either."""


@stage
class Filler(Streaming):
    """The input's rows, then its last without end, flagged. The runtime stops the pass."""

    batch: int  # rows to an output of the pipe
    real: list[int] = field(default_factory=list, init=False)  # outputs with data, once known

    traits = Traits("select", keeps_order=True, streams=True, shares_cursor=True)

    def describe(self) -> str:
        return f'flag_padding("{PAD}")'

    def length(self, *sizes: Size) -> Size:
        return None

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        rows, last = 0, None
        for last in context.open(self.input, cursor):
            rows += len(last)
            yield replace(last, block=self._flagged(last.block, False))
        self.real.append(-(-rows // self.batch))
        end = last.cursor(len(last)) if last else cursor
        if not (last := last or next(context.open(self.input, None), None)):
            raise NoRowsError(
                f'this rank has no row to repeat for uneven="pad" at {self.site}; use fewer ranks'
            )
        repeats = last.take(np.full(self.batch, len(last) - 1), lambda count: end)
        while True:
            block = repeats.block.take(np.arange(self.batch))
            yield replace(repeats, block=self._flagged(block, True))

    def _flagged(self, block: Block, flag: bool) -> Block:
        if isinstance(block, Ragged) and not block.stacked:  # batches by length: flag each row
            return Ragged(self._flagged(block.values, flag), block.offsets)
        return flagged(block, torch.full((len(block),), flag, device="cpu"), self.info.batch_axes)
