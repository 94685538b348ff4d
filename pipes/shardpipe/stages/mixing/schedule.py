"""A mix's weights over time, and the rows that they draw."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Ints
from shardpipe.core.info import ENDLESS
from shardpipe.core.lazy import cached_property
from shardpipe.index.hashing import combine, extend
from shardpipe.index.mixture import Mixture
from shardpipe.plan.changes import parse_schedule

# As JSON holds it: pairs of a first position and each source's weight from there on.
Weights: TypeAlias = list[list[Any]]
# A source's name, and how often its pack length has changed. Each change starts a new order.
Version: TypeAlias = tuple[str, int]
_FAR = 2**62


def parse_weights(weights: Any, names: Sequence[str]) -> Weights:
    """From weights by name or in a list, or from a dict of those by first position."""
    if isinstance(weights, Tensor | np.ndarray):
        weights = weights.tolist()
    values = weights.values() if isinstance(weights, Mapping) else ()
    if not any(isinstance(value, Mapping | list | tuple) for value in values):
        weights = {0: weights}
    phases = [(start, _by_name(own, names)) for start, own in parse_schedule(weights, "mix")]
    if odd := {name for _, own in phases for name in own} ^ set(names):
        raise ValueError(f"mix needs both a pipe and a weight for {sorted(odd)}")
    return [[start, {name: own.get(name, 0.0) for name in sorted(names)}] for start, own in phases]


def _by_name(weights: Any, names: Sequence[str]) -> dict[str, float]:
    if isinstance(weights, Mapping):
        named = {str(name): weight for name, weight in weights.items()}
    elif isinstance(weights, Sequence) and len(weights) == len(names):
        named = dict(zip(names, weights, strict=True))
    else:
        raise ValueError(f"mix needs a weight for each of its {len(names)} pipes, got {weights!r}")
    for name, weight in named.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(f"mix's weight for {name!r} must be 0 or more, got {weight!r}")
    if not any(named.values()):
        raise ValueError("mix needs a weight above 0")
    return {name: float(weight) for name, weight in named.items()}


class _Blend(NamedTuple):
    """A run of positions with fixed shares."""

    start: int
    stop: int
    before: Ints  # (sources, lanes): the earlier draws
    ideal: list[Fraction]  # what the weights ask for by its start, over all lanes
    shares: list[Fraction]
    mixture: Mixture
    keys: Tensor  # (lanes,)

    def draw(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        lanes = len(self.keys)
        lane = positions % lanes
        source, count = self.mixture((positions - self.start) // lanes, self.keys[lane])
        return source, (torch.from_numpy(self.before)[source, lane] + count) * lanes + lane

    def drawn(self, position: int) -> Ints:
        return self._count(np.array([position]))[:, 0]

    def _count(self, positions: Ints) -> Ints:
        """(sources, positions, lanes)"""
        lane = np.arange(lanes := len(self.keys))
        turns = (positions[:, None] - 1 - lane) // lanes - (self.start - 1 - lane) // lanes
        counts = self.mixture.counts(turns.ravel(), np.tile(self.keys.numpy(), len(positions)))
        return self.before[:, None] + counts.reshape(-1, *turns.shape)

    def capped(self, limits: Ints, stop: int) -> _Blend:
        """Ended by `stop`, and before the first draw that passes `limits`."""
        fits, probes = self.start, max(2**8 // limits.size, 2)  # many cost little more than one
        while fits < stop:
            tried = np.arange(stop, fits, (fits - stop) // probes)[::-1]
            over = int((self._count(tried) > limits[:, None]).any((0, 2)).sum())
            fits = int(tried[-over - 1]) if over < len(tried) else fits
            stop = int(tried[-over]) - 1 if over else stop
        return self._replace(stop=fits)


class _Drain(NamedTuple):
    """The few rows that a source has left in the other lanes when one lane reaches its cap."""

    start: int
    stop: int
    before: Ints
    ideal: list[Fraction]
    source: int
    rows: Ints

    def draw(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.from_numpy(self.rows)[positions - self.start]
        return torch.full_like(rows, self.source), rows

    def drawn(self, position: int) -> Ints:
        counts, lanes = self.before.copy(), self.before.shape[1]
        counts[self.source] += np.bincount(self.rows[: position - self.start] % lanes, None, lanes)
        return counts


def rows_between(low: Ints, high: Ints) -> Ints:
    """The rows that a source's draws from `low` to `high` in each lane give, in their order."""
    turns = np.arange(low.min(), high.max())[:, None]
    return np.flatnonzero((low <= turns) & (turns < high)) + int(low.min()) * len(low)


