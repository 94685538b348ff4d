"""A mix's weights over time, and the rows that they draw."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.errors import integer
from shardpipe.core.lazy import cached_property
from shardpipe.index.hashing import combine, extend
from shardpipe.index.mixture import Mixture

# As JSON holds it: pairs of a first position and each source's weight from there on.
Weights: TypeAlias = list[list[Any]]


def parse_weights(weights: Any, names: Sequence[str]) -> Weights:
    """From weights by name or in a list, or from a dict of those by first position."""
    if isinstance(weights, Tensor | np.ndarray):
        weights = weights.tolist()
    values = weights.values() if isinstance(weights, Mapping) else ()
    if not any(isinstance(value, Mapping | list | tuple) for value in values):
        weights = {0: weights}
    starts = sorted(integer(start, "a position in mix's schedule", 0) for start in weights)
    if starts[0]:
        raise ValueError(f"mix's schedule must begin at position 0, not {starts[0]}")
    return [[start, _by_name(weights[start], names)] for start in starts]


def _by_name(weights: Any, names: Sequence[str]) -> dict[str, float]:
    if isinstance(weights, Mapping):
        named = {str(name): weight for name, weight in weights.items()}
    elif isinstance(weights, Sequence) and len(weights) == len(names):
        named = dict(zip(names, weights, strict=True))
    else:
        raise ValueError(f"mix needs a weight for each of its {len(names)} pipes, got {weights!r}")
    if odd := named.keys() ^ set(names):
        raise ValueError(f"mix needs both a pipe and a weight for {sorted(odd)}")
    for name, weight in named.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(f"mix's weight for {name!r} must be 0 or more, got {weight!r}")
    if not any(named.values()):
        raise ValueError("mix needs a weight above 0")
    return {name: float(named[name]) for name in sorted(names)}


class _Segment(NamedTuple):
    start: int
    mixture: Mixture
    counts: Tensor  # (sources, lanes): the draws before it
    ideal: list[Fraction]  # what the weights asked for by then, over all lanes


@dataclass(frozen=True)
class Schedule:
    """Position p is in lane `p % lanes`, and each lane is a blend of its own.

    It holds from position `since`, and `earlier`, which may have fewer sources, up to there.
    """

    weights: Weights
    seed: int
    lanes: int = 1
    since: int = 0
    earlier: Schedule | None = None
    _segments: list[_Segment] = field(default_factory=list, init=False, compare=False)

    @cached_property
    def names(self) -> list[str]:
        return sorted(self.weights[0][1])

    def history(self) -> list[list[Any]]:
        return [*(self.earlier.history() if self.earlier else []), [self.since, self.weights]]

    def draw(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Each position's source, by its number in `names`, and its row in that source."""
        sources, rows = torch.empty_like(positions), torch.empty_like(positions)
        starts = torch.tensor(self._starts(), device="cpu")
        numbers = torch.bucketize(positions, starts, right=True) - 1
        if self.earlier and (own := numbers < 0).any():
            source, rows[own] = self.earlier.draw(positions[own])
            renamed = list(map(self.names.index, self.earlier.names))
            sources[own] = torch.tensor(renamed, device="cpu")[source]
        for number in range(max(int(numbers.min()), 0), int(numbers.max()) + 1):
            segment, own = self._segment(number), numbers == number
            lane, t = positions[own] % self.lanes, (positions[own] - segment.start) // self.lanes
            source, count = segment.mixture(t, extend(combine(self.seed, segment.start), lane))
            sources[own], rows[own] = (
                source,
                (segment.counts[source, lane] + count) * self.lanes + lane,
            )
        return sources, rows

    def drawn(self, position: int) -> dict[str, list[int]]:
        """The draws before `position`, by source and lane."""
        if self.earlier and position < self.since:
            return self.earlier.drawn(position)
        segment = self._segment(sum(start <= position for start in self._starts()[1:]))
        counts = self._counts(segment, position).tolist()
        return dict(zip(self.names, counts, strict=True))

    def _starts(self) -> list[int]:
        return [self.since, *(start for start, _ in self.weights if start > self.since)]

    def _counts(self, segment: _Segment, position: int) -> Tensor:
        lane = torch.arange(self.lanes, device="cpu")
        t = (position - 1 - lane) // self.lanes - (segment.start - 1 - lane) // self.lanes
        key = extend(combine(self.seed, segment.start), lane)
        return segment.counts + segment.mixture.counts(t.clamp(min=0), key)

    def _shares(self, position: int) -> list[Fraction]:
        weights = next(w for start, w in reversed(self.weights) if start <= position)
        exact = [Fraction(str(weights[name])) for name in self.names]
        total = sum(exact)
        return [weight / total for weight in exact]

    def _segment(self, number: int) -> _Segment:
        while len(self._segments) <= number:
            self._extend(len(self._segments))
        return self._segments[number]

    def _extend(self, number: int) -> None:
        start, *later = self._starts()[number:]
        if number:
            last = self._segments[number - 1]
            counts, shares = self._counts(last, start), self._shares(last.start)
            ideal = [i + s * (start - last.start) for i, s in zip(last.ideal, shares, strict=True)]
        else:
            before = self.earlier.drawn(self.since) if self.earlier else {}
            counts = torch.tensor(
                [before.get(name, [0] * self.lanes) for name in self.names], device="cpu"
            )
            ideal = list(map(Fraction, counts.sum(1).tolist()))
        shares = self._shares(start)
        if later:  # make up for the rounding so far, or it would add up over a long schedule
            rows = zip(shares, ideal, counts.sum(1).tolist(), strict=True)
            owed = [s and max(i + s * (later[0] - start) - n, Fraction()) for s, i, n in rows]
            shares = owed if any(owed) else shares
        self._segments[number : number + 1] = [_Segment(start, Mixture(shares), counts, ideal)]
