"""The numbered files of one data set, and the receipts that say which plan wrote each.

Receipts and locks are in a hidden folder beside the parts. A receipt is written before its part
appears, so a part with none is someone else's file. The folder also tells readers which ranks have
yet to finish.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock

from shardpipe.core.chunk import Chunk
from shardpipe.core.chunk_reader import ChunkReader
from shardpipe.core.errors import add_context
from shardpipe.formats.writing.output import OutputFile
from shardpipe.plan.sharding import ShardSpec
from shardpipe.storage.atomic import atomic_write, remove_stale_temps, save
from shardpipe.storage.progress import Progress, receipts_of

_FORMAT = 1


class Parts:
    """`plan` is the same on all ranks. `code` names its functions, and is None if nothing does."""

    def __init__(self, target: OutputFile, share: ShardSpec, plan: str, code: str | None) -> None:
        self._target, self._share, self._plan, self._code = target, share, plan, code
        self._folder = receipts_of(target.path)
        self._columns = self._folder / "columns"
        self._withdrawn: list[int] = []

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

    def receipt(self, number: int) -> dict[str, Any] | None:
        """That of a part which this plan has finished, unless it was withdrawn."""
        found = self._read_receipt(self.path(number))
        return None if not found or found.get("withdrawn") else found

    def _read_receipt(self, path: Path) -> dict[str, Any] | None:
        """That of a part which this plan wrote, and nothing has touched since."""
        with suppress(FileNotFoundError):
            found: dict[str, Any] = json.loads((self._folder / f"{path.name}.json").read_bytes())
            if all(found.get(name) == value for name, value in self._facts(path).items()):
                return found
        return None

    def _save_receipt(self, path: Path, receipt: dict[str, Any]) -> None:
        save(self._folder / f"{path.name}.json", json.dumps(receipt).encode())

    def _facts(self, path: Path) -> dict[str, Any]:
        status = path.stat()
        return {"format": _FORMAT, "plan": self._plan, "file": [status.st_size, status.st_mtime_ns]}

    def begin(self, overwrite: bool) -> tuple[int, int]:
        """Leave only what this plan wrote. Returns this rank's parts kept, and those withdrawn.

        A withdrawn part stays until its successor is whole, so a rerun that fails loses nothing.
        """
        with self.lock():
            remove_stale_temps(self._target.path.parent, self._target.stem)
            remove_stale_temps(self._folder)
            paths, stale, kept = self.existing(), [], 0
            withdrawn: dict[Path, dict[str, Any]] = {}
            for path in paths:
                receipt = self._read_receipt(path)
                if receipt and receipt["number"] % self._share.total != self._share.id:
                    continue
                if not receipt or overwrite:
                    stale.append(path)
                elif None in (self._code, receipt["code"]):
                    withdrawn[path] = {**receipt, "code": None, "withdrawn": True}
                elif receipt["code"] == self._code:
                    kept += 1
                else:
                    stale.append(path)
            if stale and not overwrite:
                raise FileExistsError(
                    f"{stale[0]} exists, and was not written from this data by these stages under "
                    "this key; choose another name, or ask to overwrite"
                )
            ranks, before = self._share.total, Progress.of(self._folder)
            goes_on = before.ranks == ranks if before.left else bool(paths)
            left = before.left if before.plan == self._plan and goes_on else list(range(ranks))
            if stale or not kept:
                left = sorted({*left, self._share.id})
            Progress(self._plan, ranks, left).save(self._folder)
            for path in stale:
                path.unlink()
            for path, receipt in withdrawn.items():
                self._save_receipt(path, receipt)
            self._withdrawn = [receipt["number"] for receipt in withdrawn.values()]
            if overwrite or withdrawn or not paths:
                self._columns.unlink(missing_ok=True)
        return kept, len(withdrawn)

    def end(self) -> None:
        with self.lock():
            for number in self._withdrawn:
                if not self.receipt(number):  # this run had no rows for it
                    self.path(number).unlink(missing_ok=True)
            progress = Progress.of(self._folder)
            left = [rank for rank in progress.left if rank != self._share.id]
            progress._replace(left=left).save(self._folder)

    def write(self, number: int, chunks: Iterator[Chunk], stream: ChunkReader | None) -> None:
        """Write a part unless it has no rows. The caller holds its lock."""
        if (first := next(chunks, None)) is None:
            return
        path = self.path(number)
        with ExitStack() as until_renamed, atomic_write(path) as handle:
            sink = self._target.fill(handle, chain([first], chunks), self._read_columns())
            facts = self._facts(Path(handle.name))
            until_renamed.enter_context(self.lock())
            try:
                columns = sink.agree(known := self._read_columns())
            except ValueError as error:
                add_context(error, f"in writing {path}")
                raise
            if columns != known:
                save(self._columns, columns)
            path.unlink(missing_ok=True)  # or a kill could leave a withdrawn part with no receipt
            receipt = {
                **facts,
                "code": self._code,
                "number": number,
                "mark": stream and stream.cursor(),
            }
            self._save_receipt(path, receipt)

    def _read_columns(self) -> bytes:
        with suppress(FileNotFoundError):
            return self._columns.read_bytes()
        return b""
