"""Shuffled windows of robot episodes in Parquet: 2 states and 16 actions, in batches of 64."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader, Dataset

import shardpipe as sp
from bench.harness import Batches, Contender, epochs, our_ways, race, require, with_workers
from bench.report import Result
from bench.workloads.jsonl import counted, ours

ROWS, LENGTH, JOINTS, BATCH = 400_000, 200, 14, 64
OFFSETS = {"state": [-1, 0], "action": list(range(16))}


def plan(path: Path) -> sp.Pipe:
    windows = sp.read(path).window(1, by="episode", offsets=OFFSETS, pad="edge")
    return windows.shuffle().batch(BATCH).collate()


class Windows(Dataset):
    """The whole table is in memory as arrays, and a window is one gather for each column."""

    def __init__(self, path: Path) -> None:
        table = pq.read_table(path)
        flat = {name: table[name].combine_chunks().flatten().to_numpy() for name in OFFSETS}
        self.columns = {name: own.reshape(ROWS, JOINTS) for name, own in flat.items()}
        self.steps = {name: np.array(steps) for name, steps in OFFSETS.items()}

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, row: int) -> dict[str, np.ndarray]:
        first, window = row - row % LENGTH, {}
        for name, steps in self.steps.items():
            kept = np.minimum(np.maximum(rows := row + steps, first), first + LENGTH - 1)
            window |= {name: self.columns[name][kept], f"{name}_is_pad": kept != rows}
        return window


def dataloader(windows: Windows, workers: int) -> Batches:
    return counted(epochs(DataLoader(windows, BATCH, shuffle=True, num_workers=workers)))


def check(batches: Batches) -> None:
    for batch in itertools.islice(batches, 20):
        now = batch.columns["state"][:, 1:, 0]
        rows, last = now + torch.arange(16), now - now % LENGTH + LENGTH - 1
        require(torch.equal(batch.columns["action"][..., 0], rows.minimum(last)), "the actions")
        require(torch.equal(batch.columns["action_is_pad"], rows > last), "their mask")


def run(folder: Path) -> list[Result]:
    values = np.arange(ROWS, dtype=np.float32).repeat(JOINTS)
    lists = pa.ListArray.from_arrays(np.arange(ROWS + 1, dtype=np.int32) * JOINTS, values)
    table = pa.table({"episode": np.arange(ROWS) // LENGTH, "state": lists, "action": lists})
    pq.write_table(table, path := folder / "episodes.parquet", row_group_size=5000)
    peers = with_workers("DataLoader over arrays", partial(dataloader, Windows(path)))
    ways = our_ways(partial(plan, path), ours)
    ways.append(Contender("shardpipe", lambda: ours(plan(path).loader()), "loader()"))
    return race(ways, peers, check=check, target=2, unit="windows", rounds=3)
