"""Saying in each row where it came from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shardpipe.core.block import Block, Columns, Objects
from shardpipe.core.columns import Selection
from shardpipe.core.node import stage
from shardpipe.core.protocols import Context, RowStage

ORIGIN = "__origin__"


@stage
class WithOrigin(RowStage):
    reads_origins = True
    slice_bytes = 2**18  # it makes two dicts for each row

    def describe(self) -> str:
        return "with_origin()"

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return attach_origins(blocks[0], context.origins())


def attach_origins(block: Block, origins: list[Any]) -> Block:
    if isinstance(block, Columns) and block.kind is dict:
        return Selection((ORIGIN,)).write(block, Objects(origins))
    rows = (row if isinstance(row, dict) else {"value": row} for row in block.rows())
    return Objects([{**row, ORIGIN: origin} for row, origin in zip(rows, origins, strict=True)])
