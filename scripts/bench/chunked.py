"""Shuffled batches of 256 images of 3 KB, from arrays that are compressed in chunks of rows."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

import shardpipe as sp
from bench.harness import Contender
from bench.libraries import ByBatch, by_batch, compare, each_batch
from bench.report import Result

ROWS, CHUNK_ROWS, BATCH = 60_000, 100, 256


class ByRow(Dataset):
    def __init__(self, open: Callable[[], Any]) -> None:
        self.open, self.arrays = open, {}

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, row: int) -> dict[str, Any]:
        self.arrays = self.arrays or self.open()
        return {name: array[row] for name, array in self.arrays.items()}


def take(arrays: dict[str, Any], rows: Any) -> dict[str, Any]:
    return {name: array[rows] for name, array in arrays.items()}


def cpu_per_row(path: Path, passes: int) -> float:
    pipe, start = sp.read(path).shuffle().batch(BATCH).collate(), time.process_time()
    rows = sum(len(batch["id"]) for _ in range(passes) for batch in pipe)
    return (time.process_time() - start) / rows


def run(
    library: str, path: Path, write: Callable[[Path, dict[str, Any]], None], open: Any
) -> list[Result]:
    images = np.random.default_rng(0).integers(0, 16, (ROWS, 32, 32, 3), np.uint8)
    write(path, arrays := {"id": np.arange(ROWS), "image": images})
    write(small := path.with_stem("small"), {k: own[: ROWS // 10] for k, own in arrays.items()})
    opener, options = partial(open, path), {"num_workers": 2, "persistent_workers": True}
    by_row = Contender(
        f"DataLoader over {library}",
        lambda: each_batch(DataLoader(ByRow(opener), BATCH, shuffle=True, **options)),
        "by row, 2 workers",
    )
    peers = [by_row, by_batch(library, ByBatch(ROWS, opener, take), BATCH)]
    results = compare(path.name, partial(sp.read, path), peers, arrays, BATCH, 5)
    large = cpu_per_row(path, 1)
    growth, name = large / cpu_per_row(small, 10), "CPU for a row, and against a tenth of the data"
    return [
        *results,
        Result(name, f"{large * 1e6:.1f} us", f"{growth:.2f}x", "1.25x", growth <= 1.25),
    ]
