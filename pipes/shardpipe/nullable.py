"""A typed column with nulls."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self, final

import numpy as np
from numpy.typing import NDArray

from shardpipe.block import Block, Ints, join


@final
@dataclass(slots=True, eq=False)
class Nullable(Block):
    """The rows of `values`, with None where not `valid`. What `values` holds there is unused."""

    values: Block  # as long as `valid`
    valid: NDArray[np.bool_]  # (rows,)

    def __len__(self) -> int:
        return len(self.valid)

    def rows(self) -> list[Any]:
        rows = list(self.values.rows())
        for i in np.flatnonzero(~self.valid).tolist():
            rows[i] = None
        return rows

    def cut(self, start: int, stop: int) -> Block:
        return nullable(self.values.cut(start, stop), self.valid[start:stop])

    def take(self, index: Ints) -> Block:
        return nullable(self.values.take(index), self.valid[index])

    def nbytes(self) -> int:
        return self.values.nbytes() + self.valid.nbytes

    def form(self) -> Hashable:
        return Nullable, self.values.form()

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Block:
        values = join([block.values for block in blocks])
        return Nullable(values, np.concatenate([block.valid for block in blocks]))


def nullable(values: Block, valid: NDArray[np.bool_]) -> Block:
    """`values` itself if nothing is null, since every stage is fastest on a plain column."""
    return values if valid.all() else Nullable(values, valid)
