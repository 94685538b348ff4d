"""The files of a stream. They are a source whose rows are files, which the ranks can split."""

from __future__ import annotations

import glob
import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from shardpipe.core.block import Block, Columns, Ints, Objects
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import stage
from shardpipe.core.source import BlockSource
from shardpipe.execution.cores import REQUESTS, for_each
from shardpipe.formats.hive import Folders, folder_values
from shardpipe.storage.files import File, in_encoding, version_of
from shardpipe.storage.names import reader_for
from shardpipe.storage.paths import Options, Paths, entries, expand_braces, find_files
from shardpipe.storage.remote import redacted


def spelled_urls(path: Paths) -> list[str]:
    """The URLs that `path` spells out, if it is only such and they are too many to look up."""
    given = entries(path)
    if not all("://" in entry and "::" not in entry and entry[:5] != "hf://" for entry in given):
        return []
    if any(glob.has_magic(entry) for entry in given if not entry.startswith("http")):
        return []
    urls = [url for entry in given for url in dict.fromkeys(expand_braces(entry))]
    named = all(reader_for(entry.partition("?")[0]) for entry in given)
    return urls if named and len(urls) > REQUESTS else []


class LazyFiles(Sequence[File]):
    """Many URLs that name one file each are looked up only when their files are due."""

    def __init__(
        self, path: Paths, suffixes: tuple[str, ...], options: Options, encoding: str = "utf-8"
    ) -> None:
        self._suffixes, self._options, self._encoding = suffixes, options, encoding
        self._entries: Sequence[File | str] = spelled_urls(path) or find_files(
            path, suffixes, options
        )
        self.paths = [e.path if isinstance(e, File) else e.partition("?")[0] for e in self._entries]

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, number: Any) -> Any:
        if isinstance(file := self._entries[number], str):
            file, *others = find_files(url := file, self._suffixes, self._options)
            if others:
                raise ValueError(f"{redacted(url)} is a folder; with index=False, add /* to it")
        return in_encoding([file], self._encoding)[0]

    @cached_property
    def fingerprint(self) -> str:
        """Relative names alone, since the sizes may not be known."""
        root = os.path.commonprefix(self.paths).rfind("/") + 1  # noqa: RUF071
        names = os.fsencode("\n".join([path[root:] for path in self.paths]))
        return f"{len(self)} files, digest {hashlib.sha256(names).hexdigest()[:12]}"

    def folders(self, given: Paths) -> tuple[list[Folders], set[str]]:
        """As `folder_values`; with no entries if there is no `key=value` folder."""
        if not any("=" in path for path in self.paths):
            return [], set()
        return folder_values([File(path, 0) for path in self.paths], entries(given))


@stage
class FileNames(BlockSource):
    reader: str
    listing: LazyFiles
    selection: str = ""  # the arguments that decide which rows there are

    def fingerprint(self) -> str:
        return f"{self.reader}({self.listing.fingerprint}{self.selection}, index=False)"

    def version(self) -> str:
        return version_of(for_each(self.listing.__getitem__, range(len(self))))

    def files(self) -> Sequence[File]:
        return self.listing

    def paths(self) -> Iterator[str]:
        return iter(self.listing.paths)

    def __len__(self) -> int:
        return len(self.listing)

    def read(self, rows: Ints) -> Block:
        return Columns({"file": Objects([redacted(self.listing.paths[row]) for row in rows])})