@dataclass(frozen=True)
class Schedule:
    """Position p is in lane `p % lanes`, and each lane is a blend of its own.

    It holds from position `since`, and `earlier`, which may have other sources, up to there.
    """

    weights: Weights
    seed: int
    lanes: int = 1
    caps: Mapping[str, int] = field(default_factory=dict)  # the most rows of some sources
    since: int = 0
    earlier: Schedule | None = None
    changes: Mapping[str, int] = field(default_factory=dict)  # see `Version`
    _segments: list[_Blend | _Drain] = field(default_factory=list, init=False, compare=False)

    @cached_property
    def names(self) -> list[str]:
        return sorted(self.weights[0][1])

    @cached_property
    def versions(self) -> list[Version]:
        """Its own, in the order of `names`, and then those that only earlier schedules have."""
        own = [(name, self.changes.get(name, 0)) for name in self.names]
        return list(dict.fromkeys([*own, *(self.earlier.versions if self.earlier else ())]))

    def history(self) -> list[list[Any]]:
        own = [self.since, self.weights, *([self.caps] if self.caps else [])]
        return [*(self.earlier.history() if self.earlier else []), own]

    @cached_property
    def size(self) -> int:
        """It ends when all the sources that its last weights ask for have reached their caps."""
        start, weights = self.weights[-1]
        used = [number for number, name in enumerate(self.names) if weights[name]]
        if any(self.names[number] not in self.caps for number in used):
            return ENDLESS
        counts = self._first.copy()
        if start > self.since:  # a drain runs to its end, though the weights change
            segment = self._segment(start)
            counts = segment.drawn(start if isinstance(segment, _Blend) else _FAR)
        counts[used] = self._limits[used]
        return self.since + int((counts - self._first).sum())

    def draw(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Each position's source, by its number in `versions`, and its row in that source."""
        sources, rows = torch.empty_like(positions), torch.empty_like(positions)
        low, high = map(int, positions.aminmax())
        if self.earlier and low < self.since:
            source, rows[own] = self.earlier.draw(positions[own := positions < self.since])
            renamed = list(map(self.versions.index, self.earlier.versions))
            sources[own] = torch.tensor(renamed, device="cpu")[source]
        low = max(low, self.since)
        while low <= high:
            segment = self._segment(low)
            own = (low <= positions) & (positions < min(segment.stop, high + 1))
            sources[own], rows[own] = segment.draw(positions[own])
            low = segment.stop
        return sources, rows

    def drawn(self, position: int) -> dict[Version, Ints]:
        """The draws in each lane before `position`."""
        if position <= self.since:
            return self.earlier.drawn(position) if self.earlier else {}
        counts = self._segment(position - 1).drawn(position)
        return self._before | dict(zip(self.versions, counts, strict=False))

    @cached_property
    def _before(self) -> dict[Version, Ints]:
        return self.drawn(self.since)

    @cached_property
    def _first(self) -> Ints:
        """(sources, lanes): the draws before `since`."""
        none = np.zeros(self.lanes, np.int64)
        return np.stack([self._before.get(own, none) for own in self.versions[: len(self.names)]])

    @cached_property
    def _limits(self) -> Ints:
        """(sources, lanes): the draws at the caps."""
        caps = np.array([min(self.caps.get(name, _FAR), _FAR) for name in self.names])[:, None]
        limits: Ints = -((np.arange(self.lanes) - caps) // self.lanes)
        return np.maximum(limits, self._first)

    def _segment(self, position: int) -> _Blend | _Drain:
        segments = self._segments
        while not (count := len(segments)) or segments[count - 1].stop <= position:
            # Two threads may make the same one.
            segments[count : count + 1] = [self._follow(segments[count - 1] if count else None)]
        return segments[bisect_right(segments, position, key=lambda segment: segment.stop)]

    def _follow(self, last: _Blend | _Drain | None) -> _Blend | _Drain:
        start, counts = (last.stop, last.drawn(last.stop)) if last else (self.since, self._first)
        ideal = last.ideal if last else list(map(Fraction, counts.sum(1).tolist()))
        phase = bisect_right(self.weights, start, key=lambda own: own[0])  # the next one
        if isinstance(last, _Blend):
            ideal = [i + s * (start - last.start) for i, s in zip(ideal, last.shares, strict=True)]
            over = (last.drawn(start + 1) > self._limits).any(1)
            if over.any() and self.weights[phase - 1][0] <= last.start:
                rows = rows_between(counts[source := int(over.argmax())], self._limits[source])
                return _Drain(start, start + len(rows), counts, ideal, source, rows)
        # Where all of a phase's sources have reached their caps, the next phase begins early.
        live = ((self._limits - counts).max(1) > 0).tolist()
        for _, weights in self.weights[phase - 1 :]:
            exact = [Fraction(str(weights[n])) * on for n, on in zip(self.names, live, strict=True)]
            if total := sum(exact):
                stop = self.weights[phase][0] if phase < len(self.weights) else ENDLESS
                return self._blend(start, stop, counts, ideal, [own / total for own in exact])
        return _Drain(start, ENDLESS, counts, ideal, 0, np.arange(0))

    def _blend(
        self, start: int, stop: int, counts: Ints, ideal: list[Fraction], shares: list[Fraction]
    ) -> _Blend:
        drawing = shares
        if stop != ENDLESS:  # make up for the rounding so far, which would add up over many phases
            rows = zip(shares, ideal, counts.sum(1).tolist(), strict=True)
            owed = [s and max(i + s * (stop - start) - n, Fraction()) for s, i, n in rows]
            drawing = owed if any(owed) else shares
        keys = extend(combine(self.seed, start), torch.arange(self.lanes, device="cpu"))
        blend = _Blend(start, stop, counts, ideal, shares, Mixture(drawing), keys)
        left, total = (self._limits - counts).max(1).tolist(), sum(drawing)
        turns = zip(self.names, left, drawing, strict=True)
        # By twice the time that it should take, a source is sure to have passed its cap.
        ends = [2 * (n + 64) * total // own for name, n, own in turns if own and name in self.caps]
        far = min(stop, start + min(ends, default=0) * self.lanes, _FAR)
        return blend.capped(self._limits, far) if ends else blend
