"""Shuffled positions of 10^9, on one thread."""

import itertools
from pathlib import Path

import torch

import shardpipe as sp
from bench.harness import Batches, Contender, one_thread, race, require
from bench.report import Result

SIZE, CALL = 10**9, 2**15
TABLE = 10**7  # a table of SIZE would take 8 GB, and a smaller one is faster per position


def check(batches: Batches) -> None:
    values = torch.cat(list(itertools.islice(batches, 1 + 2**20 // len(next(batches)))))
    require(values.dtype == torch.int64, "int64 positions")
    require(0 <= values.min() <= values.max() < SIZE, "positions in range")
    require(len(values.unique()) == len(values), "no position twice")
    require(0.45 < (values.diff() > 0).float().mean() < 0.55, "a shuffle")


def ours() -> Batches:
    for seed in itertools.count():
        permutation = sp.Permutation(SIZE, seed)
        for start in range(0, SIZE, CALL):
            yield permutation(torch.arange(start, min(start + CALL, SIZE)))


def randperm() -> Batches:
    while True:
        yield torch.randperm(TABLE)


def run(folder: Path) -> list[Result]:
    with one_thread():
        return race(
            [Contender("shardpipe", ours, f"n = {SIZE:,}")],
            [Contender("torch.randperm", randperm, f"n = {TABLE:,}")],
            check=check,
            target=1,
            unit="positions",
        )
