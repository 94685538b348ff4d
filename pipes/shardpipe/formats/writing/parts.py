"""The numbered files of one data set, and the receipts that say which plan wrote each.

Receipts and locks are in a hidden folder beside the parts. A part has a withdrawn receipt before it
appears, so a part with none is someone else's file. The folder also tells readers which ranks have
yet to finish. A store has no locks, so there a rank changes only what has its own numbers.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any

from shardpipe.core.chunk import Chunk, ChunkReader
from shardpipe.core.errors import add_context
from shardpipe.execution.cores import for_each
from shardpipe.formats.writing.output import OutputFile
from shardpipe.formats.writing.sink import Sink
from shardpipe.plan.sharding import ShardSpec
from shardpipe.storage.progress import Mark, Progress, receipts_of

_FORMAT = 1
_ALL, _COLUMNS = "all.lock", "columns"


class Parts:
    """`plan` is the same on all ranks. `code` names its functions, and is None if nothing does."""

    def __init__(self, target: OutputFile, share: ShardSpec, plan: str, code: str | None) -> None:
        self._target, self._share, self._plan, self._code = target, share, plan, code
        self._folder = target.folder
        self._receipts = target.folder / receipts_of(Path(target.name)).name
        self._withdrawn: list[int] = []

    def _names(self, number: int) -> list[str]:
        return self._target.name_files(f"{self._target.stem}-{number:05d}")

    def _list(self) -> dict[str, int]:
        """The files that a reader would take for parts, with their numbers."""
        suffixes = "|".join(map(re.escape, self._target.name_files("")))
        pattern = re.compile(rf"{re.escape(self._target.stem)}-(\d{{5,}})(?:{suffixes})")
        matches = filter(None, map(pattern.fullmatch, sorted(self._folder.list())))
        return {match[0]: int(match[1]) for match in matches}

    def list_paths(self) -> list[str]:
        return list(map(self._target.locate, self._list()))

    def claim(self, number: int, wait: bool) -> AbstractContextManager[bool]:
        return self._receipts.lock(f"{number}.lock", wait)

    def receipt(self, number: int) -> dict[str, Any] | None:
        """That of a part which this plan has finished, unless it was withdrawn."""
        found = self._read_receipt(number)
        return None if not found or found.get("withdrawn") else found

    def _read_receipt(self, number: int) -> dict[str, Any] | None:
        """That of a part which this plan has begun, or which it wrote and nothing has touched."""
        found = dict(json.loads(self._receipts.read(f"{self._names(number)[0]}.json") or "{}"))
        if (found.get("format"), found.get("plan")) != (_FORMAT, self._plan):
            return None
        changing = found.get("withdrawn") or (self._folder.remote and not self._owns(number))
        return found if changing or found["file"] == self._stamp(number) else None

    def _save_receipt(self, number: int, **facts: Any) -> None:
        receipt = {"format": _FORMAT, "plan": self._plan, "number": number, **facts}
        self._receipts.save(f"{self._names(number)[0]}.json", json.dumps(receipt).encode())

    def _withdraw(self, number: int) -> None:
        self._save_receipt(number, code=None, withdrawn=True)

    def _stamp(self, number: int) -> list[Any]:
        """The size of each of a part's files, and its ETag or the time when it was written."""
        stamp: list[Any] = []
        for file in filter(None, map(self._folder.find, self._names(number))):
            written = file.version.partition("|")[0]
            stamp += file.size, written if file.remote else int(written)
        return stamp

    def _owns(self, number: int) -> bool:
        return number % self._share.total == self._share.id

    def begin(self, overwrite: bool) -> tuple[int, int]:
        """Leave only what this plan wrote. Returns this rank's parts kept, and those withdrawn.

        A withdrawn part stays until its successor is whole, so a rerun that fails loses nothing.
        """
        with self._receipts.lock(_ALL):
            self._folder.remove_drafts(self._target.stem)
            self._receipts.remove_drafts()
            files, stale, kept, remote = self._list(), set(), 0, self._folder.remote
            numbers = sorted({*files.values()})
            if remote:  # one of the others' parts tells whose data set it is
                others = [number for number in numbers if not self._owns(number)]
                numbers = [*filter(self._owns, numbers), *others[: not overwrite]]
            receipts = for_each(self._read_receipt, numbers, remote)
            for number, receipt in zip(numbers, receipts, strict=True):
                if receipt and not self._owns(number):
                    continue
                if not receipt or overwrite:
                    stale.add(number)
                elif None in (self._code, receipt["code"]):
                    self._withdrawn.append(number)
                elif receipt["code"] == self._code:
                    kept += 1
                else:
                    stale.add(number)
            names = [name for name, number in files.items() if number in stale]
            if names and not overwrite:
                raise FileExistsError(
                    f"{self._target.locate(names[0])} exists, and was not written from this data "
                    "by these stages under this key; choose another name, or ask to overwrite"
                )
            self._note_begun(bool(files), bool(stale or self._withdrawn or not kept))
            for_each(self._folder.remove, names, remote)
            for_each(self._withdraw, self._withdrawn, remote)
            if overwrite or self._withdrawn or not files:
                self._receipts.remove(_COLUMNS)
        return kept, len(self._withdrawn)

    def _note_begun(self, has_parts: bool, has_work: bool) -> None:
        (rank, ranks), folder = (self._share.id, self._share.total), self._receipts
        if folder.remote:
            folder.save(str(own := Mark(self._plan, ranks, rank, done=False)), b"")
            for mark in Mark.find(folder.list()):
                if mark[:2] != own[:2] or (mark.rank == rank and mark.done and has_work):
                    folder.remove(str(mark))
            return
        before = Progress.of(Path(folder.path))
        goes_on = before.ranks == ranks if before.left else has_parts
        left = before.left if before.plan == self._plan and goes_on else list(range(ranks))
        left = sorted({*left, rank}) if has_work else left
        Progress(self._plan, ranks, left).save(Path(folder.path))

    def end(self, numbers: Iterable[int]) -> list[str]:
        """Returns the paths of those of these parts that have rows."""
        with self._receipts.lock(_ALL):
            for number in self._withdrawn:
                if not self.receipt(number):  # this run had no rows for it
                    for name in self._names(number):
                        self._folder.remove(name)
            rank, folder = self._share.id, self._receipts
            if folder.remote:
                folder.save(str(Mark(self._plan, self._share.total, rank, done=True)), b"")
            else:
                progress = Progress.of(Path(folder.path))
                left = [other for other in progress.left if other != rank]
                progress._replace(left=left).save(Path(folder.path))
        there, names = self._list(), (self._names(number)[0] for number in numbers)
        return [self._target.locate(name) for name in names if name in there]

    def all_ended(self) -> bool:
        if not self._receipts.remote:
            return not Progress.of(Path(self._receipts.path)).left
        marks = Mark.find(self._receipts.list())
        return sum(mark.done and mark.plan == self._plan for mark in marks) == self._share.total

    def write(self, number: int, chunks: Iterator[Chunk], stream: ChunkReader | None) -> None:
        """Write a part unless it has no rows. The caller holds its lock."""
        if (first := next(chunks, None)) is None:
            return
        stem, known = f"{self._target.stem}-{number:05d}", self._receipts.read(_COLUMNS) or b""
        writing = self._target.writing(stem, chain([first], chunks), known)
        with writing as sink, self._receipts.lock(_ALL):
            self._agree(sink, number)
            self._withdraw(number)
        mark = stream and stream.cursor()
        self._save_receipt(number, file=self._stamp(number), code=self._code, mark=mark)

    def _agree(self, sink: Sink, number: int) -> None:
        """In a store, two ranks' first parts may race, so what was saved is read again."""
        while True:
            try:
                columns = sink.agree(known := self._receipts.read(_COLUMNS) or b"")
            except ValueError as error:
                add_context(error, f"in writing {self._target.locate(self._names(number)[0])}")
                raise
            if columns != known:
                self._receipts.save(_COLUMNS, columns, keep=not known)
            if known or not columns:
                return
