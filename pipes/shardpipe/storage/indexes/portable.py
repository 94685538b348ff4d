"""A portable index: a list of files and their entries, in a folder of any store.

`index.npz` has the list and a summary for each kind of scan. `entries/` has an object of compressed
pages for each entry. Nothing in it says where the data must be.
"""

from __future__ import annotations

import hashlib
import logging
import mmap
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.core.block import Ints
from shardpipe.core.faults import store_fault
from shardpipe.storage import cache
from shardpipe.storage.atomic import save
from shardpipe.storage.files import File, FileList, lasting_version, sample_of, version_of
from shardpipe.storage.indexes.entries import (
    PAGE,
    Entries,
    Scan,
    Summary,
    expand_pages,
    from_npz,
)
from shardpipe.storage.mapped import place
from shardpipe.storage.paths import Options
from shardpipe.storage.remote import Store, pin_revisions, redacted, same_version

FORMAT = 1
HEAD = "index.npz"
LISTED = "names", "sizes", "versions", "inodes", "compressions", "samples"  # an item for each file


class Location(NamedTuple):
    """A folder, local or remote. The query of its URL goes with every name in it."""

    path: str  # as errors show it, with a slash at its end
    address: str
    store: Store | None = None
    query: str = ""

    @classmethod
    def of(cls, url: str, options: Options) -> Location:
        if "://" not in url:
            return cls(path := os.path.join(os.path.abspath(os.path.expanduser(url)), ""), path)
        store = Store(pin_revisions([url], options)[0], options)
        name, *query = store.name.partition("?") if store.web else [store.name]
        address = name.rstrip("/") + "/"
        return cls(store.shown(address + "_")[:-1], address, store, "".join(query))

    @classmethod
    def above(cls, file: File) -> Location:
        folder, slash, name = file.path.rpartition("/")
        address, _, query = (file.address or file.path).rpartition(name)
        return cls(folder + slash, address, file.store, query)

    def below(self, name: str) -> Location:
        return self._replace(path=f"{self.path}{name}/", address=f"{self.address}{name}/")

    def file(self, name: str, size: int = 0, query: str = "", **more: Any) -> File:
        path, address = self.path + name, self.address + name + (query or self.query)
        remote: Any = {"store": self.store, "address": address, "link": path} if self.store else {}
        return File(path, size, **remote, **more)

    def load(self, name: str) -> bytes:
        file = self.file(name).current()
        return file.read(0, file.size)

    def save(self, name: str, data: bytes) -> None:
        """It appears whole or not at all."""
        address = self.address + name
        if self.store:
            self.store.call(address, lambda system: system.pipe_file(address, data))
        else:
            Path(address).parent.mkdir(parents=True, exist_ok=True)
            save(Path(address), data)


class Catalog:
    """The contents of `index.npz`."""

    def __init__(self, location: Location, facts: Any, arrays: dict[str, NDArray[Any]]) -> None:
        self.location, self.facts, self.arrays = location, facts, arrays

    @classmethod
    def load(cls, location: Location) -> Catalog:
        try:
            facts, arrays = from_npz(location.load(HEAD))
        except FileNotFoundError:
            raise FileNotFoundError(
                f"there is no finished index at {location.path}; run {command(location)}"
            ) from None
        except (zipfile.BadZipFile, zlib.error, ValueError, KeyError, EOFError) as error:
            raise damaged(location, HEAD, error) from None
        if facts["format"] != FORMAT:
            raise ValueError(
                f"the index at {location.path} has format {facts['format']}, and this version of "
                f"shardpipe reads {FORMAT}; upgrade shardpipe"
            )
        return cls(location, facts, arrays)

    def summary(self, kind: str) -> Summary | None:
        data = self.arrays.get(member("summary", kind))
        return None if data is None else Summary.loads(data.tobytes())

    def entries(self, kind: str, files: Sequence[File], numbers: Ints) -> Entries | None:
        summary = self.summary(kind)
        return StoredEntries(files, self.location, summary.take(numbers)) if summary else None

    def misfit(self, problem: str) -> OSError:
        where = self.location
        text = f"the index at {where.path} does not fit the data: {problem}. If the data is right"
        return store_fault(OSError(f"{text}, run {command(where)}, which scans only what is new"))

    def has_version(self, number: int, now: File) -> bool | None:
        """None if a store states no version. A pair of files has one for each."""
        versions = lasting_version(now), os.fsdecode(self.arrays["versions"][number])
        own, listed = (version.split("|") for version in versions)
        return all(map(same_version, own, listed)) if own[0] and listed[0] else None

    def check(self, number: int, now: File) -> File:
        if difference := self.compare(number, now):
            raise self.misfit(f"{now.path} {difference}")
        return now

    def compare(self, number: int, now: File) -> str | None:
        """How a file differs from that with this number, if it does."""
        name, size, _, inode, _, sample = (self.arrays[k][number].item() for k in LISTED)
        if now.size != size:
            return f"has {now.size} bytes and not {size}"
        # A copy has another time or ETag, and so can only be told by its bytes.
        original = now.path == self.facts["root"] + os.fsdecode(name) and now.inode == inode
        if original and (same := self.has_version(number, now)) is not None:
            return None if same else "has been written since"
        # A list of whole files has no samples, and no offsets that other bytes could spoil.
        return None if not sample or sample_of(now) == sample else "has other contents"


