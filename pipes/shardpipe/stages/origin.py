"""Saying in each row where it came from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shardpipe.block import Block, Columns, Objects
from shardpipe.node import RowStage, Work, stage
from shardpipe.stages.columns import Selection

ORIGIN = "__origin__"


@stage
class WithOrigin(RowStage):
    reads_places = True

    def __repr__(self) -> str:
        return "with_origin()"

    @property
    def slice_bytes(self) -> int:
        return 2**18  # it makes two dicts for each row

    def apply(self, blocks: Sequence[Block], work: Work) -> Block:
        block = blocks[0]
        origins = work.origins()
        if isinstance(block, Columns) and block.kind is dict:
            return Selection((ORIGIN,)).write(block, Objects(origins))
        return Objects(list(map(_with, block.rows(), origins)))


def _with(row: Any, origin: dict[str, Any]) -> dict[str, Any]:
    return {**row, ORIGIN: origin} if isinstance(row, dict) else {"value": row, ORIGIN: origin}
