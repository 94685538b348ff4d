"""One column of all a plan's rows, for the stages whose order depends on its values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.core.block import Block, Dense
from shardpipe.core.errors import add_context
from shardpipe.core.fingerprint import digest, has_functions
from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node, rewrite
from shardpipe.core.protocols import Applying, Reading, readers_of
from shardpipe.execution.run import run
from shardpipe.stages.packing.lengths import keeps, kept
from shardpipe.stages.shapes.samples import picked

if TYPE_CHECKING:
    import pyarrow as pa

Arrays = Iterator[NDArray[Any]]


def check_fixed(node: Node, caller: str) -> None:
    """Raise unless each position has the same row in every epoch and on every rank."""
    if not node.info.indexed or node.info.size in (None, ENDLESS):
        raise TypeError(
            f"{caller} needs a finite, indexed pipe; put it before filter, flatmap, mix and "
            "cycle, and use from_sequence in place of from_iterable"
        )
    if not node.info.settled:
        raise ValueError(f"{caller} must come before sharding_filter, or it varies with ranks")
    if moving := [n for n in node.walk() if n.traits.random and not n.traits.one_to_one]:
        raise ValueError(
            f"{caller} must come before {moving[0]!r} at {moving[0].site}, which moves the rows "
            "in each epoch"
        )


def _narrow(node: Node, name: Hashable) -> Node:
    """Without the stages that leave the column alone, and with as few others read as can be."""
    if isinstance(node, Reading):
        return replace(node, source=node.source.selecting([name]))
    if keeps(node, name):
        return _narrow(node.input, name)
    if isinstance(node, Applying):
        return node
    return node.on(*(_narrow(source, name) for source in node.inputs))


def _to_arrow(block: Block) -> pa.Array:
    import pyarrow as pa

    from shardpipe.formats.tables.arrow_columns import Texts

    if isinstance(block, Texts):
        return block.array
    if isinstance(block, Dense) and block.tensor.ndim == 1:
        tensor = block.tensor.detach().cpu()
        return pa.array((tensor.double() if tensor.is_floating_point() else tensor).numpy())
    rows = block.rows()
    if rows and isinstance(rows[0], torch.Tensor | np.ndarray):
        rows = [row.tolist() for row in rows]
    if pa.types.is_nested((array := pa.array(rows)).type):
        raise TypeError(f"expected one number or text in each row, got {rows[0]!r:.60}")
    return array


class ColumnTable:
    """An array that `build` makes of a column's values, which it gets a run of rows at a time.

    If the plan only reads files, the array is built once and mapped from the cache folder.
    `key` names `build`, and the version of what it makes.
    """

    def __init__(
        self,
        node: Node,
        name: Hashable,
        build: Callable[[Iterator[pa.Array]], Arrays],
        dtype: str,
        key: str,
    ) -> None:
        self._plan, self._name, self._build, self._dtype = _narrow(node, name), name, build, dtype
        stored = all(reader.version is not None for reader in readers_of(self._plan))
        self._key = None
        if stored and not has_functions(self._plan):
            self._key = digest(self._plan, name, key)
        self.array = self._load()

    def __getstate__(self) -> dict[str, Any]:
        if self._key:
            return {**vars(self), "array": None}
        return {"_key": None, "array": torch.from_numpy(self.array)}  # which workers can share

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.array = self._load() if self._key else state["array"].numpy()

    def _load(self) -> NDArray[Any]:
        if self._key:
            return kept(self._key, self._dtype, lambda: self._build(self._scan()))
        return np.concatenate([*self._build(self._scan())], dtype=self._dtype)

    def _scan(self) -> Iterator[pa.Array]:
        plan = rewrite(self._plan, lambda node: node)  # a copy is a pass of its own
        with run(plan, 0) as runner:
            for chunk in runner.open(plan, None):
                try:
                    values = _to_arrow(picked(chunk.block, self._name))
                except Exception as error:
                    add_context(error, f"in column {self._name!r}, from {chunk.where(0)} on")
                    raise
                yield values


def number_values(column: Iterable[pa.Array]) -> Arrays:
    """Equal values get equal numbers, from 0 up. Nulls and NaN count as one value."""
    numbers: dict[Any, int] = {}
    for values in column:
        coded = values.dictionary_encode(null_encoding="encode")
        distinct = (value if value == value else None for value in coded.dictionary.to_pylist())
        own = [numbers.setdefault(value, len(numbers)) for value in distinct]
        yield np.array(own, np.min_scalar_type(len(numbers)))[coded.indices.to_numpy()]
