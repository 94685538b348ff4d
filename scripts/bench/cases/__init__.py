"""The cases of the `wide` workload: each is a pipe, and a plain loop that does the same job."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import shardpipe as sp


@dataclass
class Case:
    """`loop` gets a worker's part of `range(count)`, shuffled: numbers of rows, or of files."""

    pipe: sp.Pipe
    count: int
    loop: Callable[[np.ndarray], Iterable[Any]]
    before: Callable[[], None] = lambda: None  # is run before each pass, and not timed


CASES: dict[str, Callable[[Path], Case]] = {}


def case(make: Callable[[Path], Case]) -> Callable[[Path], Case]:
    CASES[make.__name__] = make
    return make


def scaled(count: int) -> int:
    """The environment's SCALE multiplies the rows of most cases."""
    return max(round(count * float(os.environ.get("SCALE", 1))), 1)


def runs(rows: Sequence[Any], size: int = 64) -> Iterator[Any]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def lists(items: Iterable[Any], size: int = 64) -> Iterator[list[Any]]:
    items = iter(items)
    return iter(lambda: list(islice(items, size)), [])


def batches(pipe: sp.Pipe, size: int = 64) -> sp.Pipe:
    return pipe.batch(size).collate()
