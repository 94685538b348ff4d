"""The table that weighted draws look rows up in: one float64 for each row, and a digest."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardpipe.core.node import Node
from shardpipe.stages.scanning import Arrays, ColumnTable, number_values, scan_values

if TYPE_CHECKING:
    import pyarrow as pa

STEP_ROWS = 2**15  # at a time: they stay in the processor's cache, and torch starts no threads
Floats = NDArray[np.float64]


def _tabulate(weights: Iterable[NDArray[Any]], cumulative: bool) -> Arrays:
    """The weights or their running sums, then the number of positive ones, then the digest."""
    hasher, done, positive, total = hashlib.sha256(), 0, 0, 0.0
    for part in filter(len, weights):
        own = part.astype("<f8")
        if len(bad := np.flatnonzero(~((own >= 0) & (own < np.inf)))):
            raise ValueError(
                f"sample needs finite weights of 0 or more, but row {done + bad[0]} has "
                f"{'none' if np.isnan(own[bad[0]]) else own[bad[0]]}"
            )
        hasher.update(own.data)
        done, positive = done + len(own), positive + int(np.count_nonzero(own))
        if cumulative:
            own[0] += total  # so that the sums round alike wherever the parts are cut
            with np.errstate(over="ignore"):
                total = np.cumsum(own, out=own)[-1]
        yield own
    if not positive or total == np.inf:
        raise ValueError("sample needs some weight above 0, and a finite sum of all")
    yield np.array([positive, int.from_bytes(hasher.digest()[:6])], "<f8")


def _from_column(cumulative: bool, plan: Node, name: Hashable) -> Arrays:
    def to_numbers(values: pa.Array) -> NDArray[Any]:
        if "string" in str(values.type) or "binary" in str(values.type):
            raise TypeError("sample(weights) is a column of text; for classes, pass balance=")
        return values.cast("float64", safe=False).to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]

    return _tabulate(map(to_numbers, scan_values(plan, name)), cumulative)


def _from_classes(cumulative: bool, plan: Node, name: Hashable) -> Arrays:
    classes = list(number_values(scan_values(plan, name)))
    counts = np.zeros(max((int(part.max()) + 1 for part in classes), default=0), np.int64)
    for part in classes:
        np.add.at(counts, part, 1)
    weights = 1 / counts
    return _tabulate((weights[part] for part in classes), cumulative)


class Weights:
    """Copies of a node share one."""

    def __init__(self, node: Node, weights: Any, balance: Hashable, cumulative: bool) -> None:
        self._source: ColumnTable | Tensor
        if balance is not None or isinstance(weights, str):
            build = _from_column if balance is None else _from_classes
            name, key = weights if balance is None else balance, f"{build.__name__} 1 {cumulative}"
            self._source = ColumnTable(node, name, partial(build, cumulative), "<f8", key)
            _ = self._source.array  # so that bad weights are refused where the stage is built
            return
        if isinstance(weights, Tensor):
            weights = weights.detach().cpu()
            weights = weights.float() if weights.dtype == torch.bfloat16 else weights
        array = np.asarray(weights)
        if array.dtype.kind not in "biuf" or array.shape != (node.info.size,):
            raise ValueError(
                f"sample(weights) is a column's name, or a number for each of the {node.info.size} "
                f"rows; got {array.dtype} values of shape {array.shape}"
            )
        table, at = np.empty(len(array) + 2), 0
        parts = (array[start : start + STEP_ROWS] for start in range(0, len(array), STEP_ROWS))
        for part in _tabulate(parts, cumulative):
            table[at : (at := at + len(part))] = part
        self._source = torch.from_numpy(table)  # which workers can share

    @property
    def _table(self) -> Floats:
        return self._source.numpy() if isinstance(self._source, Tensor) else self._source.array

    @property
    def values(self) -> Floats:
        return self._table[:-2]

    @property
    def positive(self) -> int:
        """The number of rows that can be drawn."""
        return int(self._table[-2])

    @property
    def digest(self) -> str:
        return f"{int(self._table[-1]):012x}"
