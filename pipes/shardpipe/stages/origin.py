"""Saying in each row where it came from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from shardpipe.core.block import Block, Columns, Objects
from shardpipe.core.columns import Selection
from shardpipe.core.node import Context, Node, RowStage, stage

ORIGIN = "__origin__"


@stage
class WithOrigin(RowStage):
    reads_origins = True

    def __repr__(self) -> str:
        return "with_origin()"

    @property
    def slice_bytes(self) -> int:
        return 2**18  # it makes two dicts for each row

    def apply(self, blocks: Sequence[Block], work: Context) -> Block:
        block = blocks[0]
        origins = work.origins()
        if isinstance(block, Columns) and block.kind is dict:
            return Selection((ORIGIN,)).write(block, Objects(origins))
        return Objects(
            [
                {**row, ORIGIN: origin} if isinstance(row, dict) else {"value": row, ORIGIN: origin}
                for row, origin in zip(block.rows(), origins, strict=True)
            ]
        )


def origins_of(source: Node, positions: Tensor, label: str = "") -> list[dict[str, Any]]:
    """The origins of some of a source's rows. It is asked once for each file that has any."""
    name, rows = label or source.called, positions.numpy(force=True)
    places: Iterable[tuple[str | None, int]]
    if type(source).origin is Node.origin:
        return [{"source": name, "file": "", "row": row} for row in rows.tolist()]
    if source.file_offsets is None:
        places = map(source.origin, rows.tolist())
    else:
        starts = source.file_offsets[source.file_offsets.searchsorted(rows, "right") - 1]
        starts, which = np.unique(starts, return_inverse=True)
        files, firsts = zip(*map(source.origin, starts.tolist()), strict=True)
        rows = rows + (np.array(firsts) - starts)[which]
        places = zip(map(files.__getitem__, which.tolist()), rows.tolist(), strict=True)
    return [{"source": name, "file": file or "", "row": row} for file, row in places]
