"""The source that reads a finished cache: mapped if it is local, and else a piece at a time."""

from __future__ import annotations

import json
from collections.abc import Generator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from shardpipe.core.block import Block, Columns, Ints, offsets_of
from shardpipe.core.blocks.typed import interleaved
from shardpipe.core.blocks.views import Views
from shardpipe.core.faults import store_fault
from shardpipe.core.info import PlanInfo
from shardpipe.core.node import stage
from shardpipe.core.protocols import Positions, RowGroups
from shardpipe.core.source import BlockSource
from shardpipe.formats.cache.manifest import Manifest
from shardpipe.formats.cache.mapped import MappedPieces
from shardpipe.formats.cache.pieces import Origins, Piece, decoded, find_lendable, read_pieces
from shardpipe.storage.cache import Buffer
from shardpipe.storage.destinations import Destination, RemoteFolder
from shardpipe.storage.files import File, version_of
from shardpipe.storage.ranges import RangeCache, fetching


class FetchedPieces:
    """The pieces of a cache in a store. Each is a block of a shuffle."""

    def __init__(self, files: Sequence[File], manifest: Manifest) -> None:
        parts = [part.pieces or [] for part in manifest.parts]
        self.infos = [piece for part in parts for piece in part]
        self.starts = offsets_of(np.array([piece.rows for piece in self.infos]))
        spans = [
            (number, *span)
            for number, part in enumerate(parts)
            for span in pairwise(offsets_of(np.array([piece.nbytes for piece in part])).tolist())
        ]
        numbers, starts, stops = np.array(spans, np.int64).reshape(-1, 3).T
        self.ranges = RangeCache(files, numbers, starts, stops)

    def numbers_of(self, positions: Ints) -> Ints:
        return self.starts.searchsorted(positions, "right") - 1

    def piece(self, number: int) -> Piece:
        return _parse(self.ranges.fetch(number))

    def read(self, positions: Ints, lent: Sequence[str] = ()) -> Block:
        numbers = self.numbers_of(positions)
        buffers, which = self.ranges.get(numbers)
        rows, pieces = positions - self.starts[numbers], enumerate(map(_parse, buffers))
        return interleaved([_take(piece, rows[which == n], lent) for n, piece in pieces], which)


def _take(piece: Piece, rows: Ints, lent: Sequence[str]) -> Block:
    if not (dtypes := find_lendable(form := json.loads(piece.form), lent)):
        return decoded(piece.array.take(rows), form)
    columns: dict[str, Block] = {}
    for name, dtype in dtypes.items():
        lists = piece.array.field(form[2].index(name))
        values = np.frombuffer(lists.values.buffers()[1], dtype, len(lists.values))
        columns[name] = Views.over(values, lists.offsets.to_numpy()).take(rows)
    return Columns(columns)


def _parse(buffer: Buffer) -> Piece:
    return next(read_pieces(pa.py_buffer(buffer)))


@stage
class CacheSource(BlockSource):
    """Make one with `open_cache`."""

    folder: str
    key_name: str  # the user's key
    upstream: str  # a digest of the order that it stored
    batch_axes: int
    stamp: str  # the manifest's version
    pieces: MappedPieces | FetchedPieces
    made_from: Sequence[File] = ()
    raw_sample: str = ""  # of those files, for when they are not at hand
    lent: tuple[str, ...] = ()  # the only columns to give, as `Views`

    def describe(self) -> str:
        return f"cache({self.folder.rpartition('/')[0]!r}, {self.key_name!r})"

    def fingerprint(self) -> str:
        return f"cache({self.key_name!r}; {len(self)} rows, digest {self.upstream})"

    def version(self) -> str:
        return self.stamp

    def __len__(self) -> int:
        return int(self.pieces.starts[-1])

    def files(self) -> Sequence[File]:
        return self.made_from

    @property
    def sampled(self) -> bool:
        return bool(self.raw_sample) and not self.made_from

    def sample(self) -> str:
        return self.raw_sample

    def origin(self, row: int) -> tuple[str, int]:
        number = int(self.pieces.starts.searchsorted(row, "right")) - 1
        if not (origins := self._origins(number)):
            return self.folder, row
        row -= int(self.pieces.starts[number])
        return origins.paths[origins.which[row]], int(origins.rows[row])

    def _origins(self, piece: int) -> Origins | None:
        raise NotImplementedError

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(batch_axes=self.batch_axes)


