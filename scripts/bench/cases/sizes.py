"""Inputs at the ends of each scale."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import shardpipe as sp
from bench.cases import Case, batches, case, runs


def array(folder: Path, rows: int, *shape: int, dtype: type = np.float32) -> np.ndarray:
    np.save(folder / "x.npy", np.ones((rows, *shape), dtype))
    return np.asarray(np.load(folder / "x.npy", mmap_mode="r"))


def gathered(folder: Path, x: np.ndarray, size: int) -> Case:
    pipe = batches(sp.read_npy(folder / "x.npy").shuffle(), size)
    return Case(pipe, len(x), lambda rows: (torch.from_numpy(x[i]) for i in runs(rows, size)))


@case
def batches_of_1(folder: Path) -> Case:
    return gathered(folder, array(folder, 100_000, 16), 1)


@case
def batches_of_65536(folder: Path) -> Case:
    return gathered(folder, array(folder, 2**21, 16), 2**16)


@case
def rows_of_8_bytes(folder: Path) -> Case:
    return gathered(folder, array(folder, 2**22, dtype=np.int64), 256)


@case
def rows_of_50_mb(folder: Path) -> Case:
    return gathered(folder, array(folder, 8, 50 * 10**6, dtype=np.uint8), 1)


@case
def three_rows(folder: Path) -> Case:
    return gathered(folder, array(folder, 3, 16), 2)


@case
def no_batch(folder: Path) -> Case:
    x = array(folder, 100_000, 16)
    pipe = sp.read_npy(folder / "x.npy").shuffle()
    return Case(pipe, len(x), lambda rows: (torch.from_numpy(x[i].copy()) for i in rows.tolist()))


@case
def one_huge_file(folder: Path) -> Case:
    return gathered(folder, array(folder, 2**19, 1024), 64)


@case
def cold_cache(folder: Path) -> Case:
    path = folder / "x.npy"
    count = len(array(folder, 2**13, 4096))

    def evict() -> None:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def loop(rows):  # each pass has a map of its own, since mapped pages cannot be evicted
        x = np.load(path, mmap_mode="r")
        return (torch.from_numpy(x[i]) for i in runs(rows))

    def renew() -> None:
        cold.pipe = batches(sp.read_npy(path).shuffle())
        evict()

    cold = Case(sp.arange(0), count, loop, renew)
    return cold


@case
def small_files(folder: Path) -> Case:
    paths = [str(folder / f"{number}.txt") for number in range(10_000)]
    for path in paths:
        Path(path).write_bytes(b"x" * 1000)

    def read(path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    def loop(rows):
        for some in runs([paths[i] for i in rows]):
            yield {"path": some, "data": list(map(read, some))}

    return Case(batches(sp.read_files(folder).shuffle()), len(paths), loop)


@case
def columns_1000(folder: Path) -> Case:
    values = np.random.default_rng(0).random((1000, 16 * 1024), np.float32)
    table = pa.table({f"c{number}": column for number, column in enumerate(values)})
    pq.write_table(table, folder / "x.parquet", row_group_size=1024)

    def loop(groups):
        file = pq.ParquetFile(folder / "x.parquet")
        for number in groups:
            group = file.read_row_group(number).take(np.random.permutation(1024))
            columns = {k: torch.tensor(group[k].to_numpy()).split(256) for k in group.column_names}
            yield from ({k: parts[i] for k, parts in columns.items()} for i in range(4))

    return Case(batches(sp.read_parquet(folder).shuffle(), 256), 16, loop)
