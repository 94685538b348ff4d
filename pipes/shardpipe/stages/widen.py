"""Token ids as int64. It is a stage of its own so that they can be moved while still narrow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field, replace

import numpy as np
import torch

from shardpipe.core import buffers
from shardpipe.core.block import Block, Columns, Dense, Ragged
from shardpipe.core.blocks.views import Views
from shardpipe.core.node import INCIDENTAL, stage
from shardpipe.core.protocols import Context, RowStage
from shardpipe.core.transfer import DeviceTarget, sent


@stage
class Widen(RowStage):
    column: str
    target: DeviceTarget | None = field(default=None, metadata=INCIDENTAL)  # set by `to`

    def describe(self) -> str:
        return f"widen({self.column!r})"

    @property
    def slice_bytes(self) -> int:
        return 2**25  # its outputs are written once, and never read here

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        block = blocks[0]
        assert isinstance(block, Columns)
        return Columns({**block.columns, self.column: self._wide(block.columns[self.column])})

    def _wide(self, block: Block) -> Block:
        if isinstance(block, Ragged):
            return replace(block, values=self._wide(block.values))
        if isinstance(block, Views):  # windows of one length, which are copied only once
            (narrow,) = block.dtypes()
            laid = block.laid(narrow if self.target else np.dtype(np.int64))
            block = Dense(torch.from_numpy(laid.reshape(len(block), -1)))
            if not self.target:
                return block
        assert isinstance(block, Dense)
        (ids,) = sent([block.tensor], self.target.device) if self.target else [block.tensor]
        if not ids.is_cpu:
            return Dense(ids.long())
        return Dense(torch.from_numpy(buffers.empty(ids.shape, np.int64)).copy_(ids))
