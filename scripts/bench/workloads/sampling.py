"""Class-balanced batches of 256 from 10^7 rows of .npy files, for rank 0 of 8."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, WeightedRandomSampler

import shardpipe as sp
from bench.harness import Batches, Contender, epochs, our_ways, race, require, with_workers
from bench.report import Result
from bench.workloads.jsonl import counted, ours

ROWS, CLASSES, BATCH, RANKS = 10**7, 10, 256, 8  # torch's sampler takes at most 2^24 rows


def plan(folder: Path) -> sp.Pipe:
    rows = sp.read_npy(x=folder / "x.npy", y=folder / "y.npy").sample(balance="y")
    return rows.sharding_filter(rank=0, world_size=RANKS).batch(BATCH).collate()


class Arrays:
    """It takes a batch's indices at once, which is several times faster than one by one."""

    def __init__(self, folder: Path) -> None:
        self.columns = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in "xy"}

    def __getitem__(self, rows: list[int]) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(own[rows]) for name, own in self.columns.items()}


def sampler(folder: Path, weights: torch.Tensor, workers: int) -> Batches:
    """A rank draws its eighth by itself. An epoch's draws are made before the timing starts."""
    batches = BatchSampler(WeightedRandomSampler(weights, ROWS // RANKS), BATCH, False)
    return counted(epochs(DataLoader(Arrays(folder), None, sampler=batches, num_workers=workers)))


def check(batches: Batches) -> None:
    rows = [batch.columns for batch in itertools.islice(batches, 40)]
    require(all(torch.equal(row["x"][:, 0].long(), row["y"]) for row in rows), "whole rows")
    counts = torch.cat([row["y"] for row in rows]).bincount(minlength=CLASSES)
    require(counts.max() < 1.3 * counts.min(), "even classes")


def run(folder: Path) -> list[Result]:
    labels = (np.random.default_rng(0).random(ROWS) ** 4 * CLASSES).astype(np.int64)
    np.save(folder / "y.npy", labels)
    np.save(folder / "x.npy", labels.astype(np.float32)[:, None].repeat(8, 1))
    weights = torch.from_numpy((1 / np.bincount(labels))[labels])
    peers = with_workers("WeightedRandomSampler", partial(sampler, folder, weights))
    ways = our_ways(partial(plan, folder), ours)
    ways.append(Contender("shardpipe", lambda: ours(plan(folder).loader()), "loader()"))
    return race(ways, peers, check=check, target=2, rounds=3)
