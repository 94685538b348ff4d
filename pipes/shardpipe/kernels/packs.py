"""Fitting pieces of documents into packs, and laying them out."""

from typing import Any

import numpy as np
from numba import carray  # type: ignore[attr-defined]
from numba.extending import register_jitable
from numpy.typing import NDArray

from shardpipe.kernels.compiling import kernel
from shardpipe.kernels.memory import LINE_BYTES, pointer_at, prefetch, stream_line

Ints = NDArray[np.int64]
_STREAMED_BYTES = 2**23  # a result this large would only push everything else out of the cache
_STREAMED_RUN = 2**13  # bytes; around the ends of a shorter one, that is slower
_STEP = 256  # items copied, for as many of the next run that are prefetched


@register_jitable(inline="always")
def _part(array: NDArray[Any], start: int, count: int) -> Any:
    """A slice that counts no references, which takes an atomic instruction."""
    return carray(
        pointer_at(np.int64(array.ctypes.data) + start * array.itemsize), count, array.dtype
    )


@kernel
def copy_runs(addresses: Ints, counts: Ints, like: NDArray[Any], result: NDArray[Any]) -> None:
    """Put runs of integers, which have the dtype of `like`, end to end."""
    start, line = 0, LINE_BYTES // result.itemsize
    for run, count in enumerate(counts):
        source = carray(pointer_at(addresses[run]), count, like.dtype)
        target, coming = _part(result, start, count), addresses[min(run + 1, len(counts) - 1)]
        start += count
        if result.nbytes < _STREAMED_BYTES or target.nbytes < _STREAMED_RUN:
            for low in range(0, count, _STEP):
                for offset in range(0, _STEP * like.itemsize, LINE_BYTES):
                    prefetch(coming + low * like.itemsize + offset)
                given, made = source[low : low + _STEP], target[low : low + _STEP]
                for item in range(len(made)):
                    made[item] = given[item]
            continue
        head = min(-np.int64(target.ctypes.data) % LINE_BYTES // result.itemsize, count)
        tail = count - (count - head) % line
        for item in range(head):
            target[item] = source[item]
        for item in range(head, tail, line):
            prefetch(coming + item * like.itemsize)
            stream_line(source, target, item)
        for item in range(tail, count):
            target[item] = source[item]


@kernel
def number_tokens(counts: Ints, numbers: Ints, positions: Ints, segments: Ints) -> None:
    """Each token's place in its segment, and the segment's number. Segment 0 is padding."""
    start = 0
    for run, count in enumerate(counts):
        places, own = _part(positions, start, count), _part(segments, start, count)
        number = numbers[run]
        for token in range(count):
            places[token] = token if number else 0
            own[token] = number
        start += count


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
