"""The source that reads a finished `cache` folder."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from shardpipe.core.block import Block, Columns, Dense, Ints, offsets_of
from shardpipe.core.faults import store_fault
from shardpipe.core.info import PlanInfo
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import stage
from shardpipe.core.source import BlockSource
from shardpipe.core.typed import interleaved
from shardpipe.formats.cache.pieces import KINDS, Piece, decoded, read_pieces
from shardpipe.formats.tables.arrow_columns import list_lengths
from shardpipe.formats.tables.gathering import Groups, pick
from shardpipe.storage.files import File, version_of
from shardpipe.storage.mapped import MappedFiles
from shardpipe.storage.paths import find_files

FORMAT = 1
MANIFEST = "cache.json"
_SLICED_BYTES = 512  # runs of rows this long are copied whole, faster than Arrow gathers them
_SLICED_RUNS = 12  # and so are this many from an array, since each gather costs as much


def part_path(folder: Path, number: int) -> Path:
    return folder / f"{number:05d}.part"


class _Column:
    """Arrays of one form, whose first rows have the positions `starts`."""

    def __init__(
        self, mapped: MappedFiles, arrays: list[pa.Array], form: Any, starts: Ints
    ) -> None:
        self._mapped, self._arrays, self._form, self._starts = mapped, arrays, form, starts
        self._row_bytes = arrays[0].nbytes / max(len(arrays[0]), 1)
        if form[0] == "columns":
            self._fields = {
                name: _Column(mapped, [array.field(number) for array in arrays], own, starts)
                for number, (name, own) in enumerate(zip(form[2], form[3], strict=True))
            }
        elif form[0] == "dense":  # position p is at `_bases[its array] + p * _width` in `mapped`
            self._width, base = arrays[0].type.byte_width, pa.py_buffer(mapped.memory()).address
            firsts = [a.buffers()[1].address - base + a.offset * self._width for a in arrays]
            self._bases = np.array(firsts) - starts * self._width

    def read(self, positions: Ints) -> Block:
        if self._form[0] == "columns":
            columns = {name: field.read(positions) for name, field in self._fields.items()}
            return Columns(columns, KINDS[self._form[1]])
        numbers = self._starts.searchsorted(positions, "right") - 1
        if self._form[0] == "dense":
            data = self._mapped.gather(self._bases[numbers] + positions * self._width, self._width)
            values = torch.from_numpy(data).view(vars(torch)[self._form[1]])
            return Dense(values.view(len(positions), *self._form[2]))
        return decoded(self._gather(positions, numbers), self._form)

    def _gather(self, positions: Ints, numbers: Ints) -> pa.Array:
        breaks = (np.diff(positions, prepend=-2) != 1) | (np.diff(numbers, prepend=-1) != 0)
        firsts, arrays = np.flatnonzero(breaks), self._arrays
        sparse = len(firsts) < _SLICED_RUNS * len(arrays)
        if sparse or len(positions) * self._row_bytes >= len(firsts) * _SLICED_BYTES:
            own, counts = numbers[firsts], np.diff(firsts, append=len(positions))
            runs = np.stack([own, positions[firsts] - self._starts[own], counts], 1).tolist()
            return pa.concat_arrays([arrays[n].slice(at, count) for n, at, count in runs])
        groups = Groups(self._starts, positions)
        batches = (pa.record_batch([arrays[n]], ["rows"]) for n in groups.counts())
        return groups.restored(list(map(pick, batches, groups.rows()))).column(0)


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

    def __getstate__(self) -> dict[str, Any]:
        mapped = "_mapped", "pieces", "_columns"
        return {name: value for name, value in vars(self).items() if name not in mapped}

    @cached_property
    def _mapped(self) -> MappedFiles:
        self._manifest[0].check()
        paths = [part_path(self.path, number) for number in range(len(self._sizes))]
        for path, size in zip(paths, self._sizes, strict=True):
            if not path.exists() or path.stat().st_size != size:
                problem = f"{path} is missing or damaged; delete {self.path} to build it anew"
                raise store_fault(OSError(problem))
        return MappedFiles(find_files(paths, ("",)))

    @cached_property
    def pieces(self) -> list[Piece]:
        if not self._sizes:
            return []
        memory = pa.py_buffer(self._mapped.memory())
        parts = map(memory.slice, self._mapped.starts[:-1].tolist(), self._sizes)
        return [piece for part in parts for piece in read_pieces(part) if len(piece.array)]

    @cached_property
    def _columns(self) -> list[_Column]:
        """One for each form."""
        groups = (np.flatnonzero(self._forms == form) for form in np.unique(self._forms))
        return [
            _Column(
                self._mapped,
                [self.pieces[number].array for number in numbers],
                json.loads(self.pieces[numbers[0]].form),
                self.starts[numbers],
            )
            for numbers in groups
        ]

    def read(self, positions: Ints) -> Block:
        self._mapped.memory()  # which checks the parts
        if len(self._columns) == 1:
            return self._columns[0].read(positions)
        forms = self._forms[self.starts.searchsorted(positions, "right") - 1]
        parts = [self._columns[form].read(positions[forms == form]) for form in np.unique(forms)]
        return interleaved(parts, forms)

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
class CacheSource(BlockSource):
    folder: Folder
    key_name: str  # the user's key
    upstream: str  # a digest of the order that it stored
    batch_axes: int = 0
    made_from: Sequence[File] = ()

    def describe(self) -> str:
        return f"cache({str(self.folder.path.parent)!r}, {self.key_name!r})"

    def fingerprint(self) -> str:
        return f"cache({self.key_name!r}; {len(self)} rows, digest {self.upstream})"

    def version(self) -> str:
        return self.folder.version

    def __len__(self) -> int:
        return int(self.folder.starts[-1])

    def lengths(self, column: str) -> Ints | None:
        return self.folder.lengths(column)

    def files(self) -> Sequence[File]:
        return self.made_from

    def read(self, rows: Ints) -> Block:
        return self.folder.read(rows)

    def origin(self, row: int) -> tuple[str, int]:
        return str(self.folder.path), row

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(batch_axes=self.batch_axes)
