"""The numbered files of one data set, and the receipts that say which plan wrote each.

Receipts and locks are in a hidden folder beside the parts. A receipt is written before its part
appears, so a part with none is someone else's file. The folder also tells readers which ranks have
yet to finish.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock

from shardpipe.chunk import Chunk, Mark
from shardpipe.errors import add_context
from shardpipe.stages.sharding import Share
from shardpipe.storage.drafts import drafted, save, sweep
from shardpipe.storage.progress import Progress, receipts_of
from shardpipe.writers.formats import Target

_FORMAT = 1


class Parts:
    """`plan` is the same on all ranks. `code` need not be, since a function may name its rank."""

    def __init__(self, target: Target, share: Share, plan: str, code: Mapping[str, str]) -> None:
        self._target, self._share, self._plan, self._code = target, share, plan, code
        self._folder = receipts_of(target.path)
        self._columns = self._folder / "columns"

    def path(self, number: int) -> Path:
        target = self._target
        return target.path.with_name(f"{target.stem}-{number:05d}{target.suffix}")

    def existing(self) -> list[Path]:
        """The files that a reader would take for parts."""
        target = self._target
        pattern = re.compile(rf"{re.escape(target.stem)}-\d{{5,}}{re.escape(target.suffix)}")
        folder = target.path.parent
        names = os.listdir(folder) if folder.is_dir() else []
        return [folder / name for name in sorted(names) if pattern.fullmatch(name)]

    def lock(self, name: object = "all") -> FileLock:
        self._folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self._folder / f"{name}.lock")

    def receipt(self, path: Path) -> dict[str, Any] | None:
        """That of a part which this plan has finished, and nothing has touched since."""
        with suppress(FileNotFoundError):
            found: dict[str, Any] = json.loads((self._folder / f"{path.name}.json").read_bytes())
            if all(found.get(name) == value for name, value in self._facts(path).items()):
                return found
        return None

    def _facts(self, path: Path) -> dict[str, Any]:
        status = path.stat()
        return {"format": _FORMAT, "plan": self._plan, "file": [status.st_size, status.st_mtime_ns]}

    def begin(self, overwrite: bool) -> int:
        """Leave only what this plan wrote, and count this rank's parts among that."""
        with self.lock():
            sweep(self._target.path.parent, self._target.stem)
            sweep(self._folder)
            paths, stale, kept = self.existing(), [], 0
            for path in paths:
                receipt = self.receipt(path) or {}
                if receipt and receipt["number"] % self._share.total != self._share.id:
                    continue
                same = all(receipt.get(name, own) == own for name, own in self._code.items())
                if receipt and same and not overwrite:
                    kept += 1
                else:
                    stale.append(path)
            if stale and not overwrite:
                raise FileExistsError(
                    f"{stale[0]} exists, and was not written from this data by these stages and "
                    "functions, with the values that they name (key= can stand for those); choose "
                    "another name, or ask to overwrite"
                )
            ranks, before = self._share.total, Progress.of(self._folder)
            goes_on = before.ranks == ranks if before.left else bool(paths)
            left = before.left if before.plan == self._plan and goes_on else list(range(ranks))
            if stale or not kept:
                left = sorted({*left, self._share.id})
            Progress(self._plan, ranks, left).save(self._folder)
            for path in stale:
                path.unlink()
            if overwrite or not paths:
                self._columns.unlink(missing_ok=True)
        return kept

    def end(self) -> None:
        with self.lock():
            progress = Progress.of(self._folder)
            left = [rank for rank in progress.left if rank != self._share.id]
            progress._replace(left=left).save(self._folder)

    def write(
        self, number: int, chunks: Iterator[Chunk], mark: Callable[[], Mark] = lambda: None
    ) -> None:
        """Write a part unless it has no rows. The caller holds its lock."""
        if (first := next(chunks, None)) is None:
            return
        path = self.path(number)
        with ExitStack() as until_renamed, drafted(path) as handle:
            sink = self._target.fill(handle, chain([first], chunks), self._known())
            facts = self._facts(Path(handle.name))
            until_renamed.enter_context(self.lock())
            try:
                columns = sink.agree(known := self._known())
            except ValueError as error:
                add_context(error, f"in writing {path}")
                raise
            if columns != known:
                save(self._columns, columns)
            receipt = {**facts, **self._code, "number": number, "mark": mark()}
            save(self._folder / f"{path.name}.json", json.dumps(receipt).encode())

    def _known(self) -> bytes:
        with suppress(FileNotFoundError):
            return self._columns.read_bytes()
        return b""
