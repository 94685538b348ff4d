"""Saying in each row where it came from."""

from __future__ import annotations

from collections.abc import Sequence

from shardpipe.core.block import Block, Columns, Objects
from shardpipe.core.columns import Selection
from shardpipe.core.node import stage
from shardpipe.core.protocols import Context, RowStage

ORIGIN = "__origin__"


@stage
class WithOrigin(RowStage):
    reads_origins = True

    def describe(self) -> str:
        return "with_origin()"

    @property
    def slice_bytes(self) -> int:
        return 2**18  # it makes two dicts for each row

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        block = blocks[0]
        origins = context.origins()
        if isinstance(block, Columns) and block.kind is dict:
            return Selection((ORIGIN,)).write(block, Objects(origins))
        return Objects(
            [
                {**row, ORIGIN: origin} if isinstance(row, dict) else {"value": row, ORIGIN: origin}
                for row, origin in zip(block.rows(), origins, strict=True)
            ]
        )
