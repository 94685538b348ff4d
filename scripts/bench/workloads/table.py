"""A shuffled click log in Parquet, as batches of 4,096 with a tensor for each of 41 columns."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor
from torch.utils.data import DataLoader

import shardpipe as sp
from bench.harness import Batches, Job, epochs, our_ways, race, require, with_workers
from bench.report import Result

BATCH, FILES, FILE_ROWS, GROUP_ROWS, COLUMNS = 4096, 8, 500_000, 65_536, 41


@dataclass
class Taken:
    """The first of some batches, and the ids in all."""

    first: dict[str, Tensor]
    ids: list[Tensor]

    @staticmethod
    def of(batches: Iterable[dict[str, Tensor]]) -> "Taken":
        first = next(batches := iter(batches))
        return Taken(first, [first["id"], *(batch["id"] for batch in batches)])

    def __len__(self) -> int:
        return sum(map(len, self.ids))


def write(folder: Path) -> None:
    rng = np.random.default_rng(0)
    columns = {"label": rng.integers(0, 2, FILE_ROWS, np.int32)}
    columns |= {f"f{i}": rng.standard_normal(FILE_ROWS, np.float32) for i in range(13)}
    for i in range(26):
        columns[f"c{i}"] = (rng.zipf(1.3, FILE_ROWS) % 10 ** (2 + i % 5)).astype(np.int32)
    for part in range(FILES):
        table = pa.table({"id": np.arange(FILE_ROWS) + part * FILE_ROWS, **columns})
        pq.write_table(table, folder / f"part-{part}.parquet", row_group_size=GROUP_ROWS)


def check(floats: Tensor, batches: Batches) -> None:
    ids: list[Tensor] = []
    while len(ids) < 20:
        taken = next(batches)
        first, ids = taken.first, ids + taken.ids
        shapes = [tuple(column.shape) for column in first.values() if isinstance(column, Tensor)]
        require(shapes == [(BATCH,)] * COLUMNS, "a tensor for each column")
        require(torch.equal(first["f0"], floats[first["id"] % FILE_ROWS]), "the files' rows")
    seen = torch.cat(ids)
    require(len(seen.unique()) == len(seen), "no row twice in an epoch")
    require((seen.diff() != 1).float().mean() > 0.9, "a shuffle")


def plan(files: Path | list[Path]) -> sp.Pipe:
    return sp.read_parquet(files).shuffle().batch(BATCH).collate()


def ours(pipe: Iterable[dict[str, Tensor]]) -> Batches:
    # Whole epochs are timed, since the first batch of each pays for opening all the lanes.
    yield Taken(next(iter(pipe)), [])
    yield from map(Taken.of, itertools.repeat(pipe))


def hugging_face(folder: Path, workers: int) -> Batches:
    files = sorted(map(str, folder.glob("*.parquet")))
    rows = datasets.IterableDataset.from_parquet(files, cache_dir=str(folder / "hf"))
    rows = rows.shuffle(seed=0).with_format("torch").batch(BATCH)
    loader = DataLoader(rows, None, num_workers=workers, persistent_workers=workers > 0)
    batches = epochs(loader, rows.set_epoch)
    yield Taken.of(itertools.islice(batches, 64))  # untimed, since its first ones are slower
    for batch in batches:
        yield Taken.of([batch])


def prepare(folder: Path) -> Job:
    write(folder)
    floats = pq.read_table(folder / "part-0.parquet", columns=["f0"])["f0"].to_numpy()
    return Job(partial(plan, folder), ours, partial(check, torch.tensor(floats)))


def run(folder: Path) -> list[Result]:
    job = prepare(folder)
    return race(
        our_ways(job.plan, ours),
        with_workers("Hugging Face streaming", partial(hugging_face, folder)),
        check=job.check,
        target=10,
    )
