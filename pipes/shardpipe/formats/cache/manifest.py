"""What describes a cache: a footer on each part, and a manifest that lists a finished one's parts.

In format 1 the manifest has only the parts' sizes, and the parts have no footers.
"""

from __future__ import annotations

import json
import re
from typing import Any, BinaryIO

import msgspec

from shardpipe.storage.destinations import Destination
from shardpipe.storage.files import File

FORMAT = 2
MANIFEST = "cache.json"
_MANIFESTS = re.compile(r"cache(-[0-9a-f]{32})?\.json")
_FOLDERS = re.compile("[0-9a-f]{32}")
_MAGIC, _TAIL_BYTES = b"SPCACHE2", 2**14


class PieceInfo(msgspec.Struct, array_like=True):
    nbytes: int
    rows: int
    totals: dict[str, int]  # the values in each column of lists


class Part(msgspec.Struct):
    name: str
    size: int
    pieces: list[PieceInfo] | None = None  # None in format 1


class Manifest(msgspec.Struct):
    format: int
    key: str
    parts: list[Part] = []
    upstream: str = ""  # a digest of the order that it stored
    batch_axes: int = 0
    files: list[str] = []  # that it was made from
    sample: str = ""  # of those files, as a state has it
    finished: float = 0  # the time
    sizes: list[int] = []  # of the parts, in format 1


def numbered_part(number: int) -> str:
    return f"{number:05d}.part"


def write_footer(handle: BinaryIO, footer: dict[str, Any]) -> None:
    data = msgspec.json.encode(footer)
    handle.write(data + len(data).to_bytes(8, "little") + _MAGIC)


def read_footer(part: File) -> dict[str, Any] | None:
    tail = part.read(max(part.size - _TAIL_BYTES, 0), part.size)
    if not tail.endswith(_MAGIC):
        return None
    size = int.from_bytes(tail[-16:-8], "little") + 16
    tail = tail[-size:] if size <= len(tail) else part.read(part.size - size, part.size)
    return dict(json.loads(tail[:-16]))


def read_manifest(folder: Destination, name: str) -> Manifest | None:
    if (data := folder.read(name)) is None:
        return None
    try:
        if (format := json.loads(data)["format"]) not in (1, FORMAT):
            raise ValueError(f"it has format {format}, and this version reads up to {FORMAT}")
        manifest = msgspec.json.decode(data, type=Manifest)
    except (ValueError, TypeError, KeyError, msgspec.DecodeError) as error:
        raise ValueError(f"{folder / name} is no cache's manifest: {error}; delete it") from None
    manifest.parts += map(Part, map(numbered_part, range(len(manifest.sizes))), manifest.sizes)
    return manifest


def find_manifest(path: Destination, key: str | None) -> tuple[Destination, str, Manifest]:
    """The one cache at a manifest's path, in a cache's folder, or among the folders of `path`."""
    if _MANIFESTS.fullmatch(path.name):
        names = [(path.parent, path.name)]
    else:
        folders = [path, *(path / name for name in sorted(filter(_FOLDERS.fullmatch, path.list())))]
        names = [
            (own, name) for own in folders for name in filter(_MANIFESTS.fullmatch, own.list())
        ]
    every = [(own, name, m) for own, name in names if (m := read_manifest(own, name))]
    # Adding or changing a file leaves the manifest from before beside the new one.
    found = [
        (folder, name, old)
        for folder, name, old in every
        if key in (None, old.key)
        and not any(
            own == folder and new.finished > old.finished and {*new.files} >= {*old.files}
            for own, _, new in every
        )
    ]
    if len(found) == 1:
        return found[0]
    if not found:
        keys = sorted({manifest.key for _, _, manifest in every})
        hint = f" with key={key!r}; it has {keys}" if keys else "; build it with a pipe's cache()"
        raise FileNotFoundError(f"{path} holds no finished cache{hint}")
    lines = (f"\n  {own / name}: key={m.key!r}, files={m.files[:2]}" for own, name, m in found)
    raise ValueError(
        f"{path} holds several caches; choose with key=, or pass one of these:{''.join(lines)}"
    )
