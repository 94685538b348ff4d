"""safetensors files. A local one is mapped, and a remote one is fetched whole."""

from __future__ import annotations

import json
import math
from contextlib import suppress
from typing import Any

import safetensors.torch
from safetensors import safe_open
from torch import Tensor

from shardpipe.formats.arrays.named import Layout, NamedArrays
from shardpipe.storage.files import File

_MOST_HEADER_BYTES = 100_000_000  # the library's own limit


class Safetensors(NamedArrays):
    kind = "safetensors file"

    def scan(self, place: File) -> dict[str, Layout]:
        """The library has no way to read a remote file's header alone."""
        size = int.from_bytes(place.read(0, 8), "little")
        if size > min(place.size - 8, _MOST_HEADER_BYTES):
            raise ValueError(f"its header would have {size} bytes")
        header, layouts, end = json.loads(place.read(8, 8 + size)), {}, 0
        header.pop("__metadata__", None)
        for name, entry in sorted(header.items()):
            shape, (start, stop) = tuple(entry["shape"]), entry["data_offsets"]
            item_bytes, end = (stop - start) // max(math.prod(shape), 1), max(end, stop)
            if shape:
                chunk = shape if place.remote else None
                layouts[name] = Layout(shape, entry["dtype"], item_bytes, chunk)
        if 8 + size + end != place.size:
            raise ValueError(f"its header states {8 + size + end} bytes, and it has {place.size}")
        return layouts

    def open_file(self, place: File) -> dict[str, Any]:
        if place.remote:
            tensors = safetensors.torch.load(place.read(0, place.size))
            return {name: _as_array(tensors[name]) for name in self.names}
        with safe_open(place.path, "pt") as file:
            return {name: _as_array(file.get_tensor(name)) for name in self.names}


def _as_array(tensor: Tensor) -> Any:
    """NumPy's copies start no threads, but it lacks some dtypes."""
    with suppress(TypeError):
        return tensor.numpy()
    return tensor
