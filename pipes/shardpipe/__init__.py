"""Exact, fast, resumable data pipelines for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING

# Each name is imported on first use, so that the command line can answer before torch has loaded.
_HOMES = {
    "constructors": "arange from_arrays from_iterable from_sequence read_npy read_tokens",
    "index": "Dim Layout Permutation broadcast_args match_levels",
    "pipe": "Pipe",
    "stages.sharding": "SHARDING_PRIORITIES",
}

if TYPE_CHECKING:
    from shardpipe.constructors import arange as arange
    from shardpipe.constructors import from_arrays as from_arrays
    from shardpipe.constructors import from_iterable as from_iterable
    from shardpipe.constructors import from_sequence as from_sequence
    from shardpipe.constructors import read_npy as read_npy
    from shardpipe.constructors import read_tokens as read_tokens
    from shardpipe.index import Dim as Dim
    from shardpipe.index import Layout as Layout
    from shardpipe.index import Permutation as Permutation
    from shardpipe.index import broadcast_args as broadcast_args
    from shardpipe.index import match_levels as match_levels
    from shardpipe.pipe import Pipe as Pipe
    from shardpipe.stages.sharding import SHARDING_PRIORITIES as SHARDING_PRIORITIES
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
