"""Sets of positions that lie in long runs, and what they stand for further up a plan."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from shardpipe.core.block import Ints, offsets_of, spans
from shardpipe.core.node import Node
from shardpipe.core.protocols import Positions, requests_of
from shardpipe.plan.resume import Remainder
from shardpipe.stages.combine import Concat
from shardpipe.stages.lanes import Lanes
from shardpipe.stages.packing.pack_shuffle import PackShuffle
from shardpipe.stages.shuffle import Shuffle

_FAR = 2**62


class Spans(NamedTuple):
    """Runs of numbers, in order. None is empty, and no two touch."""

    starts: Ints
    stops: Ints

    @staticmethod
    def of(starts: Ints, stops: Ints) -> Spans:
        """From runs in any order that do not overlap."""
        starts, stops = np.sort(starts[stops > starts]), np.sort(stops[stops > starts])
        joints = np.flatnonzero(starts[1:] == stops[:-1])
        return Spans(np.delete(starts, joints + 1), np.delete(stops, joints))

    @staticmethod
    def between(start: int, stop: int, others: Ints | None = None) -> Spans:
        """One run, and any single numbers."""
        others = np.arange(0) if others is None else others
        return Spans.of(np.append(others, start), np.append(others + 1, stop))

    @property
    def offsets(self) -> Ints:
        """Where each starts when they are put end to end, and where the last stops."""
        return offsets_of(self.stops - self.starts)

    @property
    def size(self) -> int:
        return int((self.stops - self.starts).sum())

    def points(self) -> Ints:
        return spans(self.starts, self.offsets)

    def within(self, start: int, stop: int) -> Spans:
        """The part from `start` to `stop`, counted from `start`."""
        return Spans.of(*(own.clip(start, min(stop, _FAR)) - start for own in self))

    def gaps(self, size: int) -> Spans:
        """The other numbers below `size`."""
        return Spans.of(np.append(0, self.stops), np.append(self.starts, size))

    def pick(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints]:
        """Its numbers from the `starts`-th to the `stops`-th, as runs: whose, from and to where."""
        owners, runs, lows, highs = split_runs(self.offsets, starts, stops)
        return owners, self.starts[runs] + lows, self.starts[runs] + highs


def split_runs(borders: Ints, starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Cut runs at the borders of some intervals: each piece's run, interval, and ends in that."""
    firsts = borders.searchsorted(starts, "right") - 1
    counts = np.maximum(borders.searchsorted(stops).clip(max=len(borders) - 1) - firsts, 0)
    owners, slots = np.repeat(np.arange(len(starts)), counts), spans(firsts, offsets_of(counts))
    lows = np.maximum(starts[owners] - borders[slots], 0)
    highs = np.minimum(stops[owners], borders[slots + 1]) - borders[slots]
    filled = highs > lows
    return owners[filled], slots[filled], lows[filled], highs[filled]


def permutes(node: Node) -> bool:
    return isinstance(node, Lanes) or (isinstance(node, Shuffle) and not node.windowed)


def trace_spans(node: Node, outputs: Spans, epoch: int) -> Iterator[tuple[Node, Spans]]:
    """Each input with the rows of it that give these outputs; none if it takes the rows to tell."""
    if node.traits.one_to_one or (permutes(node) and outputs.size == node.info.size):
        yield node.input, outputs
    elif isinstance(node, Remainder):
        yield node.input, Spans(outputs.starts + node.count, outputs.stops + node.count)
    elif isinstance(node, Concat):
        start = 0
        for source in node.inputs:
            yield source, outputs.within(start, start := start + (source.info.size or 0))
    elif permutes(node):
        yield node.input, _permuted(node, outputs, epoch)


def _permuted(node: Node, outputs: Spans, epoch: int) -> Spans:
    """Whole turns of lanes and whole windows go by arithmetic, and the other rows one by one."""

    def locate(rows: Ints) -> Ints:
        at = Positions(torch.from_numpy(rows), epoch)
        return requests_of(node, at)[0].at.positions.numpy() if len(rows) else rows

    period = node.period if isinstance(node, PackShuffle) else _FAR
    period = node.count if isinstance(node, Lanes) else period
    lows, highs = -(-outputs.starts // period) * period, outputs.stops // period * period
    lows, highs = lows[highs > lows], highs[highs > lows]
    odd = Spans(np.sort(np.append(outputs.starts, highs)), np.sort(np.append(lows, outputs.stops)))
    rows = locate(odd.points())
    if isinstance(node, Lanes):
        turn = np.arange(period)
        ends = [locate((own[:, None] + turn).ravel()) for own in (lows, highs - period)]
        lows, highs = np.minimum(*ends), np.maximum(*ends) + 1
    elif isinstance(node, PackShuffle) and node.run:
        firsts = Spans(lows // node.run, highs // node.run).points() * node.run
        lows = node.scatter(torch.from_numpy(firsts), epoch).numpy()
        highs = lows + node.run
    return Spans.of(np.append(lows, rows), np.append(highs, rows + 1))