def command(location: Location) -> str:
    return f"`shardpipe index TARGET --to {location.path.rstrip('/')}`"


def damaged(location: Location, name: str, cause: object) -> OSError:
    return store_fault(
        OSError(
            f"{location.path}{name} is missing or damaged ({redacted(str(cause))}); copy the index "
            f"again, or delete its {HEAD} and run {command(location)}"
        )
    )


def member(what: str, key: object) -> str:
    return f"{what} {hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"


def entry_name(id: NDArray[Any]) -> str:
    return f"entries/{id.astype('<i8').tobytes().hex()}"


class IndexedFiles(FileList):
    """Some of an index's files, below `root`. Each is compared with the index when first read."""

    def __init__(
        self, catalog: Catalog, root: Location, numbers: Ints, queries: Sequence[str] = ("",)
    ) -> None:
        """`queries` has one for all the URLs, or one for each."""
        self.catalog, self.numbers, self._root, self._queries = catalog, numbers, root, queries
        self.sizes, self.remote = catalog.arrays["sizes"][numbers], root.store is not None
        packed = (catalog.arrays["compressions"][numbers] != b"").any() or catalog.facts["encoding"]
        self.mappable = not (self.remote or packed)
        self._original = root.path == catalog.facts["root"]
        self._pinned: dict[int, File] = {}

    def __getitem__(self, at: Any) -> Any:
        number, arrays = self.numbers[at], self.catalog.arrays
        version, store = os.fsdecode(arrays["versions"][number]), self._root.store
        check: dict[str, Any] = {"version": version, "explain": partial(self._pin, at)}
        # A look-up before the first read would be a third of a shuffle's requests.
        if not (self._original and store and store.checks_etags(version)):
            version = f"|{version} {arrays['samples'][number]}"
            check = {"version": version, "resolve": partial(self._pin, at)}
        return self._root.file(
            os.fsdecode(arrays["names"][number]),
            int(self.sizes[at]),
            self._queries[at % len(self._queries)],
            compression=arrays["compressions"][number].decode() or None,
            encoding=self.catalog.facts["encoding"],
            **check,
        )

    def paths(self) -> Iterator[str]:
        names = self.catalog.arrays["names"][self.numbers].tolist()
        return map(self._root.path.__add__, os.fsdecode(b"\0".join(names)).split("\0"))

    def _pin(self, at: int) -> File:
        if not (now := self._pinned.get(at)):
            listed = self[at]
            try:
                now = replace(listed.current(), compression=listed.compression)
                now = replace(now, encoding=listed.encoding)
            except (FileNotFoundError, NotADirectoryError):
                raise self.catalog.misfit(f"{listed.path} is missing") from None
            self._pinned[at] = self.catalog.check(self.numbers[at], now)
        return now

    def entries(self, kind: str, scan: Scan, early: Sequence[str]) -> Entries | None:
        if not (found := self.catalog.entries(kind, self, self.numbers)):
            logging.getLogger("shardpipe").warning(
                "the index at %s lacks the scan %r, so that runs now. To add it, run %s with a "
                "TARGET that has this pipe's options and stages",
                *(self.catalog.location.path, kind, command(self.catalog.location)),
            )
        return found

    def derived(self, key: object, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        found = self.catalog.arrays.get(member("derived", key))
        return compute() if found is None else found


class WrittenFiles(list[File]):
    """Files that were listed, and that the index which `write` left beside them describes."""

    def __init__(self, files: Sequence[File], catalog: Catalog, numbers: list[int]) -> None:
        super().__init__(files)
        self._catalog, self._numbers = catalog, np.array(numbers)
        self._checked: set[int] = set()
        for at, file in enumerate(files):
            if file.remote:  # the check of a copy takes a request
                self[at] = replace(file, resolve=partial(self._pin, at, file))

    def _pin(self, at: int, file: File) -> File:
        if at not in self._checked:
            self._catalog.check(self._numbers[at], file)
            self._checked.add(at)
        return file

    def entries(self, kind: str, scan: Scan, early: Sequence[str]) -> Entries | None:
        return self._catalog.entries(kind, self, self._numbers)


class StoredEntries:
    """Besides a scan's arrays, the summary has each entry's "id" and the sizes of its "pages"."""

    def __init__(self, files: Sequence[File], location: Location, summary: Summary) -> None:
        self.files, self.summary, self._location = files, summary, location
        self.parts = len(summary.early["pages"])
        self.remote = files[0].remote or location.store is not None

    def version(self) -> str:
        if not isinstance(self.files, IndexedFiles):
            return version_of(self.files)
        return hashlib.sha256(self.summary.early["id"].tobytes()).hexdigest()[:32]

    def place(
        self, number: int, offset: int, memory: mmap.mmap, start: int, stop: int
    ) -> tuple[int, int]:
        self.files[number].pinned()
        name = entry_name(self.summary.part(number, "id"))
        ends, page = [0, *self.summary.part(number, "pages").cumsum().tolist()], offset // PAGE
        span = start + offset, stop if page + 2 == len(ends) else start + offset + PAGE

        def fetch(target: IO[bytes]) -> None:
            try:
                data = self._location.file(name, ends[-1]).read(ends[page], ends[page + 1])
                expand_pages(data, target)
            except (FileNotFoundError, zlib.error) as error:
                raise damaged(self._location, name, error) from None

        cache.shared(f"{name} {page}", fetch, lambda handle, _: place(handle, memory, *span))
        return span
