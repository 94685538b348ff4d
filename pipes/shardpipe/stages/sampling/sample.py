"""Weighted draws. A draw depends on the seed, the epoch and its position, as a shuffle's row does.

The draws are part of the state format.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import field
from typing import Any, BinaryIO

import numpy as np
import torch

from shardpipe.core.block import Ints
from shardpipe.core.errors import integer
from shardpipe.core.info import Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Node, Traits, Transient, format_call, stage
from shardpipe.core.protocols import Indexed, Positions, Request, readers_of
from shardpipe.index.hashing import combine, extend
from shardpipe.index.permutation import permute
from shardpipe.plan.row_groups import trace_row_groups
from shardpipe.stages.lanes import Lanes
from shardpipe.stages.sampling.weights import STEP_ROWS, Floats, Weights
from shardpipe.stages.scanning import check_fixed
from shardpipe.stages.shuffle import in_storage_order, moved_by_epoch
from shardpipe.storage.cache import shared

_SAMPLE = -3  # in the place of a shuffle's depth, so that no shuffle has a sample's key
_SHARED_ROWS = 2**20  # from this many on, one process ranks the rows for all on its machine


def _uniform(key: int, positions: Ints) -> Floats:
    """A number in (0, 1) for each position."""
    bits = extend(key, torch.from_numpy(positions)).numpy().view(np.uint64) >> np.uint64(12)
    return (bits + 0.5) * 2.0**-52


def _log(values: Floats) -> Floats:
    """By arithmetic that rounds alike everywhere. NumPy's last bit depends on the processor."""
    fraction, exponent = np.frexp(values)
    ratio = (fraction - 0.7071067811865476) / (fraction + 0.7071067811865476)
    square, series = ratio * ratio, np.zeros_like(ratio)
    for odd in range(15, 0, -2):  # the series of the inverse hyperbolic tangent
        series *= square
        series += 2 / odd
    return ratio * series + (exponent - 0.5) * 0.6931471805599453


def _find(sums: Floats, points: Floats) -> Ints:
    """The row whose stretch of the running sums has each point.

    All points bisect in step, so that their cache misses overlap. `searchsorted` waits for each.
    """
    rows, left = np.zeros(len(points), np.int64), len(sums)
    while half := left // 2:
        rows += (sums[half - 1 :].take(rows) <= points) * half
        left -= half
    return rows


@stage
class Sample(Indexed):
    """`n` independent draws. `weights` has running sums."""

    weights: Weights = field(metadata=INCIDENTAL)
    n: int
    seed: int

    traits = Traits("select", random=True)
    how = ""

    def fingerprint(self) -> str:
        weights = f"weights {self.weights.digest}{self.how}"
        return format_call("sample", weights, n=self.n, seed=self.seed)

    def length(self, *sizes: Size) -> Size:
        return self.n

    def notes(self, ranks: int) -> list[str]:
        if not any(reader.row_groups for reader in readers_of(self)):
            return []
        return [f"cost: {self!r} jumps between blocks of rows, which are kept in the cache folder"]

    def locate(self, at: Positions) -> Sequence[Request]:
        def draw(positions: Ints, epoch: int) -> Ints:
            return self._draw(positions, combine(self.seed, _SAMPLE, epoch))

        return [Request(moved_by_epoch(at, draw))]

    def _draw(self, positions: Ints, key: int) -> Ints:
        sums = self.weights.values
        return _find(sums, _uniform(key, positions) * sums[-1])

    @cached_property
    def _epochs(self) -> dict[int, Any]:
        return Transient()

    def _planned(self, key: int) -> Any:
        """`_plan(key)`, kept for the latest two epochs."""
        if (plan := self._epochs.get(key)) is None:
            for old in list(self._epochs)[:-1]:
                self._epochs.pop(old, None)
            plan = self._epochs[key] = self._plan(key)
        return plan

    def _plan(self, key: int) -> Any:
        """What all of an epoch's draws share."""
        raise NotImplementedError


