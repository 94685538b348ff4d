"""The offsets of a four-mode layout, on one thread."""

from pathlib import Path

import numpy as np
import torch
from torch.distributed import _pycute

import shardpipe as sp
from bench.harness import Batches, Contender, one_thread, race, require
from bench.report import Result

# No two modes merge and no size is a power of two, so that no short cut applies.
SHAPE, STRIDE = (12, 30, 50, 60), (50, 36_000, 1, 600)
SIZE, CALL = int(np.prod(SHAPE)), 2**15


def check(batches: Batches) -> None:
    expected = np.dot(STRIDE, np.unravel_index(np.arange(SIZE), SHAPE))
    done = 0
    while done < SIZE // 8:  # far enough for every mode to move
        offsets = np.asarray(next(batches))
        require(np.array_equal(offsets, expected[done : done + len(offsets)]), "NumPy's offsets")
        done += len(offsets)


def ours() -> Batches:
    layout = sp.Layout(SHAPE, STRIDE)
    while True:
        for start in range(0, SIZE, CALL):
            yield layout(torch.arange(start, min(start + CALL, SIZE)))


def pycute() -> Batches:
    layout = _pycute.Layout(SHAPE, STRIDE)
    while True:
        for start in range(0, SIZE, CALL):
            yield [layout(position) for position in range(start, min(start + CALL, SIZE))]


def run(folder: Path) -> list[Result]:
    with one_thread():
        return race(
            [Contender("shardpipe", ours)],
            [Contender("torch.distributed._pycute", pycute)],
            check=check,
            target=300,
            unit="offsets",
        )
