"""Lines and tar samples, as their files arrive."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from typing import Any

import numpy as np

from shardpipe.core.block import Block, Columns, Objects
from shardpipe.core.node import stage
from shardpipe.core.protocols import Context, RowStage
from shardpipe.formats.hive import Folders
from shardpipe.formats.records import json_rows, lines, tar, tar_headers
from shardpipe.formats.streamed.encoded import Encoded
from shardpipe.formats.streamed.interleave import Run
from shardpipe.storage.files import File

_RUN_BYTES = _LINES_BYTES = 2**21


@dataclass(frozen=True)
class Lines:
    """Unparsed, each with its file's `folders` if any has some. A mark has a byte and a line."""

    json: bool
    folders: Sequence[Folders] = ()

    def runs(self, file: File, number: int, mark: Sequence[int] | None) -> Iterator[Run]:
        row, start, line = mark or (0, 0, 1)
        for run in lines.whole_lines(file, _LINES_BYTES, start):
            numbers: Any = range(line, after := line + len(run.borders) - 1)
            if self.json:
                block: Block = Encoded.over(run.data, run.borders)
                if len(blanks := run.blanks()):
                    numbers = np.delete(numbers, blanks)
                    block = block.take(numbers - line)
                if not row:
                    head = block.cut(0, min(len(block), 3)).rows()
                    json_rows.refuse_document(file, head, first=not number)
            else:
                borders = np.insert(run.borders, np.arange(len(numbers)) + 1, run.stops())
                texts_and_ends = Encoded.over(run.data, borders)
                block = texts_and_ends.take(np.arange(0, len(texts_and_ends), 2))
            if self.folders:
                block = Columns({0: block, 1: Objects([self.folders[number]] * len(block))}, tuple)
            yield Run(block, [row, run.at, line], numbers)
            row, line = row + len(block), after


@stage
class ParseLines(RowStage):
    """A stage of its own, so that a bad line can be skipped and a shuffle holds only bytes."""

    json: bool = False
    columns: tuple[str, ...] | None = None

    def describe(self) -> str:
        return "parse_json()" if self.json else "decode_text()"

    @property
    def slice_bytes(self) -> int:
        return 2**20

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        own, *folders = blocks[0].columns.values() if isinstance(blocks[0], Columns) else blocks
        if not self.json:
            return lines.text_block(own.rows(), own.nbytes())
        rows = json_rows.parse_values(own.rows(), self.columns)
        return json_rows.json_block(
            rows, self.columns, folders[0].rows() if folders else (), own.nbytes()
        )


@dataclass(frozen=True)
class Samples:
    """A sample's members must follow one another. A mark has the offset of a header."""

    columns: tuple[str, ...] | None

    def runs(self, file: File, number: int, mark: Sequence[int] | None) -> Iterator[Run]:
        row, start = mark or (0, 0)
        found, rows = tar_headers.Members([], [], [], {}), list[dict[str, Any]]()
        key, seen, end, field_of = None, set[bytes](), start, cache(_field)
        (names, starts, stops, _), member = found, tar.MEMBER.fullmatch
        with tar_headers.opened(file) as read:
            for _ in tar_headers.walk(file, read, member, found, start):
                if not (match := member(names[-1])):
                    continue
                if match[1] != key:
                    if end - start >= _RUN_BYTES:
                        found.check_sums(file)
                        yield Run(self._block(rows, end - start), [row, start])
                        row, start, rows = row + len(rows), end, []
                    if (key := match[1]) in seen:
                        raise _refusal(file, found, "apart from the rest of its sample")
                    seen.add(key)
                    sample: dict[str, Any] = {"__key__": tar.name_text(key)}
                    rows.append(sample)
                if (field := field_of(match[2])) in sample:
                    raise ValueError(f"{file.path} has two members for {os.fsdecode(match[0])}")
                low, high = starts[-1], stops[-1]
                if low <= end:
                    raise _refusal(file, found, "as a hard link")
                wanted = not self.columns or field in self.columns
                sample[field] = read(slice(low, high)) if wanted else None
                end = high + -high % 512
        if names and not (seen or mark):
            raise tar.no_samples(file, tar.name_text(names[0]))
        yield Run(self._block(rows, end - start), [row, start])

    def _block(self, rows: list[dict[str, Any]], nbytes: int) -> Block:
        if not self.columns:
            return Objects(rows, made_of=nbytes)
        return Columns({k: Objects(list(map(dict.get, rows, repeat(k)))) for k in self.columns})


def _field(extension: bytes) -> str:
    return tar.name_text(extension.lower())


def _refusal(file: File, found: tar_headers.Members, problem: str) -> ValueError:
    return ValueError(
        f"{file.path} has {os.fsdecode(found.names[-1])} {problem}, which needs an index; leave "
        "out index=False, or make the archive with tar --sort=name --hard-dereference"
    )
