"""Reading one column of all a plan's rows, for the stages whose order depends on its values."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.core.block import Block, Dense, Objects
from shardpipe.core.errors import add_context
from shardpipe.core.fingerprint import digest, has_functions
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, copy_plan, rewrite, stage
from shardpipe.core.protocols import (
    Applying,
    Context,
    Reading,
    RowStage,
    positions,
    preparing,
    readers_of,
)
from shardpipe.core.slice_size import BURST_ROWS, SliceSizer
from shardpipe.core.source import BlockSource
from shardpipe.execution.failures import fail
from shardpipe.execution.locate import locate
from shardpipe.execution.task import NOTHING, Failure, Task
from shardpipe.plan.directives import SkipErrors
from shardpipe.stages.apply import Apply, MapColumns
from shardpipe.stages.decode import Decode
from shardpipe.stages.exclude import Exclude
from shardpipe.stages.origin import ORIGIN, WithOrigin
from shardpipe.stages.packing.measure import Longest, splits
from shardpipe.stages.rows import Map, RandomMap, SeededMap
from shardpipe.stages.shapes.samples import picked
from shardpipe.stages.widen import Widen
from shardpipe.storage.cache import cached
from shardpipe.storage.mapped import map_file

if TYPE_CHECKING:
    import pyarrow as pa

Arrays = Iterator[NDArray[Any]]
_FIELD = re.compile(r"(^|\.)json\.(?!gz$)|\.duration$")
_ROWS = 2**15  # that a scan announces, and reads at most, at a time


def check_fixed(node: Node, caller: str) -> None:
    """Raise unless each position has the same row in every epoch and on every rank."""
    if not node.info.finite:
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


def _list_writes(node: Node) -> Collection[Hashable]:
    """The columns that a map of named columns sets or drops; none for any other stage."""
    if isinstance(node, Apply):
        return node.outputs
    if isinstance(node, Map) and type(node) in (Map, SeededMap, RandomMap, MapColumns):
        return node.selection.inputs if node.selection.output is None else [node.selection.output]
    return ()


def keeps(node: Node, name: Hashable) -> bool:
    """Whether it is a one-to-one stage that is sure to leave the column's lengths alone."""
    if isinstance(name, Longest):
        return all(keeps(node, own) for own in name.names)
    if written := _list_writes(node):
        read = {name, *(outer for outer, _ in splits(name))}
        return isinstance(name, str) and read.isdisjoint(written)
    if isinstance(node, Decode):  # these are measured alike before and after it
        return isinstance(name, str) and bool(_FIELD.search(name))
    if isinstance(node, WithOrigin | Exclude):
        return name is not None
    return node.traits.one_to_one and (isinstance(node, Widen) or not isinstance(node, Applying))


def select_columns(source: BlockSource, names: Sequence[Hashable]) -> BlockSource:
    """Without other columns where it can, since they may hold sound or images."""
    narrow = source.selecting(names)
    outer = [next(splits(name), (name,))[0] for name in names]
    return source.selecting(outer) if narrow is source else narrow


@stage
class _Select(RowStage):
    names: frozenset[Hashable]

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return Objects(list(map(self._select, blocks[0].rows())))

    def _select(self, row: Any) -> Any:
        return {k: row[k] for k in row if k in self.names} if isinstance(row, Mapping) else row


def _narrow(node: Node, needed: set[Hashable]) -> Node:
    """Without the stages and columns that the `needed` ones do not depend on."""
    if isinstance(node, Reading):
        return replace(node, source=select_columns(node.source, sorted(needed, key=str)))
    names = {*needed, *(outer for name in needed for outer, _ in splits(name))}
    # These keep the lengths of the columns that they make, but not their values.
    if isinstance(node, Widen | WithOrigin):
        made = {node.column} if isinstance(node, Widen) else {ORIGIN, "value"}
        return node if made & names else _narrow(node.input, needed)
    if all(keeps(node, name) for name in needed):
        return _narrow(node.input, needed)
    if node.traits.random or not node.info.indexed:  # its draws depend on the stages before it
        return node
    if isinstance(node, Decode):
        source = _narrow(node.input, names | {"path"})  # which tells the type of `data`
        if node.columns is None:
            return node.on(_Select((source,), frozenset(names | {"path"})))
        columns = {name: mode for name, mode in node.columns.items() if name in names}
        return replace(node, inputs=(source,), columns=columns)
    if isinstance(node, Map) and (written := _list_writes(node)):
        return node.on(_narrow(node.input, needed - {*written} | {*node.selection.inputs}))
    if isinstance(node, Applying):
        return node
    return node.on(*(_narrow(source, needed) for source in node.inputs))


