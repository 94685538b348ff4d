"""Whether the files that were found are the whole data set, and are the data itself."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from typing import TYPE_CHECKING

from shardpipe.storage.streams import plain_name

if TYPE_CHECKING:
    from shardpipe.storage.files import File

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\b[^/]*", re.S)  # TensorFlow's and Hugging Face's
_POINTER, _POINTER_BYTES = b"version https://git-lfs.", range(120, 200)


def check_whole(paths: Iterable[str]) -> None:
    """Raise if a folder's shards are there twice, or fewer than their names say."""
    kept: dict[str, str] = {}
    sets = defaultdict[tuple[str, str], set[int]](set)
    for path in paths:
        if kept.setdefault(plain := plain_name(path), path) != path:
            raise ValueError(
                f"{kept[plain]} and {path} may hold the same rows; choose with a pattern"
            )
        if match := _SHARD.fullmatch(path):
            sets[match[1], match[3]].add(int(match[2]))
    for (stem, total), numbers in sets.items():
        if len(numbers) < int(total):
            gap = next(n for n in count(int(total) in numbers) if n not in numbers)
            raise FileNotFoundError(
                f"{stem}-{gap:0{len(total)}}-of-{total} is missing: the folder has {len(numbers)} "
                f"of those {int(total)} shards. To read just these, pass the pattern {stem}-*"
            )


def check_fetched(files: Iterable[File]) -> None:
    for file in files:
        small = not file.remote and file.size in _POINTER_BYTES
        if small and file.read(0, len(_POINTER)) == _POINTER:
            raise ValueError(f"{file.path} is a Git LFS pointer, not the data; run git lfs pull")
