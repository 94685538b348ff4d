"""Fitting pieces of documents into packs, and laying them out."""

from typing import Any

import numpy as np
from numba import carray  # type: ignore[attr-defined]
from numpy.typing import NDArray

from shardpipe.kernels.compiling import LINE_BYTES, kernel, pointer_at, prefetch

Ints = NDArray[np.int64]


@kernel
def copy_runs(addresses: Ints, counts: Ints, like: NDArray[Any], result: NDArray[Any]) -> None:
    """Put runs of items, which have the dtype of `like`, end to end."""
    start = 0
    for run in range(len(counts)):
        for line in range(8):
            prefetch(addresses[min(run + 1, len(counts) - 1)] + line * LINE_BYTES)
        source = carray(pointer_at(addresses[run]), counts[run], like.dtype)
        target = result[start : start + counts[run]]
        for item in range(len(target)):
            target[item] = source[item]
        start += counts[run]


@kernel
def number_tokens(counts: Ints, numbers: Ints, positions: Ints, segments: Ints) -> None:
    """Each token's place in its segment, and the segment's number. Segment 0 is padding."""
    start = 0
    for run in range(len(counts)):
        own, step = positions[start : start + counts[run]], min(numbers[run], 1)
        for token in range(len(own)):
            own[token] = token * step
        segments[start : start + counts[run]] = numbers[run]
        start += counts[run]


@kernel
def fit(counts: Ints, pieces: Ints, length: int, heads: Ints) -> None:
    """For each piece, the one that opened its pack: the fullest with room, then the first."""
    bits = 1
    while pieces.max() >> bits:
        bits += 1
    packs, size = np.empty_like(counts), 0  # in order; each is its room, then its first piece
    for number in range(len(counts)):
        need = counts[number] << bits
        at = np.searchsorted(packs[:size], need)
        if at == size:
            packs[at], size = (length << bits) + pieces[number], size + 1
        pack = packs[at] - need
        heads[number] = pack & ((1 << bits) - 1)
        while at and packs[at - 1] > pack:
            packs[at], at = packs[at - 1], at - 1
        packs[at] = pack
