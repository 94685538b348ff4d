"""The numbered files of one data set, and the receipts that say which plan wrote each.

Receipts and locks are in a hidden folder beside the parts. A receipt is written before its part
appears, so a part with none is someone else's file.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock

from shardpipe.chunk import Chunk, Mark
from shardpipe.errors import add_context
from shardpipe.runtime.sections import drafted, save
from shardpipe.writers.formats import Target

_FORMAT = 1


class Parts:
    """`plan` is the same on all ranks. `code` need not be, since a function may name its rank."""

    def __init__(self, target: Target, plan: str, code: str) -> None:
        self._target, self._plan, self._code = target, plan, code
        self._folder = target.path.with_name(f".{target.path.name}.parts")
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

    def clear(self, mine: Callable[[int], bool], overwrite: bool) -> int:
        """Leave only what this plan wrote, and count this rank's parts among that."""
        with self.lock():
            paths, stale, kept = self.existing(), [], 0
            for path in paths:
                receipt = self.receipt(path)
                if not receipt or (
                    mine(receipt["number"]) and (overwrite or receipt["code"] != self._code)
                ):
                    stale.append(path)
                else:
                    kept += mine(receipt["number"])
            if stale and not overwrite:
                raise FileExistsError(
                    f"{stale[0]} exists, and was not written from this data by these stages and "
                    "functions; choose another name, or ask to overwrite"
                )
            for path in stale:
                path.unlink()
            if overwrite or not paths:
                self._columns.unlink(missing_ok=True)
        return kept

    def write(
        self, number: int, chunks: Iterator[Chunk], mark: Callable[[], Mark] = lambda: None
    ) -> None:
        """Write a part unless it has no rows. The caller holds its lock."""
        if (first := next(chunks, None)) is None:
            return
        path = self.path(number)
        with drafted(path) as (draft, handle):
            sink = self._target.fill(handle, chain([first], chunks), self._known())
            receipt = {**self._facts(draft), "number": number, "code": self._code, "mark": mark()}
            with self.lock():
                try:
                    columns = sink.agree(known := self._known())
                except ValueError as error:
                    add_context(error, f"in writing {path}")
                    raise
                if columns != known:
                    save(self._columns, columns)
                save(self._folder / f"{path.name}.json", json.dumps(receipt).encode())
                draft.replace(path)

    def _known(self) -> bytes:
        with suppress(FileNotFoundError):
            return self._columns.read_bytes()
        return b""
