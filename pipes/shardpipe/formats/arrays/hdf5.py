"""HDF5 files, and so netCDF 4's, through h5py."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from shardpipe.formats.arrays.named import Layout, NamedArrays
from shardpipe.storage.files import File
from shardpipe.storage.mapped import map_file

with suppress(ImportError):  # importing it teaches HDF5 Blosc, LZ4 and Zstandard
    import hdf5plugin  # noqa: F401

_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"


class Hdf5(NamedArrays):
    kind = "HDF5 file"
    _linked = False  # some values lie in other files, which may change while these do not

    def scan(self, place: File) -> dict[str, Layout]:
        names: list[str] = []
        with _open(place) as root:
            root.visit_links(names.append)
            found = {name: root[name] for name in names}
            found = {name: own for name, own in found.items() if _has_rows(own)}
            if any(own.file != root or own.is_virtual or own.external for own in found.values()):
                self._linked = True
            return {name: _layout(own) for name, own in found.items()}

    def stamp(self, start: int, stop: int) -> str | None:
        return None if self._linked else super().stamp(start, stop)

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
