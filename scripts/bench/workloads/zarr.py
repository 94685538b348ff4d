"""Shuffled images from a Zarr store, with its default codec."""

from pathlib import Path
from typing import Any

import zarr

from bench import chunked
from bench.report import Result


def write(path: Path, arrays: dict[str, Any]) -> None:
    root = zarr.create_group(path)
    for name, array in arrays.items():
        root.create_array(name, data=array, chunks=(chunked.CHUNK_ROWS, *array.shape[1:]))


def open_arrays(path: Path) -> dict[str, Any]:
    return dict(zarr.open_group(path, mode="r").arrays())


def run(folder: Path) -> list[Result]:
    return chunked.run("zarr", folder / "images.zarr", write, open_arrays)
