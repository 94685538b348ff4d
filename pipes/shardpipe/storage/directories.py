"""Formats whose data set is a folder that another library reads: Zarr, Lance and Delta."""

from __future__ import annotations

import glob
import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from shardpipe.core.lazy import cached_property
from shardpipe.storage.names import HIDDEN, reader_for
from shardpipe.storage.paths import Options, Paths, entries, expand_braces, natural
from shardpipe.storage.remote import Store, redacted

# By reader: the suffix of such a folder, and the names of which it holds one.
FORMATS = {
    "read_zarr": (".zarr", {"zarr.json", ".zgroup", ".zarray", ".zmetadata"}),
    "read_lance": (".lance", {"_versions"}),
    "read_delta": (".delta", {"_delta_log"}),
}
# From s3fs's options to those of Rust's object_store, which Lance and Delta use.
_S3_OPTIONS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "aws_endpoint",
    "region_name": "aws_region",
    "anon": "aws_skip_signature",
}


@dataclass(frozen=True)
class Directory:
    url: str = field(repr=False)  # or an absolute path
    options: Options = field(default=None, repr=False)

    @property
    def remote(self) -> bool:
        return "://" in self.url

    @property
    def path(self) -> str:
        """As errors show it."""
        return redacted(self.url)

    @cached_property
    def store(self) -> Store:
        return Store(self.url, self.options) if self.remote else Store("file://", None)

    def list_names(self) -> set[str]:
        """Empty if it is no folder."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if not self.remote:
                return set(os.listdir(self.url))
            paths = self.store.ask("ls", self.url, detail=False)
            return {posixpath.basename(path.rstrip("/")) for path in paths}
        return set()

    def list_versions(self) -> list[tuple[str, str]]:
        """Of all the files below it."""
        found = self.store.ask("find", self.url, detail=True)
        return sorted((path, self.store.version(info)) for path, info in found.items())

    def library_options(self) -> dict[str, str] | None:
        """`options`, which are fsspec's, as Lance and Delta take them."""
        given: dict[str, Any] = dict(self.options or {})
        if self.url.startswith(("s3://", "s3a://")):
            given |= given.pop("client_kwargs", {})
            given = {_S3_OPTIONS.get(name, name): value for name, value in given.items()}
            if str(given.get("aws_endpoint")).startswith("http://"):
                given["allow_http"] = True
        plain = {name: value for name, value in given.items() if isinstance(value, str | bool)}
        return {k: v if isinstance(v, str) else str(v).lower() for k, v in plain.items()} or None


def _expand(entry: str, options: Options) -> Iterator[Directory]:
    if "://" not in entry:
        entry = os.path.abspath(os.path.expanduser(entry))
    for pattern in [entry] if os.path.exists(entry) else expand_braces(entry.rstrip("/")):
        own = Directory(pattern, options)
        if os.path.exists(pattern) or not glob.has_magic(pattern):
            yield own
            continue
        for match in sorted(own.store.ask("glob", pattern), key=natural):
            if not HIDDEN.match(posixpath.basename(match)):
                url = own.store.system().unstrip_protocol(match) if own.remote else match
                yield Directory(url, options)


def find_directories(reader: str, paths: Paths, options: Options) -> list[Directory]:
    """Each path is one, or a pattern of them, or a folder that holds some with their suffix."""
    (suffix, marks), found = FORMATS[reader], []
    for entry in entries(paths):
        if not (matches := list(_expand(entry, options))):
            raise FileNotFoundError(f"no folder matches {redacted(entry)!r}")
        for own in matches:
            # A web server lists no folders.
            if (own.remote and own.store.web) or (names := own.list_names()) & marks:
                found.append(own)
            elif inner := sorted((name for name in names if name.endswith(suffix)), key=natural):
                found += (Directory(f"{own.url}/{name}", options) for name in inner)
            else:
                raise FileNotFoundError(
                    f"{reader} needs a folder that holds {' or '.join(sorted(marks))}, "
                    f"and {own.path} {'does not' if names else 'is empty, missing or a file'}"
                )
    return found


def reader_of_directory(entry: str, options: Options) -> str | None:
    """The one of `FORMATS` that fits this path, if any."""
    name = entry.rstrip("/")
    for reader, (suffix, _) in FORMATS.items():
        if name.endswith(suffix) and not os.path.isfile(name):
            return reader
    costly = "://" in name and glob.has_magic(name)
    unlisted = costly or name.startswith(("http://", "https://", "hf://")) or "::" in name
    if unlisted or (reader_for(name) and not os.path.isdir(name)):
        return None
    try:
        names = own.list_names() if (own := next(_expand(name, options), None)) else set()
    except PermissionError:  # a key may allow reading an object, and no listing
        return None
    for reader, (suffix, marks) in FORMATS.items():
        folders = [each for each in names if not HIDDEN.match(each) and each.endswith(suffix)]
        if names & marks or (folders and not any(map(reader_for, names))):
            return reader
    return None
