"""HDF5 files, and so netCDF 4's, through h5py."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from shardpipe.formats.arrays.named import Layout, NamedArrays
from shardpipe.storage.files import File, local_file, version_of
from shardpipe.storage.mapped import map_file

with suppress(ImportError):  # importing it teaches HDF5 Blosc, LZ4 and Zstandard
    import hdf5plugin  # noqa: F401

_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"


class Hdf5(NamedArrays):
    kind = "HDF5 file"

    def scan(self, place: File) -> dict[str, Layout]:
        names: list[str] = []
        with _open(place) as root:
            root.visit_links(names.append)
            found = {name: root[name] for name in names}
            found = {name: own for name, own in found.items() if _has_rows(own)}
            used = (own for name, own in found.items() if name in (self.columns or [name]))
            if linked := {path for own in used for path in _find_linked(own, root)}:
                self.relied_on[place.path] = list(map(local_file, sorted(linked)))
            return {name: _layout(own) for name, own in found.items()}

    def version(self) -> str:
        linked = [own for place in self.places for own in self.relied_on.get(place.path, ())]
        return super().version() + (version_of([own.current() for own in linked]) if linked else "")

    def stamp(self, start: int, stop: int) -> str | None:
        return None if self.relied_on else super().stamp(start, stop)

    def open_file(self, place: File) -> dict[str, Any]:
        with place.open() as handle:
            memory = None if place.remote else map_file(handle, place.size)
        root, arrays = _open(place), {}
        for name in self.names:
            arrays[name] = dataset = root[name]
            if (text := h5py.check_string_dtype(dataset.dtype)) and text.encoding == "utf-8":
                arrays[name] = dataset.asstr()
            elif memory is not None and dataset.file == root and _is_flat(dataset):
                offset = dataset.id.get_offset()
                arrays[name] = np.ndarray(dataset.shape, dataset.dtype, memory, offset)
        return arrays


def _open(file: File) -> h5py.File:
    return h5py.File(file.open() if file.remote else file.path, "r")


def _find_linked(dataset: h5py.Dataset, root: h5py.File) -> Iterator[str]:
    """The other files that hold its values."""
    home = os.path.abspath(dataset.file.filename)
    if dataset.file != root:
        yield home
    names = {own.file_name for own in dataset.virtual_sources()} if dataset.is_virtual else set()
    for name in names.union(own[0] for own in dataset.external or ()) - {"."}:
        yield home if "%" in name else _locate(name, os.path.dirname(home))  # "%" is a pattern


def _locate(name: str, origin: str) -> str:
    """Where HDF5 looks for it. A virtual array would give fill values for a missing file."""
    tail = os.path.basename(name) if os.path.isabs(name) else name
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", origin).split(":")
    folders = *filter(None, prefixes), origin, os.getcwd()
    for path in (os.path.join(folder, end) for end in (name, tail) for folder in folders):
        if os.path.exists(path):
            return os.path.abspath(path)
    raise FileNotFoundError(f"some of its values lie in {name}, which is missing")


def _has_rows(entry: Any) -> bool:
    if not isinstance(entry, h5py.Dataset) or not entry.shape:
        return False
    return not (entry.is_scale and bytes(entry.attrs.get("NAME", b"")).startswith(_BARE_DIMENSION))


def _is_flat(dataset: h5py.Dataset) -> bool:
    """Whether it lies in the file just as NumPy would hold it."""
    if dataset.chunks or dataset.dtype.kind not in "iuf" or not dataset.id.get_storage_size():
        return False
    plain = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    return bool(plain and dataset.id.get_offset() is not None)


def _layout(dataset: h5py.Dataset) -> Layout:
    scales = [dataset] if dataset.is_scale else dataset.dims[0].values()
    # Texts and lists of any length lie outside the chunks, which only point at them.
    chunk = None if dataset.dtype.hasobject else dataset.chunks
    return Layout.of(dataset.shape, dataset.dtype, chunk, scales[0].name if scales else None)
