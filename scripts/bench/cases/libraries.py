"""The sources over other libraries, and streams of files. Each has numbers and text, or arrays."""

import json
import warnings
from functools import partial
from pathlib import Path

import deltalake
import h5py
import lance
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
import torch
import zarr

import shardpipe as sp
from bench.cases import Case, batches, case, runs, scaled
from bench.cases.readers import (
    FILES,
    RECORDS,
    ROWS,
    jsonl,
    of_rows,
    of_table,
    reader,
    tar,
    text,
    write_tar,
    write_text,
    written,
)

STEPS, CHUNK = scaled(2048), 64


def make_arrays() -> dict[str, np.ndarray]:
    signal = np.random.default_rng(0).integers(0, 99, (STEPS, 8, 50)).astype(np.float32)
    return {"signal": signal, "step": np.arange(STEPS)}


def of_named(arrays):
    columns = {name: torch.tensor(np.asarray(arrays[name][:])) for name in ("signal", "step")}
    for rows in torch.randperm(STEPS).split(64):
        yield {name: column[rows] for name, column in columns.items()}


def write_hdf5(path: Path) -> None:
    with h5py.File(path, "w") as file:
        for name, array in make_arrays().items():
            chunks = min(CHUNK, STEPS), *array.shape[1:]
            file.create_dataset(name, data=array, chunks=chunks, compression="lzf")


def write_zarr(path: Path) -> None:
    for name, array in make_arrays().items():
        zarr.open_group(path).create_array(name, data=array, chunks=(CHUNK, *array.shape[1:]))


def write_lance(path: Path) -> None:
    warnings.filterwarnings("ignore", "lance is not fork-safe")
    lance.write_dataset(pa.Table.from_pylist(RECORDS), path)


reader("h5", write_hdf5, lambda path: of_named(h5py.File(path)), "read_hdf5")
reader("zarr", write_zarr, lambda path: of_named(zarr.open(path, mode="r")))
reader("npz", lambda p: np.savez_compressed(p, **make_arrays()), lambda p: of_named(np.load(p)))
reader(
    "safetensors",
    lambda path: safetensors.numpy.save_file(make_arrays(), path),
    lambda path: of_named(safetensors.numpy.load_file(path)),
)
reader("lance", write_lance, lambda path: of_table(lance.dataset(path).to_table()))
reader(
    "json",
    lambda path: path.write_text(json.dumps(RECORDS, indent=1)),
    lambda path: of_rows(json.loads(path.read_bytes())),
)
streamed = partial(sp.read, index=False)
reader("jsonl", written, partial(jsonl, open), "stream_jsonl", streamed)
reader("parquet", written, lambda path: of_table(pq.read_table(path)), "stream_parquet", streamed)
reader("tar", write_tar, tar, "stream_tar", streamed)
reader("txt", write_text, text, "stream_text", streamed)


@case
def read_delta(folder: Path) -> Case:
    for _ in range(FILES):
        deltalake.write_deltalake(folder, pa.Table.from_pylist(RECORDS), mode="append")
    paths = deltalake.DeltaTable(folder).file_uris()  # deltalake cannot run in a worker

    def loop(files):
        return (batch for i in files for batch in of_table(pq.read_table(paths[i])))

    return Case(batches(sp.read_delta(folder).shuffle()), FILES, loop)


@case
def from_table(folder: Path) -> Case:
    parts = pa.Table.from_pylist(RECORDS * FILES).to_batches(1000)
    whole = (table := pa.Table.from_batches(parts)).combine_chunks()

    def loop(rows):
        return (batch for some in runs(rows, ROWS) for batch in of_table(whole.take(some)))

    return Case(batches(sp.from_table(table).shuffle()), len(table), loop)


@case
def read_cache(folder: Path) -> Case:
    sp.from_sequence(RECORDS * FILES).cache(folder / "cache", "v1")
    sp.from_sequence(RECORDS * FILES).write(folder / "rows.arrow")
    whole = pa.ipc.open_file(pa.memory_map(str(folder / "rows.arrow"))).read_all().combine_chunks()

    def loop(rows):
        return (batch for some in runs(rows, ROWS) for batch in of_table(whole.take(some)))

    return Case(batches(sp.read_cache(folder / "cache").shuffle()), len(whole), loop)


@case
def tile_hdf5(folder: Path) -> Case:
    scenes, rng = scaled(16), np.random.default_rng(0)
    with h5py.File(path := folder / "scenes.h5", "w") as file:
        for name in "image", "mask":
            values = rng.integers(0, 9, (scenes, 256, 256), np.uint8)
            file.create_dataset(name, data=values, chunks=(1, 64, 64), compression="lzf")

    def loop(tiles):
        arrays = dict(h5py.File(path))
        for some in runs(tiles):
            corners = np.stack([some // 4 % 4, some % 4], 1) * 64
            places = [
                (n, slice(y, y + 64), slice(x, x + 64))
                for n, (y, x) in zip((some // 16).tolist(), corners.tolist(), strict=True)
            ]
            batch = {k: np.stack([own[at] for at in places]) for k, own in arrays.items()}
            batch |= {"__tile__": corners, "__sample__": some // 16}
            yield {name: torch.from_numpy(own) for name, own in batch.items()}

    return Case(batches(sp.read_hdf5(path).tile((64, 64)).shuffle()), 16 * scenes, loop)
