"""The files that a reader is given: listed in their store, or taken from an index."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeAlias
from urllib.parse import urlsplit

import numpy as np

from shardpipe.storage.files import File, in_encoding
from shardpipe.storage.indexes.building import BUILDS, Build
from shardpipe.storage.indexes.portable import Catalog, IndexedFiles, Location, WrittenFiles
from shardpipe.storage.names import suffixes
from shardpipe.storage.paths import (
    Found,
    Options,
    Paths,
    entries,
    existing_part,
    expand_braces,
    find_files,
    natural,
)
from shardpipe.storage.progress import index_beside
from shardpipe.storage.remote import redacted
from shardpipe.storage.streams import encoding_named

Index: TypeAlias = str | os.PathLike[str] | Literal[False] | None
_MAGIC = re.compile(r"[*?\[{].*", re.S)


def data_files(
    reader: str,
    paths: Paths,
    index: Index,
    options: Options,
    find: Callable[[list[str]], Sequence[File]] | None = None,
    encoding: str = "utf-8",
) -> Sequence[File]:
    """`find` lists them, for a reader that has rules of its own."""
    given = entries(paths)

    def listed() -> Sequence[File]:
        known = paths if isinstance(paths, Found) else given
        found = find(known) if find else find_files(known, suffixes(reader), options)
        return in_encoding(found, encoding)

    if index is False:
        raise ValueError("index=False is for JSON Lines, Parquet, tar and text; leave it out here")
    if index is None:
        return _with_writers_index(reader, listed())
    root, patterns, queries = _split(given)
    if not (catalog := open_index(index, given, options)):
        files = listed()
        if len(given) == 1 and files[0].path.startswith(Location.of(given[0], options).path):
            root, patterns = root + patterns[0], [""]
        facts = {"reader": reader, "patterns": patterns}
        build = Build(files, Location.of(root, options), _locate(index, given, options), facts)
        BUILDS.get()[_name(index)].append(build)
        return build

    if catalog.facts["reader"] != reader:
        raise catalog.misfit(f"it is for {catalog.facts['reader']}, not {reader}")
    if (own := catalog.facts["encoding"] or "utf-8") != encoding_named(encoding):
        raise catalog.misfit(f"it is for the encoding {own}, not {encoding}")
    names, built = catalog.arrays["names"], catalog.facts["patterns"]
    bare = len(given) == 1 and patterns != built and not _MAGIC.search(patterns[0])
    if bare and os.fsencode(patterns[0]) not in names:  # so it is the folder
        root, patterns = root + patterns[0], built
    if patterns == built and len(set(queries)) == 1:
        return IndexedFiles(catalog, Location.of(root, options), np.arange(len(names)), queries[:1])
    found = _select(catalog, patterns)
    queries = [query for query, numbers in zip(queries, found, strict=True) for _ in numbers]
    return IndexedFiles(catalog, Location.of(root, options), np.concatenate(found), queries)


def _split(given: list[str]) -> tuple[str, list[str], list[str]]:
    """The folder above all these entries, and the rest of each: its path and its query."""
    paths, queries, fixed = [], [], []
    for entry in given:
        path, *query = entry.split("?", entry.startswith(("http://", "https://")))
        if "::" in path.rpartition("]")[2] or "{" in "".join(query):
            raise ValueError(f"an index needs files with paths of their own, not {redacted(entry)}")
        local = "://" not in path
        path = os.path.abspath(os.path.expanduser(path)) if local else path.rstrip("/")
        paths.append(path)
        queries.append("".join(["?", *query]) if query else "")
        known = existing_part(path)[0] if local else ""
        fixed.append(known + _MAGIC.sub("", path[len(known) :]))
    cut = os.path.commonprefix(fixed).rfind("/") + 1  # noqa: RUF071
    return paths[0][:cut], [path[cut:] for path in paths], queries


def _select(catalog: Catalog, patterns: list[str]) -> list[list[int]]:
    """The numbers of the files that a listing would find for each pattern, in its order."""
    from fsspec.utils import glob_translate

    names = os.fsdecode(b"\0".join(catalog.arrays["names"].tolist())).split("\0")
    numbers = {name: number for number, name in enumerate(names)}

    def match(pattern: str) -> list[int]:
        if pattern in numbers:
            return [numbers[pattern]]
        test = glob_translate(pattern) if glob.has_magic(pattern) else re.escape(pattern) + r"\Z"
        below = re.compile(test.removesuffix(r"\Z") + r"(/|\Z)")
        if not (found := [numbers[name] for name in filter(below.match, names)]):
            raise catalog.misfit(f"it has no {pattern!r}, and starts with {names[0]!r}")
        return found

    # The files of one pattern were listed in natural order.
    key = None if len(catalog.facts["patterns"]) == 1 else lambda number: natural(names[number])
    return [sorted({n for p in expand_braces(own) for n in match(p)}, key=key) for own in patterns]


def open_index(index: Any, given: list[str], options: Options) -> Catalog | None:
    """None if there is no index to read, or it is being built."""
    if index is None or index is False or isinstance(index, Catalog):
        return index or None
    if not isinstance(index, str | os.PathLike):
        raise TypeError(f"index= must be a path, a URL or False, got {index!r}")
    return None if _name(index) in BUILDS.get({}) else Catalog.load(_locate(index, given, options))


def _name(index: Any) -> str:
    return str(os.fspath(index)).rstrip("/")


def _locate(index: Any, given: list[str], options: Options) -> Location:
    """The data's options serve an index in the same kind of store, but no other web server."""
    own, data = urlsplit(url := entries(index)[0]), urlsplit(given[0])
    if own.scheme != data.scheme or ("http" in own.scheme and own.netloc != data.netloc):
        options = options.get(own.scheme) if isinstance(options, Mapping) else None
    return Location.of(url, options)


def _with_writers_index(reader: str, files: Sequence[File]) -> Sequence[File]:
    """With the index that `write` left beside these parts, if they are still as it wrote them."""
    if not files or files[0].encoding or not (index := index_beside(files[0].path)):
        return files
    root = Location.above(files[0])
    with suppress(OSError, ValueError, KeyError):
        catalog = Catalog.load(root.below(index))
        known = {name: at for at, name in enumerate(catalog.arrays["names"].tolist())}
        numbers = [known[os.fsencode(file.path.removeprefix(root.path))] for file in files]
        moved = catalog.facts["root"] != root.path

        def fits(number: int, file: File) -> bool:
            if file.size != catalog.arrays["sizes"][number]:
                return False
            if moved:
                return file.remote or not catalog.compare(number, file)
            return bool(catalog.has_version(number, file))

        if catalog.facts["reader"] == reader and all(map(fits, numbers, files)):
            return WrittenFiles(files, catalog, numbers)
    return files
