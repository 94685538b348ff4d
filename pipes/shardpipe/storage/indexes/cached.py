"""Entries in the cache folder, which a scan makes on first use."""

from __future__ import annotations

import logging
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardpipe.storage import cache
from shardpipe.storage.atomic import atomic_write, synced
from shardpipe.storage.files import File, key_of, sample_of, version_of
from shardpipe.storage.indexes.entries import (
    SEALED_BYTES,
    Brief,
    Scan,
    Summary,
    compress_pages,
    expand_pages,
    read_entry,
    write_entry,
)
from shardpipe.storage.indexes.scanning import Peers, scan_all
from shardpipe.storage.mapped import place

_LONG_REMOTE, _LONG_LOCAL = 2**28, 2**33  # bytes in a scan that is worth a warning


class CachedEntries:
    remote = False

    def __init__(self, files: Sequence[File], kind: str, scan: Scan, early: Sequence[str]) -> None:
        self.files, self.parts = files, len(files)
        self._kind, self._scan, self._early = kind, scan, early
        found = list(map(self._read, files))
        if missing := [file for file, entry in zip(files, found, strict=True) if not entry]:
            _announce(missing)
            self._build(missing)
        pairs = [entry or self._found(file) for file, entry in zip(files, found, strict=True)]
        self.files = tuple(file for file, _ in pairs)
        self.summary = Summary.of([brief for _, brief in pairs])

    def version(self) -> str:
        return version_of(self.files)

    def place(
        self, number: int, offset: int, memory: mmap.mmap, start: int, stop: int
    ) -> tuple[int, int]:
        self._found(file := self.files[number])
        with open(self._path(file), "rb") as handle:
            place(handle, memory, start, stop)
        return start, stop

    def _path(self, file: File) -> Path:
        return cache.entry("indexes", f"{self._kind} {key_of(file)}")

    def _found(self, file: File) -> tuple[File, Brief]:
        while not (entry := self._read(file)):  # the cache may be cleared at any time
            file.check()
            self._build([file])
        return entry

    def _read(self, file: File) -> tuple[File, Brief] | None:
        """The file as it was scanned, so that a chmod changes no key of anything cached."""
        with suppress(FileNotFoundError, NotADirectoryError), open(self._path(file), "rb") as own:
            if entry := read_entry(own, self._early):
                header, brief = entry
                if file.remote or header["version"] == file.version:
                    return file, brief
                if header["inode"] == file.inode and header["sample"] == sample_of(file):
                    return replace(file, version=header["version"]), brief
        return None

    def _build(self, files: list[File]) -> None:
        # Ranks on one machine already take turns at the cache folder's locks.
        alone = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
        peers = Peers(not alone or any(file.remote for file in files))

        def scan(file: File, path: Path) -> bytes:
            facts = {"kind": self._kind, "path": file.path, "version": file.version}
            scanned, sample = self._scan(file), None if file.remote else sample_of(file)
            file.check()
            with atomic_write(path, cache.PRIVATE) as draft:
                write_entry(draft, scanned, **facts, inode=file.inode, sample=sample)
                _settle(draft)
                return b"".join(compress_pages(draft)) if peers.present else b""

        def attempt(file: File, wait: bool) -> bool:
            with cache.locked(path := self._path(file), wait=wait) as mine:
                if not mine or self._read(file):
                    return mine
                # Two machines may have different files at one path.
                key = f"{path.name} {file.version} {file.inode}"
                if (pages := peers.obtain(key, file, lambda f: scan(f, path), wait)) is None:
                    return False
                if pages and not self._read(file):
                    with atomic_write(path, cache.PRIVATE) as draft:
                        expand_pages(pages, draft)
                        _settle(draft)
                return True

        scan_all(files, attempt)


def _settle(draft: Any) -> None:
    if draft.tell() > SEALED_BYTES:  # the seal would not show what a power cut undid before those
        synced(draft)


def _announce(files: list[File]) -> None:
    size = sum(file.size for file in files)
    long = size >= (_LONG_REMOTE if files[0].remote else _LONG_LOCAL)
    if long and os.environ.get("LOCAL_RANK", "0") == "0":
        logging.getLogger("shardpipe").warning(
            "indexing %d files of %.1f GB before the first row, from %s on. To start at once, run "
            "`shardpipe index TARGET --to URL` and pass index=URL, or stream with index=False",
            len(files),
            size / 1e9,
            files[0].path,
        )


def listed() -> Iterator[tuple[str, str, int]]:
    """The data file, the kind and the bytes of each index in the cache."""
    for path in sorted((cache.folder() / "indexes").glob("*")):
        with suppress(FileNotFoundError), open(path, "rb") as handle:
            if not path.suffix and (entry := read_entry(handle, ())):
                yield entry[0]["path"], entry[0]["kind"], path.stat().st_size
