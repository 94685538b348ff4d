"""A typed column with nulls."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardpipe.core.block import Block, Columns, Ints, Mixed, Objects, join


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


class ListWithNulls(list[Any]):
    """A row that would be a tensor but for the nulls in it. `collate` makes it one again."""

    def __init__(self, items: list[Any], dtype: DTypeLike, shape: Sequence[int] = ()) -> None:
        super().__init__(items)
        self.dtype, self.item_shape = dtype, list(shape)

    def cells(self) -> NDArray[Any]:
        """(items, *item_shape) objects. A null list is null in every cell."""
        return np.array([_spelled(item, self.item_shape) for item in self], object)


def _spelled(value: Any, shape: Sequence[int]) -> Any:
    return [_spelled(item, shape[1:]) for item in value or [None] * shape[0]] if shape else value


def nullable(values: Block, valid: NDArray[np.bool_]) -> Block:
    """`values` itself if nothing is null, since every stage is fastest on a plain column."""
    return values if valid.all() else Nullable(values, valid)


def with_nulls(block: Block, valid: NDArray[np.bool_]) -> Block:
    """`block`, which may have nulls already, with more of them."""
    if isinstance(block, Nullable):
        return nullable(block.values, block.valid & valid)
    return nullable(block, valid)


def unmixed(block: Block, *, one_batch: bool = False) -> Block:
    """A mixed block as one column, if its parts differ only in having nulls.

    In a block that is `one_batch`, rows may shape each other: a None takes the type of the rest,
    and dicts take the first one's order of keys.
    """
    if not isinstance(block, Mixed):
        return block
    typed: dict[int, Block] = {}
    index, valid = np.zeros(len(block), np.int64), np.zeros(len(block), bool)
    start = 0
    for i, part in enumerate(block.parts):
        if one_batch and isinstance(part, Objects) and all(row is None for row in part.rows()):
            continue
        own = block.which == i
        typed[i], valid[own] = (
            (part.values, part.valid) if isinstance(part, Nullable) else (part, 1)
        )
        index[own] = np.arange(start, start := start + len(part))
    parts = list(typed.values())
    if len({part.form() for part in parts}) == 1:
        return with_nulls(join(parts).take(index), valid)
    tables = [part for part in parts if isinstance(part, Columns) and part.kind is dict]
    if one_batch and len(tables) == len(parts) and len({frozenset(t.columns) for t in tables}) == 1:
        names = cast(Columns, typed.get(int(block.which[0]), tables[0])).columns
        columns = {name: join([table.columns[name] for table in tables]) for name in names}
        return with_nulls(Columns(columns).take(index), valid)
    return block
