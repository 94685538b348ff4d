"""Exact, fast, resumable data pipelines for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING

# Each name is imported on first use, so that the command line can answer before torch has loaded.
_HOMES = {
    "constructors": "IterableWrapper arange from_arrays from_iterable from_sequence from_source "
    "functional mix",
    "core.source": "Source",
    "core.transform": "Transform",
    "index": "Dim Layout Permutation broadcast_args match_levels",
    "pipe": "Pipe",
    "readers.folder": "read_files read_folder",
    "readers.libraries": "from_table read_delta read_hdf5 read_lance read_npz read_safetensors "
    "read_zarr",
    "readers.recipe": "from_config",
    "readers.records": "read_cache read_json read_jsonl read_mds read_megatron read_npy read_tar "
    "read_text read_tfrecord read_tokens",
    "readers.suffix": "read",
    "readers.tables": "read_arrow read_csv read_parquet",
    "stages.packing.pack": "cu_seqlens",
    "plan.sharding": "SHARDING_PRIORITIES",
}

if TYPE_CHECKING:
    from shardpipe.constructors import IterableWrapper as IterableWrapper
    from shardpipe.constructors import arange as arange
    from shardpipe.constructors import from_arrays as from_arrays
    from shardpipe.constructors import from_iterable as from_iterable
    from shardpipe.constructors import from_sequence as from_sequence
    from shardpipe.constructors import from_source as from_source
    from shardpipe.constructors import functional as functional
    from shardpipe.constructors import mix as mix
    from shardpipe.core.source import Source as Source
    from shardpipe.core.transform import Transform as Transform
    from shardpipe.index import Dim as Dim
    from shardpipe.index import Layout as Layout
    from shardpipe.index import Permutation as Permutation
    from shardpipe.index import broadcast_args as broadcast_args
    from shardpipe.index import match_levels as match_levels
    from shardpipe.pipe import Pipe as Pipe
    from shardpipe.plan.sharding import SHARDING_PRIORITIES as SHARDING_PRIORITIES
    from shardpipe.readers.folder import read_files as read_files
    from shardpipe.readers.folder import read_folder as read_folder
    from shardpipe.readers.libraries import from_table as from_table
    from shardpipe.readers.libraries import read_delta as read_delta
    from shardpipe.readers.libraries import read_hdf5 as read_hdf5
    from shardpipe.readers.libraries import read_lance as read_lance
    from shardpipe.readers.libraries import read_npz as read_npz
    from shardpipe.readers.libraries import read_safetensors as read_safetensors
    from shardpipe.readers.libraries import read_zarr as read_zarr
    from shardpipe.readers.recipe import from_config as from_config
    from shardpipe.readers.records import read_cache as read_cache
    from shardpipe.readers.records import read_json as read_json
    from shardpipe.readers.records import read_jsonl as read_jsonl
    from shardpipe.readers.records import read_mds as read_mds
    from shardpipe.readers.records import read_megatron as read_megatron
    from shardpipe.readers.records import read_npy as read_npy
    from shardpipe.readers.records import read_tar as read_tar
    from shardpipe.readers.records import read_text as read_text
    from shardpipe.readers.records import read_tfrecord as read_tfrecord
    from shardpipe.readers.records import read_tokens as read_tokens
    from shardpipe.readers.suffix import read as read
    from shardpipe.readers.tables import read_arrow as read_arrow
    from shardpipe.readers.tables import read_csv as read_csv
    from shardpipe.readers.tables import read_parquet as read_parquet
    from shardpipe.stages.packing.pack import cu_seqlens as cu_seqlens
else:
    __all__ = sorted(name for names in _HOMES.values() for name in names.split())

    def __getattr__(name: str) -> object:
        if name in ("index", "pretty"):
            return import_module(f"shardpipe.{name}")
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(import_module(f"shardpipe.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'shardpipe' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "index", "pretty"]
