"""Aids for formats in which one file leads to others."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shardpipe.storage.paths import Paths, find_files
from shardpipe.storage.remote import REQUESTS

T = TypeVar("T")
U = TypeVar("U")


def entries(paths: Paths) -> list[str]:
    """Each path or pattern that was given, not yet expanded."""
    if isinstance(paths, str | os.PathLike):
        return [os.fspath(paths)]
    ordered = isinstance(paths, Iterable) and not isinstance(paths, set | frozenset)
    if not ordered or not (paths := list(paths)):
        find_files(paths, ())  # says what is wrong
    return [os.fspath(entry) for entry in paths]


def suffixed(entry: str, suffix: str) -> str:
    """A path or URL with more at the end of its name."""
    name, *query = entry.split("?", entry.startswith(("http://", "https://")))
    return "?".join([name + suffix, *query])


def for_each(request: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """On threads, since each call may wait for a server."""
    with ThreadPoolExecutor(REQUESTS) as pool:
        return list(pool.map(request, items))
