"""The columns that `key=value` folders stand for."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import takewhile
from urllib.parse import unquote

from shardpipe.storage.files import File, paths_of

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(f"0|-?[1-9][0-9]{{0,17}}|{_NULL}")

Folders = dict[str, int | str | None]


def has_partitions(files: Sequence[File]) -> bool:
    return any("=" in path for path in paths_of(files))


def folder_values(files: Sequence[File], given: Sequence[str]) -> tuple[list[Folders], set[str]]:
    """Each file's values, and the keys whose values are text.

    The folders right above a file count, less those that all the `given` paths spell.
    """
    if not has_partitions(files):
        return [{}] * len(files), set()
    paths = (path if "://" in path else os.path.abspath(path) for path in given)
    spelled = set.intersection(*({*path.split("/")} for path in paths))
    found: list[dict[str, str]] = []
    for path in paths_of(files):
        above = path.split("/")[-2::-1]
        folders = [*takewhile(lambda name: "=" in name[1:] and name not in spelled, above)]
        pairs = (name.partition("=") for name in reversed(folders))
        found.append({unquote(key): unquote(value) for key, _, value in pairs})
    texts = {key for own in found for key, value in own.items() if not _INTEGER.fullmatch(value)}

    def parse(key: str, value: str) -> int | str | None:
        return None if value == _NULL else value if key in texts else int(value)

    return [{key: parse(key, value) for key, value in own.items()} for own in found], texts
