"""Zarr stores of format 2 or 3, through zarr-python."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import zarr

from shardpipe.core.block import Ints
from shardpipe.core.fingerprint import digest
from shardpipe.formats.arrays.named import Layout, NamedArrays
from shardpipe.storage.directories import Directory
from shardpipe.storage.files import File, check_local, local_file

_BARE = "value"  # the column of a store that is one array


class Zarr(NamedArrays):
    kind = "Zarr store"

    def __init__(self, places: Sequence[Directory], columns: Sequence[str] | None) -> None:
        super().__init__(places, columns)
        self._metadata = [_find_metadata(place, self.names) for place in places]

    def scan(self, place: Directory) -> dict[str, Layout]:
        root = _open(place)
        members = root.members(max_depth=None) if isinstance(root, zarr.Group) else [(_BARE, root)]
        arrays = {name: own for name, own in members if isinstance(own, zarr.Array) and own.shape}
        return {name: _layout(arrays[name]) for name in sorted(arrays)}

    def open_file(self, place: Directory) -> dict[str, Any]:
        root = _open(place)
        return {name: root[name] if isinstance(root, zarr.Group) else root for name in self.names}

    def read_file(self, number: int, rows: Ints, region: tuple[slice, ...]) -> dict[str, Any]:
        """A chunk that is gone reads as fill values, so the arrays must still be there."""
        try:
            return super().read_file(number, rows, region)
        finally:
            check_local(self._metadata[number])

    def files(self) -> list[str]:
        return [place.path for place in self.places]

    def version(self) -> str:
        """A chunk can change while the store's metadata stays, so this lists them all."""
        return digest(self.names, [place.list_versions() for place in self.places])


def _open(place: Directory) -> Any:
    if not place.remote:
        return zarr.open(place.path, mode="r")
    return zarr.open(place.url, mode="r", storage_options=dict(place.options or {}) or None)


def _find_metadata(place: Directory, names: Sequence[str]) -> list[File]:
    folders = (f"{place.path}/{name}" for name in ("", *names))
    paths = (os.path.join(own, name) for own in folders for name in ("zarr.json", ".zarray"))
    return [local_file(path) for path in paths if os.path.isfile(path)]


def _layout(array: Any) -> Layout:
    # xarray names the dimensions in one way for each format.
    axes = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return Layout.of(array.shape, np.dtype(array.dtype), array.chunks, axes[0] if axes else None)
