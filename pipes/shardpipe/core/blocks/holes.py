"""Going on past bad rows. They leave holes, so that no other row changes its place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self, final

import numpy as np
from numpy.typing import NDArray

from shardpipe.core.block import Block, Ints, join


@final
@dataclass(slots=True, eq=False)
class Holed(Block):
    """`values` are the rows that are `present`. No stage sees one: the runtime unwraps it."""

    values: Block
    present: NDArray[np.bool_]
    skipped: list[tuple[Any, ...]]  # for each row, the failures that were skipped in making it

    @staticmethod
    def of(block: Block) -> Holed:
        if isinstance(block, Holed):
            return block
        return Holed(block, np.ones(len(block), bool), [()] * len(block))

    def __post_init__(self) -> None:
        if isinstance(inner := self.values, Holed):  # the stage that made them left holes too
            self.values, self.present = inner.values, self.present.copy()
            self.present[self.present] = inner.present

    def __len__(self) -> int:
        return len(self.present)

    def rows(self) -> list[Any]:
        return self.values.rows()

    def cut(self, start: int, stop: int) -> Block:
        low, high = (int(self.present[:end].sum()) for end in (start, stop))
        return Holed(self.values.cut(low, high), self.present[start:stop], self.skipped[start:stop])

    def take(self, index: Ints) -> Block:
        present = self.present[index]
        values = self.values.take(np.cumsum(self.present)[index[present]] - 1)
        return Holed(values, present, [self.skipped[row] for row in index.tolist()])

    def nbytes(self) -> int:
        return self.values.nbytes()

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Block:
        present = np.concatenate([block.present for block in blocks])
        skipped = list(chain.from_iterable(block.skipped for block in blocks))
        return Holed(join([block.values for block in blocks]), present, skipped)


def join_holed(blocks: Sequence[Block]) -> Block:
    """`join`, for blocks of which some may have holes."""
    holed = any(isinstance(block, Holed) for block in blocks)
    return join([Holed.of(block) for block in blocks] if holed else blocks)