@stage
class BlockSample(Sample):
    """The blocks come in a random order, each for its share of the draws, rounded at random."""

    how = ", blocks"

    def notes(self, ranks: int) -> list[str]:
        return []

    @cached_property
    def _borders(self) -> Floats:
        """The running sum at the start of each block, and at the end of the last."""
        stored = trace_row_groups(self.input)
        assert stored
        return np.where(stored.offsets, self.weights.values[stored.offsets - 1], 0)

    def _plan(self, key: int) -> tuple[Ints, Ints]:
        """The blocks in their order, and the position at which each one's draws end."""
        shares = np.diff(self._borders)
        order = permute(torch.arange(len(shares), device="cpu"), len(shares), key).numpy()
        ends = np.cumsum(shares[order])
        ends = ends / ends[-1] * self.n + _uniform(key, np.array([-1]))
        return order, np.minimum(ends.astype(np.int64), self.n)

    def _draw(self, positions: Ints, key: int) -> Ints:
        order, ends = self._planned(key)
        blocks = order[ends.searchsorted(positions, "right")]
        low, high = self._borders[blocks], self._borders[blocks + 1]
        points = low + _uniform(key, positions) * (high - low)
        return _find(self.weights.values, np.minimum(points, np.nextafter(high, 0)))


@stage
class DistinctSample(Sample):
    """Draws without replacement. `weights` has the weights themselves.

    Each row waits for a random time, at a rate of its weight, and the first `n` to arrive are the
    draws (Efraimidis and Spirakis).
    """

    how = ", replace=False"

    def _draw(self, positions: Ints, key: int) -> Ints:
        return self._planned(key)[positions]  # type: ignore[no-any-return]

    def _plan(self, key: int) -> Ints:
        if len(self.weights.values) < _SHARED_ROWS:
            return self._rank(key)

        def write(handle: BinaryIO) -> None:
            handle.write(self._rank(key).astype("<i8", copy=False).data)

        return np.frombuffer(shared(f"sample 1 {self.fingerprint()} {key}", write), "<i8")

    def _rank(self, key: int) -> Ints:
        rows, times, held, latest = list[Ints](), list[Floats](), 0, np.inf
        for start in range(0, len(self.weights.values), STEP_ROWS):
            weights = self.weights.values[start : start + STEP_ROWS]
            draws = _uniform(key, np.arange(start, start + len(weights)))
            with np.errstate(over="ignore", invalid="ignore"):
                # Most rows are too late even by this bound, which spares them the logarithm.
                own = np.flatnonzero(1 - 2**-40 - draws < weights * latest)
                own = own[weights[own] > 0]
                waits = -_log(draws[own]) / weights[own]
            early = waits <= latest
            rows.append(own[early] + start)
            times.append(waits[early])
            if (held := held + len(rows[-1])) > 2 * self.n:  # the later half is out of the race
                own, waits = np.concatenate(rows), np.concatenate(times)
                early = waits <= (latest := np.partition(waits, self.n - 1)[self.n - 1])
                rows, times, held = [own[early]], [waits[early]], self.n
        first = np.concatenate(times).argsort(kind="stable")[: self.n]
        return np.concatenate(rows)[first]


def build_sample(
    node: Node, weights: Any, n: int | None, replace: bool, seed: int, balance: Hashable
) -> Node:
    if (weights is None) == (balance is None):
        raise TypeError("sample takes either weights, or balance= with a column of classes")
    check_fixed(node, "sample")
    seed = integer(seed, "sample(seed)")
    n = None if n is None else integer(n, "sample(n)", 0)
    if balance is not None or isinstance(weights, str):  # which go with the rows in any order
        node = in_storage_order(node)
    table = Weights(node, weights, balance, cumulative=bool(replace))
    if not replace:
        if n is not None and n > table.positive:
            raise ValueError(
                f"sample cannot draw {n} different rows, since {table.positive} have a weight "
                "above 0; lower n, or pass replace=True"
            )
        return DistinctSample((node,), table, table.positive if n is None else n, seed)
    n = len(table.values) if n is None else n
    if stored := trace_row_groups(node):
        return Lanes.fitting(BlockSample((node,), table, n, seed), stored)
    return Sample((node,), table, n, seed)
