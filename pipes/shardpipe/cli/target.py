"""From a command's TARGET to a Pipe."""

from __future__ import annotations

import os
import pkgutil
import re
import sys
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from types import ModuleType
from typing import Any

from shardpipe.pipe import Pipe
from shardpipe.readers.records import read_npy, read_tokens
from shardpipe.storage.paths import find_files


def load_target(target: str, length: int | None, dtype: str) -> Pipe[Any]:
    match = re.fullmatch(r"(.+\.py|[\w.]+):([\w.]+)", target)
    if match is None or os.path.exists(target):
        return _read(target, length, dtype)
    place, name = match.groups()
    if place.endswith(".py"):
        found = attrgetter(name)(_import_file(place))
    else:
        sys.path.insert(0, os.getcwd())
        found = pkgutil.resolve_name(target)
    pipe = found() if callable(found) else found
    if not isinstance(pipe, Pipe):
        raise TypeError(f"{target} gives a {type(pipe).__name__}, not a Pipe")
    return pipe


def _read(target: str, length: int | None, dtype: str) -> Pipe[Any]:
    if target.endswith(".py"):
        raise ValueError(f"name the Pipe in that file, as in {target}:pipe")
    paths = [file.path for file in find_files(target, (".npy", ".bin"))]
    if length is not None:
        return read_tokens(paths, length, dtype).unsharded()
    if other := next((path for path in paths if not path.lower().endswith(".npy")), None):
        raise ValueError(f"{other} is no .npy file; if it holds tokens, pass --length")
    return read_npy(paths).unsharded()


def _import_file(path: str) -> ModuleType:
    """Import it as its neighbours would, so that its pipe's functions pickle."""
    folder, file = os.path.split(os.path.abspath(path))
    name = file.removesuffix(".py")
    spec = spec_from_file_location(f"{name}_target" if name in sys.modules else name, path)
    assert spec is not None and spec.loader is not None
    sys.path.insert(0, folder)
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
