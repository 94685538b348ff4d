"""Turning lists of rows into tensors."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from shardpipe.block import Block, Columns, Dense, Ints, Objects, Ragged
from shardpipe.errors import Interrupted, each
from shardpipe.node import RowStage, Work, stage

Path = tuple[Any, ...]  # the keys that lead to a column


@stage
class Collate(RowStage):
    def apply(self, blocks: Sequence[Block], work: Work) -> Block:
        block = blocks[0]
        if isinstance(block, Ragged) and not block.stacked:
            return _stack_runs(block.values, block.offsets, ())
        return Objects(each(_stack_batch, block.rows()))


def _stack_runs(block: Block, offsets: Ints, path: Path) -> Block:
    """One batch from each run of rows, without building the rows."""
    if isinstance(block, Dense):
        return Ragged(block, offsets, stacked=True)
    if isinstance(block, Columns):
        columns, kind = {}, dict if block.kind is dict else list
        for name, column in block.columns.items():
            try:
                columns[name] = _stack_runs(column, offsets, (*path, name))
            except Interrupted as stop:
                if good := len(stop.done):
                    before = block.cut(0, int(offsets[good]))
                    stop.done = _stack_runs(before, offsets[: good + 1], path)
                raise
        return Columns(columns, kind)
    runs = [block.cut(start, stop) for start, stop in pairwise(offsets.tolist())]
    return Objects(each(partial(_stack_run, path=path), runs))


def _stack_run(run: Block, path: Path) -> Any:
    if isinstance(run, Dense | Columns):  # cut from a mixed block
        try:
            return _stack_runs(run, np.array([0, len(run)]), path).rows()[0]
        except Interrupted as stop:
            raise stop.cause from None
    return _stack(run.rows(), path)


def _stack_batch(batch: Any) -> Any:
    if not isinstance(batch, list | tuple):
        raise TypeError(f"collate takes lists of rows, got a {type(batch).__name__}; add batch()")
    if not batch:
        raise ValueError("collate got an empty batch; filter those out first")
    return _stack(list(batch), ())


def _stack(values: list[Any], path: Path) -> Any:
    """As `default_collate`, but refusing what it would drop, round or fail on without a name."""
    first, types = values[0], set(map(type, values))
    what = f"column {'.'.join(map(str, path))!r}" if path else "the batch"
    if types == {int} or types == {bool}:
        return torch.from_numpy(np.array(values, np.int64 if types == {int} else bool))
    if types <= {int, float, bool} and float in types:
        return torch.from_numpy(np.array(values, np.float64))
    if type(None) in types:
        raise ValueError(f"{what} has a None, which no tensor holds; replace it with map() first")
    if isinstance(first, str | bytes):
        return values
    if isinstance(first, Mapping):
        for value in values:
            if not isinstance(value, Mapping) or value.keys() != first.keys():
                found = list(value) if isinstance(value, Mapping) else type(value).__name__
                raise ValueError(f"{what} has rows with {list(first)} and rows with {found}")
        columns = {key: _stack([value[key] for value in values], (*path, key)) for key in first}
        return columns if type(first) is dict else _like(first, columns)
    if isinstance(first, Tensor | np.ndarray | list | tuple):
        shapes = {
            (len(value),) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))
            for value in values
        }
        if len(shapes) > 1:
            raise ValueError(
                f"{what} is ragged, with shapes {min(shapes)} and {max(shapes)}; pad or crop it "
                "with map() first, or pass collate a function of your own"
            )
    if isinstance(first, list | tuple):
        parts = [_stack(list(part), (*path, i)) for i, part in enumerate(zip(*values, strict=True))]
        return type(first)(*parts) if hasattr(first, "_fields") else parts
    return default_collate(values)


def _like(example: Mapping[Any, Any], columns: dict[Any, Any]) -> Mapping[Any, Any]:
    if not isinstance(example, MutableMapping):
        return columns
    result = copy.copy(example)
    result.update(columns)
    return result