@stage
class LocalCache(CacheSource):
    pieces: MappedPieces

    @property
    def releases_gil(self) -> bool:
        return bool(self.lent)

    def read(self, rows: Ints) -> Block:
        return self.pieces.read(rows, self.lent)

    def lending(self, columns: Sequence[str]) -> LocalCache | None:
        return replace(self, lent=tuple(columns)) if self.pieces.can_lend(columns) else None

    def lengths(self, column: str) -> Ints | None:
        found = [piece.lengths().get(column) for piece in self.pieces.pieces]
        known = [own for own in found if own is not None]
        return np.concatenate([np.zeros(0, np.int64), *known]) if len(known) == len(found) else None

    def _origins(self, piece: int) -> Origins | None:
        return self.pieces.pieces[piece].origins


@stage
class RemoteCache(CacheSource):
    pieces: FetchedPieces

    reads_ahead = True

    def row_groups(self) -> RowGroups:
        return RowGroups(self.pieces.starts, self.pieces.ranges.largest)

    def expect(self, at: Positions) -> None:
        self.pieces.ranges.expect(self.pieces.numbers_of(at.positions.numpy()))

    def finish(self) -> None:
        self.pieces.ranges.finish()

    def read(self, rows: Ints) -> Block:
        return fetching(partial(self.pieces.read, lent=self.lent), rows)

    def lending(self, columns: Sequence[str]) -> RemoteCache:
        """A piece that cannot lend gives whole rows."""
        return replace(self, lent=tuple(columns))

    def block_totals(self, column: str) -> Ints | None:
        totals = [piece.totals.get(column) for piece in self.pieces.infos]
        return None if None in totals else np.array(totals, np.int64)

    def whole_blocks(self, numbers: list[int]) -> Generator[Block, None, None]:
        for piece in map(self.pieces.piece, numbers):
            yield decoded(piece.array, json.loads(piece.form))

    def _origins(self, piece: int) -> Origins | None:
        with suppress(OSError):  # the error that says so asks for a row's origin
            return _fetch_origins(self.pieces, piece)
        return None


@lru_cache(maxsize=256)
def _fetch_origins(pieces: FetchedPieces, number: int) -> Origins | None:
    """A copy, so that it keeps no piece mapped."""
    return deepcopy(pieces.piece(number).origins)


def open_cache(folder: Destination, name: str, manifest: Manifest) -> CacheSource:
    """`name` is the manifest's."""
    find = folder.files().get if isinstance(folder, RemoteFolder) else folder.find
    files = []
    for own, size in (*((part.name, part.size) for part in manifest.parts), (name, None)):
        if not (file := find(own)) or size not in (None, file.size):
            problem = f"{folder / own} is missing or damaged; delete {folder} to build it anew"
            raise store_fault(OSError(problem))
        files.append(file)
    stamp, upstream = version_of([files.pop()]), manifest.upstream or folder.name[:12]
    facts = str(folder), manifest.key, upstream, manifest.batch_axes, stamp
    if not folder.remote:
        sizes = [
            part.size if part.pieces is None else sum(piece.nbytes for piece in part.pieces)
            for part in manifest.parts
        ]
        return LocalCache(*facts, MappedPieces(files, sizes), raw_sample=manifest.sample)
    if manifest.format == 1:
        raise ValueError(f"{folder} is a cache of format 1, which must be local; download it")
    return RemoteCache(*facts, FetchedPieces(files, manifest), raw_sample=manifest.sample)