def _fill_holes(node: Node) -> Node:
    return node.input if isinstance(node, SkipErrors) or node.traits.leaves_holes else node


def scan(
    plan: Node, start: int, stop: int
) -> Iterator[tuple[Block, Failure | None, Callable[[int], str]]]:
    """Runs of a prepared plan's rows in epoch 0, each with any bad row after it, and their places.

    The plan must leave no holes.
    """

    def announce(first: int) -> Task:
        task = locate(plan, positions(first, min(first + _ROWS, stop), 0))
        task.announce()
        return task

    calls_user = any(node.traits.calls_user for node in plan.walk())
    sizer = SliceSizer(_ROWS, BURST_ROWS if calls_user else None)
    # Sources hear of the next task while this one runs.
    for task, _ in pairwise(chain(map(announce, range(start, stop, _ROWS)), [NOTHING])):
        done = 0
        while done < task.count:
            part = task.cut(done, min(done + sizer.size, task.count))
            block, weight, failure, _ = part.run()
            yield block, failure, part.where
            done += (count := len(block) + bool(failure))
            sizer.record(count, weight)


def kept(key: Any, dtype: str, build: Callable[[], Iterable[NDArray[Any]]]) -> NDArray[Any]:
    """Flat arrays end to end, mapped from the cache folder, where they are built once."""

    def write(path: Path) -> None:
        with open(path, "wb") as handle:
            handle.writelines(part.astype(dtype).data for part in build())

    with open(cached(f"lengths 1 {key!r}", write), "rb") as handle:
        return np.frombuffer(map_file(handle, handle.seek(0, 2)), dtype)


class ColumnTable:
    """An array that `build(plan, name)` makes of a column, when it is first asked for.

    Rows that `exclude` or `skip_errors` would leave out keep their places. If the plan only reads
    files, the array is built once and mapped from the cache folder. `key` names `build`, and the
    version of what it makes.
    """

    def __init__(
        self, node: Node, name: Hashable, build: Callable[[Node, Any], Arrays], dtype: str, key: str
    ) -> None:
        self.plan = rewrite(_narrow(node, {name}), _fill_holes)
        self._name, self._build, self._dtype, self._key = name, build, dtype, key

    @cached_property
    def _stored(self) -> bool:
        versions = [reader.version for reader in readers_of(self.plan)]
        return None not in versions and not has_functions(self.plan)

    @cached_property
    def array(self) -> NDArray[Any]:
        if self._stored:
            return kept(digest(self.plan, self._name, self._key), self._dtype, self._scan)
        return np.concatenate([np.empty(0, self._dtype), *self._scan()], dtype=self._dtype)

    def _scan(self) -> Arrays:
        with preparing(plan := copy_plan(self.plan)):
            yield from self._build(plan, self._name)

    def __getstate__(self) -> dict[str, Any]:
        # A worker maps a stored array itself, and can share a tensor.
        shared = None if self._stored else torch.from_numpy(self.array.view(np.uint8))
        return {**vars(self), "array": shared}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (tensor := state.pop("array")) is not None:
            self.array = tensor.numpy().view(state["_dtype"])
        vars(self).update(state)


def scan_values(plan: Node, name: Hashable) -> Iterator[pa.Array]:
    """A column of single values, a run of rows at a time."""
    for block, failure, where in scan(plan, 0, plan.info.size or 0):
        if failure:
            fail(failure, failure.place)
        try:
            values = _to_arrow(picked(block, name))
        except Exception as error:
            add_context(error, f"in column {name!r}, from {where(0)} on")
            raise
        yield values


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


def number_values(column: Iterable[pa.Array]) -> Arrays:
    """Equal values get equal numbers, from 0 up. Nulls and NaN count as one value."""
    numbers: dict[Any, int] = {}
    for values in column:
        coded = values.dictionary_encode(null_encoding="encode")
        distinct = (value if value == value else None for value in coded.dictionary.to_pylist())
        own = [numbers.setdefault(value, len(numbers)) for value in distinct]
        yield np.array(own, np.min_scalar_type(len(numbers)))[coded.indices.to_numpy()]
