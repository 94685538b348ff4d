"""A source with one row for each image, sound or video in a folder, and the files beside it."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shardpipe.core.block import Block, Columns, Ints, Objects
from shardpipe.core.errors import Interrupted
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import stage
from shardpipe.core.protocols import Positions
from shardpipe.core.source import BlockSource
from shardpipe.formats.files import FileSource
from shardpipe.formats.records.spans import require_columns
from shardpipe.media.decoders import IMAGE_EXTENSIONS, IMAGE_MAGIC, ImageFile
from shardpipe.storage.ranges import fetching

# In the order in which they stand for a row. An image that Pillow lacks is an error, and not lost.
KINDS = {
    **dict.fromkeys(["mp4", "m4v", "webm", "mkv", "avi", "mov", "mpg", "mpeg"], "video"),
    **dict.fromkeys(["wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aif", "aiff"], "audio"),
    **dict.fromkeys(["jpg", "jpeg", "mpo", *sorted(IMAGE_EXTENSIONS), "heic", "jxl"], "image"),
}
_RANKS = {extension: rank for rank, extension in enumerate(KINDS)}
_ROLE = re.compile(r"(.+)\.([A-Za-z_]+\d?)", re.S)  # the stem of a.mask.png is a's, and a role


def group_by_stem(names: Sequence[str]) -> list[dict[str, int]]:
    """Each row's files, as numbers in `names` by column. It stands for the first of them."""
    parts = [(stem, end[1:].lower()) for stem, end in map(os.path.splitext, names)]
    media: dict[str, list[int]] = defaultdict(list)
    for number, (stem, extension) in enumerate(parts):
        if extension in KINDS:
            media[stem].append(number)
    owners = {stem for stem in media if not ((m := _ROLE.fullmatch(stem)) and m[1] in media)}
    firsts: dict[str, dict[str, int]] = {}
    twins = []  # of a kind that their stem has already, as a.png beside a.jpg
    for stem, numbers in media.items():
        for number in sorted(numbers, key=lambda n: _RANKS[parts[n][1]]) if stem in owners else ():
            if firsts.setdefault(stem, {}).setdefault(KINDS[parts[number][1]], number) != number:
                twins.append(number)

    rows, counts = list(firsts.values()), Counter(parts[number][1] for number in twins)
    for number in twins:
        stem, extension = parts[number]
        # If most stems have one, it is a mask or the like. If not, two pictures share a name.
        usual = 2 * counts[extension] > len(firsts)
        if not usual or firsts[stem].setdefault(extension, number) != number:
            rows.append({KINDS[extension]: number})
    for number, (stem, extension) in enumerate(parts):
        if stem in firsts:
            if extension and extension not in KINDS:
                firsts[stem].setdefault(extension, number)
        elif (match := _ROLE.fullmatch(stem)) and match[1] in firsts:
            role = match[2].lower()  # which is no role in a.jpg.txt
            plain = role in KINDS and extension not in KINDS
            firsts[match[1]].setdefault(extension if plain else f"{role}.{extension}", number)
        elif extension in KINDS:
            rows.append({KINDS[extension]: number})
    return sorted(rows, key=lambda row: next(iter(row.values())))


def _tag(image: bytes | None) -> bytes | None:
    """`decode` knows most by their first bytes. It must refuse a damaged one too."""
    return image if image is None or IMAGE_MAGIC.match(image) else ImageFile(image)


@stage
class FolderSource(FileSource):
    mains: Ints  # (rows,): the number of the file that each row stands for
    members: Mapping[str, Ints]  # by column, (rows,): the number of a row's file, or -1
    values: Mapping[str, Block]  # whole columns, from names and metadata

    reader = "read_folder"

    def __post_init__(self) -> None:
        require_columns(self.columns, [*self.members, *self.values], self.reader)

    def __len__(self) -> int:
        return len(self.mains)

    def selecting(self, columns: Sequence[Hashable]) -> BlockSource:
        return replace(self, columns=tuple(c for c in self.columns if c in columns) or self.columns)

    @cached_property
    def _file_columns(self) -> list[str]:
        return [name for name in self.columns if name in self.members]

    def _numbers(self, rows: Ints) -> Ints:
        """(rows, columns of files)"""
        numbers = np.array([self.members[name][rows] for name in self._file_columns], np.int64)
        return numbers.reshape(len(self._file_columns), len(rows)).T

    def expect(self, at: Positions) -> None:
        if self.listing.ranges and len(at.positions):
            numbers = self._numbers(at.positions.numpy())
            self.listing.ranges.expect(numbers[numbers >= 0])

    def read(self, rows: Ints) -> Block:
        numbers = self._numbers(rows)
        try:
            block = fetching(lambda own: Objects(self.listing.data(own)), numbers[numbers >= 0])
        except Interrupted as stop:
            good = int((numbers >= 0).sum(1).cumsum().searchsorted(len(stop.done), "right"))
            done = self._assemble(rows[:good], numbers[:good] >= 0, stop.done)
            raise Interrupted(done, stop.cause) from None
        return self._assemble(rows, numbers >= 0, block)

    def _assemble(self, rows: Ints, present: NDArray[np.bool_], contents: Block) -> Block:
        cells = np.full(present.shape, None)
        cells[present] = np.fromiter(contents.rows(), object, present.sum())
        found = dict(zip(self._file_columns, cells.T.tolist(), strict=True))
        if "image" in found:
            found["image"] = list(map(_tag, found["image"]))
        return Columns(
            {
                name: Objects(found[name]) if name in found else self.values[name].take(rows)
                for name in self.columns
            }
        )

    def origin(self, row: int) -> tuple[str, int]:
        return self.where(row), 0

    def where(self, row: int) -> str:
        return self.listing.files[int(self.mains[row])].path
