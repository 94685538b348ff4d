"""Zarr stores of format 2 or 3, through zarr-python."""

from __future__ import annotations

import asyncio
import os
import posixpath
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from itertools import product
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, StorePath, WrapperStore

from shardpipe.core.faults import changed
from shardpipe.core.fingerprint import digest
from shardpipe.formats.arrays.named import Layout, NamedArrays
from shardpipe.storage.directories import Directory
from shardpipe.storage.files import File, local_file, remote_file, version_of

_BARE = "value"  # the column of a store that is one array
_METADATA = {2: ".zarray", 3: "zarr.json"}  # of an array, by format
_MOST_SKEW = 60  # seconds by which a store's clock may be ahead


class Zarr(NamedArrays):
    kind = "Zarr store"

    def __init__(self, places: Sequence[Directory], columns: Sequence[str] | None) -> None:
        self._built = time.time()
        super().__init__(places, columns)
        # A chunk that is gone reads as fill values, so the arrays must still be there.
        self.relied_on = {place.path: _find_metadata(place, self.names) for place in places}

    def scan(self, place: Directory) -> dict[str, Layout]:
        root = zarr.open(_find_store(place), mode="r")
        members = root.members(max_depth=None) if isinstance(root, zarr.Group) else [(_BARE, root)]
        arrays = {name: own for name, own in members if isinstance(own, zarr.Array) and own.shape}
        return {name: _layout(arrays[name]) for name in sorted(arrays)}

    def open_file(self, place: Directory) -> dict[str, Any]:
        root, arrays = zarr.open(store := _find_store(place), mode="r"), {}
        for name in self.names:
            own: Any = root[name] if isinstance(root, zarr.Group) else root
            watched = StorePath(_Watched(store, place.path, self._built, own), own.path)
            arrays[name] = zarr.Array(zarr.AsyncArray(own.metadata, watched))
        return arrays

    def files(self) -> list[str]:
        return [place.path for place in self.places]

    def version(self) -> str:
        """A chunk can change while the store's metadata stays, so this lists them all."""
        return digest(self.names, [place.list_versions() for place in self.places])

    def stamp(self, start: int, stop: int) -> str:
        """From the objects that hold these rows alone, since a store may have millions."""
        number = int(self.offsets.searchsorted(start, "right")) - 1
        place, first, facts = self.places[number], int(self.offsets[number]), []
        for name, array in self._arrays(number).items():
            step, *sizes = array.shards or array.chunks
            own = range((start - first) // step, -((first - stop) // step))
            others = (range(-(-n // size)) for n, size in zip(array.shape[1:], sizes, strict=True))
            keys = map(array.metadata.encode_chunk_key, product(own, *others))
            paths = (os.path.join(place.url, array.path, key) for key in keys)
            facts.append([name, repr(array.metadata), [_find_version(place, p) for p in paths]])
        return digest(facts)


def _find_version(place: Directory, path: str) -> str | None:
    with suppress(FileNotFoundError):  # it holds only the fill value
        own = remote_file(place.store, path, place.store.info(path)) if place.remote else None
        return version_of([own or local_file(path)])
    return None


def _find_store(place: Directory) -> Store:
    if not place.remote:
        return LocalStore(place.path, read_only=True)
    return FsspecStore.from_url(place.url, dict(place.options or {}), read_only=True)


class _Watched(WrapperStore[Any]):
    """One array's chunks. It refuses those that are cut short, or were written after `built`.

    Listing them all would take too long.
    """

    def __init__(self, store: Store, path: str, built: float, array: Any) -> None:
        super().__init__(store)
        self.inner: Any = store
        self.path, self.built = path, built
        self.metadata = posixpath.join(array.path, _METADATA[array.metadata.zarr_format])
        outermost = () if array.shards else array.compressors[-1:]
        self.is_blosc = any(type(own).__name__ in ("Blosc", "BloscCodec") for own in outermost)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        reading = self.inner.get(key, prototype, byte_range)
        if isinstance(self.inner, LocalStore):
            data, written = await reading, _find_time(f"{self.path}/{key}")
        else:
            data, written = await asyncio.gather(reading, self._ask_time(key))
        # A time far in the future is that of a copy from a machine with another clock.
        if self.built < written < time.time() + _MOST_SKEW:
            raise changed(f"{self.path}/{key}")
        if data is not None and not self._is_whole(data.as_numpy_array()):
            raise ValueError(f"{self.path}/{key} is cut short or damaged")
        return data

    def _is_whole(self, data: NDArray[np.uint8]) -> bool:
        """zarr takes an empty shard for a missing one. Blosc reads as far as its header says."""
        stated = int.from_bytes(data[12:16].tobytes(), "little") if self.is_blosc else 1
        return 0 < stated <= len(data)

    async def _ask_time(self, key: str) -> float:
        self.inner.fs.invalidate_cache(path := f"{self.inner.path}/{key}")
        with suppress(FileNotFoundError):
            info = await self.inner.fs._info(path)  # fsspec's spelling of "async"
            stamp = info.get("LastModified") or info.get("Last-Modified") or info.get("mtime")
            stamp = parsedate_to_datetime(stamp) if "Last-Modified" in info else stamp
            return stamp.timestamp() if isinstance(stamp, datetime) else 0
        # Nothing tells when a chunk was removed, but it may have gone with its array.
        return time.time() if key == self.metadata else await self._ask_time(self.metadata)


def _find_time(path: str) -> float:
    """When it was written or removed. Zarr removes a chunk that gets only the fill value."""
    try:
        return os.stat(path).st_mtime
    except (FileNotFoundError, NotADirectoryError):
        return _find_time(os.path.dirname(path))


def _find_metadata(place: Directory, names: Sequence[str]) -> list[File]:
    folders = (f"{place.path}/{name}" for name in ("", *names))
    paths = (os.path.join(own, name) for own in folders for name in _METADATA.values())
    return [local_file(path) for path in paths if os.path.isfile(path)]


def _layout(array: Any) -> Layout:
    # xarray names the dimensions in one way for each format.
    axes = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return Layout.of(array.shape, np.dtype(array.dtype), array.chunks, axes[0] if axes else None)
