"""Shuffled images from an HDF5 file in gzip chunks."""

from pathlib import Path
from typing import Any

import h5py

from bench import chunked
from bench.report import Result


def write(path: Path, arrays: dict[str, Any]) -> None:
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            chunks = chunked.CHUNK_ROWS, *array.shape[1:]
            file.create_dataset(name, data=array, chunks=chunks, compression=1)


def run(folder: Path) -> list[Result]:
    return chunked.run("h5py", folder / "images.h5", write, lambda path: dict(h5py.File(path)))
