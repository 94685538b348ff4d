"""The source that reads a finished `cache` folder."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardpipe.block import Block, Ints, Objects, join, offsets_of
from shardpipe.node import Node, Size, Work, stage
from shardpipe.sources.arrow_columns import list_lengths
from shardpipe.sources.gathering import Groups, pick
from shardpipe.storage.paths import find_files, version_of
from shardpipe.writers.pieces import Piece, decoded, read_pieces

FORMAT = 1
MANIFEST = "cache.json"


def part_path(folder: Path, number: int) -> Path:
    return folder / f"{number:05d}.part"


class Folder:
    """The pieces of all parts, mapped. Copies of a node share one."""

    def __init__(self, path: Path) -> None:
        self.path, manifest = path, json.loads((path / MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError(f"{path} has format {manifest['format']}, not {FORMAT}; delete it")
        self._sizes: list[int] = manifest["sizes"]  # of the parts, in bytes
        self._manifest = find_files(path / MANIFEST, ("",))
        self.version = version_of(self._manifest)
        self.starts = offsets_of(np.array([len(piece.array) for piece in self.pieces]))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "pieces"}

    @cached_property
    def pieces(self) -> list[Piece]:
        self._manifest[0].check()
        paths = [part_path(self.path, number) for number in range(len(self._sizes))]
        for path, size in zip(paths, self._sizes, strict=True):
            if not path.exists() or path.stat().st_size != size:
                raise OSError(f"{path} is missing or damaged; delete {self.path} to build it anew")
        return [piece for path in paths for piece in read_pieces(path)]

    def read(self, positions: Ints) -> Block:
        """One gather from each piece, and one conversion for all those of one form."""
        if not len(positions):
            return Objects([])
        groups = Groups(self.starts[:-1], positions)
        pieces = [self.pieces[number] for number in groups.counts()]
        parts = list(map(pick, (piece.array for piece in pieces), groups.rows()))
        alike: dict[str, list[tuple[pa.Array, Ints]]] = {}
        for number, piece, part, rows in zip(
            groups.counts(), pieces, parts, groups.rows(), strict=True
        ):
            alike.setdefault(piece.form, []).append((part, rows + self.starts[number]))
        blocks = [
            decoded(Piece(pa.concat_arrays([part for part, _ in own]), form))
            for form, own in alike.items()
        ]
        got = np.concatenate([rows for own in alike.values() for _, rows in own])
        if np.array_equal(got, positions):
            return join(blocks)
        order = got.argsort()
        return join(blocks).take(order[got[order].searchsorted(positions)])

    def lengths(self, column: str) -> Ints | None:
        found = [np.zeros(0, np.int64)]
        for array, text in self.pieces:
            match json.loads(text):
                case ["columns", "dict", names, forms] if column in names:
                    array, form = array.field(names.index(column)), forms[names.index(column)]
                case _:
                    return None
            match form:
                case ["ragged", *_]:
                    found.append(list_lengths(array))
                case ["dense", _, [length, *_]]:
                    found.append(np.full(len(array), length))
                case _:
                    return None
        return np.concatenate(found)


@stage
class ReadCache(Node):
    folder: Folder
    name: str  # the user's key
    upstream: str  # a digest of the order that it stored

    def __repr__(self) -> str:
        return f"cache({str(self.folder.path.parent)!r}, {self.name!r})"

    @property
    def identity(self) -> str:
        return f"cache({self.name!r}; {self.size} rows, digest {self.upstream})"

    @property
    def version(self) -> str:
        return self.folder.version

    def length(self, *sizes: Size) -> Size:
        return int(self.folder.starts[-1])

    def lengths(self, column: str) -> Ints | None:
        return self.folder.lengths(column)

    def apply(self, blocks: Sequence[Block], work: Work) -> Block:
        return self.folder.read(work.at.positions.numpy())

    def origin(self, position: int) -> tuple[str, int]:
        return str(self.folder.path), position
