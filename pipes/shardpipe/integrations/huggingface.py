"""Finding the shuffle buffers of Hugging Face's iterable datasets, which their states leave out."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from shardpipe.core.fingerprint import digest

_SEARCHED_ITEMS = 256  # of a list or a dict, which may hold all the rows


def find_shuffle_seeds(iterable: Any) -> str | None:
    """A digest of the seeds of any such buffers in it, also inside a loader or a user's class."""
    if not (module := sys.modules.get("datasets.iterable_dataset")):
        return None
    buffers = (
        part
        for part in _walk_iterables(iterable, set())
        if isinstance(part, module.BufferShuffledExamplesIterable)
    )
    seeds = [buffer.generator.bit_generator.state for buffer in buffers]
    return digest(seeds)[:12] if seeds else None


def _walk_iterables(value: Any, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen or not (hasattr(type(value), "__iter__") or hasattr(value, "state_dict")):
        return
    seen.add(id(value))
    yield value
    inner = value if type(value) in (list, tuple, dict) else getattr(value, "__dict__", ())
    for part in islice(inner.values() if isinstance(inner, dict) else inner, _SEARCHED_ITEMS):
        yield from _walk_iterables(part, seen)
