"""Transforms that give each row to one of several others."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from shardpipe.core.block import Ints
from shardpipe.core.node import stage
from shardpipe.core.transform import Transform
from shardpipe.vision.arguments import Checked


@stage
class Choosing(Checked):
    transforms: Any

    def __post_init__(self) -> None:
        given = self.transforms
        table = dict(given if isinstance(given, Mapping) else enumerate(given))
        if not table or not all(isinstance(own, Transform) for own in table.values()):
            raise self._refuse("transforms", "a list of instances of sp.Transform")
        costs = {own.cost for own in table.values()}
        cost = next(cost for cost in ("python", "nogil", "device") if cost in costs)
        self._settle(transforms=table, cost=cost, stacked=any(t.stacked for t in table.values()))

    def _dispatch(
        self, columns: Sequence[Any], keys: Sequence[Hashable], seeds: Ints
    ) -> tuple[list[Any], ...]:
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for row, key in enumerate(keys):
            groups[key].append(row)
        results: dict[int, tuple[Any, ...]] = {}
        for key, rows in groups.items():
            if key not in self.transforms:
                raise KeyError(
                    f"no transform has the key {key!r}; they have {list(self.transforms)}"
                )
            given = columns if len(groups) == 1 else [_take(column, rows) for column in columns]
            made = self.transforms[key](*given, seeds=seeds[rows])
            cells = zip(*made if isinstance(made, tuple) else [made], strict=True)
            results.update(zip(rows, cells, strict=True))
        return tuple(map(list, zip(*map(results.get, range(len(keys))), strict=True)))


def _take(column: Any, rows: list[int]) -> Any:
    return column[rows] if isinstance(column, Tensor) else [column[row] for row in rows]


@stage
class RandomChoice(Choosing):
    """One of `transforms` for each row, by the weights `p`. After `collate`, a row is a batch."""

    p: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.p is not None:
            self._settle(p=self._numbers("p", len(self.transforms), low=0))
            if not 0 < sum(self.p) < math.inf:
                raise self._refuse("p", "weights with a sum above 0")

    def __call__(self, *columns: Any, seeds: Ints) -> tuple[list[Any], ...]:
        choices, inner = self.uniform(seeds, 2).numpy().T
        bounds, keys = np.cumsum(self.p or [1] * len(self.transforms)), list(self.transforms)
        chosen = [keys[at] for at in bounds.searchsorted(choices * bounds[-1], "right")]
        return self._dispatch(columns, chosen, (inner * 2**53).astype(np.int64))


@stage
class ByColumn(Choosing):
    """The last column holds each row's key into `transforms`, which get the other columns."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # Reading the keys on a device would wait for it.
        self._settle(cost="python" if self.cost == "python" else "nogil")

    def __call__(self, *columns: Any, seeds: Ints) -> tuple[list[Any], ...]:
        keys = columns[-1].tolist() if isinstance(columns[-1], Tensor) else columns[-1]
        hashable = [tuple(key) if isinstance(key, list) else key for key in keys]
        return self._dispatch(columns[:-1], hashable, seeds)
