"""Building a portable index. Each entry is stored when it is made, so a killed build goes on."""

from __future__ import annotations

import hashlib
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.storage import cache
from shardpipe.storage.files import File, key_of, lasting_version, sample_of
from shardpipe.storage.indexes.entries import (
    Brief,
    Entries,
    Scan,
    Summary,
    compress_pages,
    expand_pages,
    read_entry,
    to_npz,
    write_entry,
)
from shardpipe.storage.indexes.portable import (
    FORMAT,
    HEAD,
    LISTED,
    Catalog,
    IndexedFiles,
    Location,
    StoredEntries,
    entry_name,
    member,
)
from shardpipe.storage.indexes.scanning import Peers, scan_all

BUILDS: ContextVar[dict[str, list[Build]]] = ContextVar("builds")


@contextmanager
def building(url: str) -> Iterator[list[Build]]:
    """Meanwhile a reader with `index=url` builds that index, and adds itself to the list."""
    builds: list[Build] = []
    token = BUILDS.set({url.rstrip("/"): builds})
    try:
        yield builds
    finally:
        BUILDS.reset(token)


class Build(IndexedFiles):
    """Files that were listed. What is scanned and derived about them goes into the index."""

    def __init__(
        self, files: Sequence[File], root: Location, location: Location, facts: dict[str, Any]
    ) -> None:
        if stray := [f.path for f in files if not (f.address or f.path).startswith(root.address)]:
            raise ValueError(f"an index needs plain files below one folder, but {stray[0]} is not")
        self._files, self._old, self.scanned = files, None, 0
        self.entry_names: set[str] = set()
        with suppress(OSError):
            self._old = Catalog.load(location)
        columns = (
            [os.fsencode(file.path.removeprefix(root.path)) for file in files],
            [file.size for file in files],
            [os.fsencode(lasting_version(file)) for file in files],
            np.array([file.inode for file in files], np.uint64),
            [(file.compression or "").encode() for file in files],
            np.zeros(len(files), np.int64),
        )
        arrays: dict[str, NDArray[Any]] = dict(zip(LISTED, map(np.array, columns), strict=True))
        facts = {"format": FORMAT, "root": root.path, "encoding": files[0].encoding, **facts}
        super().__init__(Catalog(location, facts, arrays), root, np.arange(len(files)))

    def __getitem__(self, at: Any) -> Any:
        return self._files[at]

    def entries(self, kind: str, scan: Scan, early: Sequence[str]) -> Entries:
        if not (summary := self.catalog.summary(kind)):
            summary = self._summarise(kind, scan, early)
            self.catalog.arrays["samples"] = summary.early["sample"]
            self.catalog.arrays[member("summary", kind)] = np.frombuffer(summary.dumps(), np.uint8)
        ids = summary.early["id"].reshape(-1, 2)
        self.entry_names |= {entry_name(id).rpartition("/")[2] for id in ids}
        return StoredEntries(self, self.catalog.location, summary)

    def derived(self, key: object, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        self.catalog.arrays[member("derived", key)] = found = compute()
        return found

    def save(self) -> None:
        """While the files stay the same, what earlier builds found for other pipes is kept."""
        arrays = self.catalog.arrays
        if self._old and all(np.array_equal(self._old.arrays[k], arrays[k]) for k in LISTED):
            arrays = self._old.arrays | arrays
        self.catalog.location.save(HEAD, to_npz(self.catalog.facts, **arrays))

    def _summarise(self, kind: str, scan: Scan, early: Sequence[str]) -> Summary:
        old, before, peers = self._old, self._old and self._old.summary(kind), Peers()
        known = {name: at for at, name in enumerate(old.arrays["names"].tolist())} if old else {}
        briefs: dict[File, Brief] = {}

        def describe(file: File) -> Brief:
            at = known.get(os.fsencode(file.path.removeprefix(self._root.path)))
            if old and before and at is not None and not old.compare(at, file):
                return before.brief(at)
            return self._store(file, kind, scan, early)

        def attempt(file: File, wait: bool) -> bool:
            if not peers.present:
                briefs[file] = describe(file)
                return True
            key = member(self.catalog.location.path, (kind, key_of(file)))
            if data := peers.obtain(key, file, lambda f: Summary.of([describe(f)]).dumps(), wait):
                briefs[file] = Summary.loads(data).brief(0)
            return bool(data)

        scan_all(list(dict.fromkeys(self._files)), attempt)
        return Summary.of([briefs[file] for file in self._files])

    def _store(self, file: File, kind: str, scan: Scan, early: Sequence[str]) -> Brief:
        """Scan a file into its entry, unless an earlier build got that far."""
        location, sample = self.catalog.location, sample_of(file)
        facts = repr((kind, key_of(file), sample)).encode()
        id = np.frombuffer(hashlib.sha256(facts).digest(), "<i8", 2)
        with cache.scratch() as handle:
            try:
                sizes = expand_pages(location.load(entry_name(id)), handle)
            except (FileNotFoundError, zlib.error):
                sizes = []
            if not sizes or not read_entry(handle, ()):
                handle.truncate(handle.seek(0))
                write_entry(handle, scan(file))
                file.check()
                location.save(entry_name(id), b"".join(pages := list(compress_pages(handle))))
                sizes, self.scanned = list(map(len, pages)), self.scanned + 1
            _, brief = read_entry(handle, early)  # type: ignore[misc]
        more = {"id": id, "pages": np.array(sizes), "sample": np.array([sample])}
        shapes = [*brief.shapes, *([name, len(array), 0] for name, array in more.items())]
        return Brief(shapes, brief.early | more, brief.info)
