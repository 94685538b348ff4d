"""The source that reads a finished `cache` folder."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardpipe.block import Block, Ints, offsets_of
from shardpipe.node import Node, Size, Work, stage
from shardpipe.sources.arrow_columns import list_lengths
from shardpipe.sources.gathering import Groups, pick
from shardpipe.storage.paths import find_files, version_of
from shardpipe.typed import interleaved
from shardpipe.writers.pieces import Piece, decoded, read_pieces

FORMAT = 1
MANIFEST = "cache.json"
_SLICED_BYTES = 512  # runs of rows this long are copied whole, faster than Arrow gathers them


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
        self._forms = np.unique([piece.form for piece in self.pieces], return_inverse=True)[1]
        self._row_bytes = sum(self._sizes) / max(self.starts[-1], 1)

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
        """One conversion for all the rows of one form."""
        forms = self._forms[self.starts.searchsorted(positions, "right") - 1]
        parts = [decoded(self._gather(positions[forms == form])) for form in np.unique(forms)]
        return interleaved(parts, forms)

    def _gather(self, positions: Ints) -> Piece:
        pieces, numbers = self.pieces, self.starts.searchsorted(positions, "right") - 1
        breaks = (np.diff(positions, prepend=-2) != 1) | (np.diff(numbers, prepend=-1) != 0)
        firsts = np.flatnonzero(breaks)
        if len(positions) * self._row_bytes >= len(firsts) * _SLICED_BYTES:
            own, counts = numbers[firsts], np.diff(firsts, append=len(positions))
            runs = np.stack([own, positions[firsts] - self.starts[own], counts], 1).tolist()
            array = pa.concat_arrays([pieces[n].array.slice(at, count) for n, at, count in runs])
        else:
            groups = Groups(self.starts[:-1], positions)
            batches = (pa.record_batch([pieces[n].array], ["rows"]) for n in groups.counts())
            array = groups.restored(list(map(pick, batches, groups.rows()))).column(0)
        return Piece(array, pieces[numbers[0]].form)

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
    batch_axes: int = 0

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
