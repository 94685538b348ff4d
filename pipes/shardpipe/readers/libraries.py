"""Sources over other libraries. Each imports its library when it is called."""

from __future__ import annotations

from typing import Any

from shardpipe.core.errors import import_extra
from shardpipe.core.protocols import Reading
from shardpipe.core.source import Source
from shardpipe.formats.custom.adapt import adapt
from shardpipe.formats.records.spans import chosen
from shardpipe.readers.records import Names, Rows
from shardpipe.storage.directories import find_directories
from shardpipe.storage.names import suffixes
from shardpipe.storage.paths import Options, Paths, find_files


def _read(reader: str, *sources: Source) -> Rows:
    first, *others = (Rows(Reading((), adapt(source, reader))) for source in sources)
    return first.concat(*others) if others else first


def _read_files(reader: str, kind: Any, path: Paths, columns: Names, options: Options) -> Rows:
    files = find_files(path, suffixes(reader), options)
    if packed := [file.path for file in files if file.compression]:
        raise ValueError(f"{packed[0]} is compressed, and arrays are read in place; decompress it")
    return _read(reader, kind(files, chosen(reader, columns)))


def _read_tables(
    reader: str, kind: Any, path: Paths, columns: Names, version: Any, options: Options
) -> Rows:
    names, places = chosen(reader, columns), find_directories(reader, path, options)
    return _read(reader, *(kind(place, names, version) for place in places))


def from_table(table: Any, *, columns: Names = None) -> Rows:
    """The rows of a pyarrow table, a pandas or Polars frame, or a Hugging Face Dataset.

    >>> import pyarrow as pa
    >>> from_table(pa.table({"id": [5, 7], "text": ["a", None]}))[1]
    {'id': 7, 'text': None}
    """
    from shardpipe.integrations.frames import table_rows

    return _read("from_table", table_rows(table, chosen("from_table", columns)))


def read_hdf5(path: Paths, *, columns: Names = None, storage_options: Options = None) -> Rows:
    """Slices of the first axis of the datasets in HDF5 or netCDF 4 files, by their paths."""
    import_extra("h5py", "hdf5")
    from shardpipe.formats.arrays.hdf5 import Hdf5

    return _read_files("read_hdf5", Hdf5, path, columns, storage_options)


def read_zarr(path: Paths, *, columns: Names = None, storage_options: Options = None) -> Rows:
    """Slices of the first axis of the arrays in Zarr stores, by their paths."""
    import_extra("zarr", "zarr")
    from shardpipe.formats.arrays.zarr import Zarr

    stores = find_directories("read_zarr", path, storage_options)
    return _read("read_zarr", Zarr(stores, chosen("read_zarr", columns)))


def read_npz(path: Paths, *, columns: Names = None, storage_options: Options = None) -> Rows:
    """Slices of the first axis of the arrays in .npz files, by name. Nothing is unpickled."""
    from shardpipe.formats.arrays.npz import Npz

    return _read_files("read_npz", Npz, path, columns, storage_options)


def read_safetensors(
    path: Paths, *, columns: Names = None, storage_options: Options = None
) -> Rows:
    """Slices of the first axis of the tensors in safetensors files, by name."""
    import_extra("safetensors", "safetensors")
    from shardpipe.formats.arrays.safetensors import Safetensors

    return _read_files("read_safetensors", Safetensors, path, columns, storage_options)


def read_lance(
    path: Paths,
    *,
    columns: Names = None,
    version: int | str | None = None,
    storage_options: Options = None,
) -> Rows:
    """The rows of a Lance data set, at a version or a tag; by default the latest."""
    import_extra("lance", "lance")
    from shardpipe.formats.frames.lance import Lance

    return _read_tables("read_lance", Lance, path, columns, version, storage_options)


def read_delta(
    path: Paths,
    *,
    columns: Names = None,
    version: int | None = None,
    storage_options: Options = None,
) -> Rows:
    """The rows of a Delta table at a version, by default the latest, without the deleted ones."""
    import_extra("deltalake", "delta")
    from shardpipe.formats.frames.delta import Delta

    return _read_tables("read_delta", Delta, path, columns, version, storage_options)
