"""Which source each position of a weighted blend draws from, and which draw of it that is.

The weights form a Huffman tree. A node whose lighter child has weight a of d sends it about
`t * a / d` of its first t positions, never a whole one off. A position descends with its count,
which at the leaf is its number within the source. Its values are part of the state format.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import count
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardpipe.index.hashing import Key, extend

_MOST = 2**30  # for the sum of the weights, so that a product of two stays in int64


class Mixture:
    """A key per position makes independent blends of the same weights."""

    def __init__(self, weights: Sequence[Fraction]) -> None:
        self.sources = len(weights)
        heap = [(weight, source) for source, weight in enumerate(_whole(weights)) if weight]
        heapq.heapify(heap)
        # Leaves come first, and are their own children.
        table = [(source, source, 1, 1, 1) for source in range(self.sources)]
        depths = [0] * self.sources
        while len(heap) > 1:
            (a, light), (b, heavy) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (a + b, len(table)))
            table.append((light, heavy, *_pattern(Fraction(a, a + b))))
            depths.append(max(depths[light], depths[heavy]) + 1)
        self._root, self._depth = heap[0][1], depths[heap[0][1]]
        self._table = torch.tensor(table, device="cpu").T.contiguous()  # (5, nodes)

    def __call__(self, t: Tensor, key: Key) -> tuple[Tensor, Tensor]:
        """The source of each position, and how many earlier positions had it."""
        node = torch.full_like(t, self._root)
        for _ in range(self._depth):
            before, after = _lighter(self._table, node, t, key, 1)
            light = after > before
            t = torch.where(light, before, t - before)
            node = torch.where(light, self._table[0, node], self._table[1, node])
        return node, t

    def counts(self, t: NDArray[np.int64], key: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many of the first t positions each source has, as (sources, len(t)).

        It is asked at every step, and NumPy is several times quicker on so few numbers.
        """
        table, nodes = self._table.numpy(), np.array([self._root])
        counts = np.zeros((table.shape[1], len(t)), np.int64)
        counts[self._root] = t
        while len(nodes := nodes[nodes >= self.sources]):
            (light,) = _lighter(table, nodes[:, None], counts[nodes], key, 0)
            children = table[:2, nodes]
            counts[children[0]], counts[children[1]] = light, counts[nodes] - light
            nodes = children.flatten()
        return counts[: self.sources]


def _lighter(table: Any, node: Any, t: Any, key: Any, ahead: int) -> list[Any]:
    """How many of a node's first t positions go to its lighter child, up to t + ahead.

    It takes tensors, or NumPy arrays.
    """
    a, d, period = table[2:, node]
    key = extend(key, node)
    chunk, within = t // period, t % period

    def share(t: Any, phase: Any) -> Any:
        return t // d * a + (t % d * a + phase) // d

    # Each period has a phase of its own, and ends on the count that the next begins with.
    phase = extend(key, chunk) % d
    last = share(t - within + period, extend(key, chunk + 1) % d)
    return [share(t + i, phase).clip(last - (period - within - i), last) for i in range(ahead + 1)]


def _pattern(share: Fraction) -> tuple[int, int, int]:
    """A share as a of d, and how often its phase changes so that it favours no strided rank."""
    a, d = share.as_integer_ratio()
    return a, d, d if a <= 8 else next(n for n in count(8 * d // a) if math.gcd(n, 210) == 1)


def _whole(weights: Sequence[Fraction]) -> list[int]:
    total = sum(weights)
    shares = [weight / total for weight in weights]
    scale = min(math.lcm(*(share.denominator for share in shares)), _MOST)
    return [max(round(share * scale), 1) if share else 0 for share in shares]
