"""From what users type to a list of files, local or remote."""

from __future__ import annotations

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from shardpipe.execution.cores import for_each
from shardpipe.storage.files import File, local_file, remote_file
from shardpipe.storage.folders import Folder
from shardpipe.storage.names import HIDDEN, reader_for
from shardpipe.storage.progress import MARKS, check_finished
from shardpipe.storage.remote import Store, pin_revisions, redacted

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Options: TypeAlias = Mapping[str, Any] | None  # fsspec's storage_options

_MOST_EXPANDED = 1_000_000
_POINTER, _POINTER_BYTES = b"version https://git-lfs.", range(120, 200)


class Found(list[str]):
    """Paths, with the files that a reader is to take for them."""

    def __init__(self, files: Sequence[File], paths: Iterable[str]) -> None:
        super().__init__(paths)
        self.files = tuple(files)


def entries(paths: Paths) -> list[str]:
    """What the user gave, as a list of paths, patterns and URLs."""
    if isinstance(paths, set | frozenset):
        raise TypeError("a set's order differs between processes; pass sorted(paths)")
    if isinstance(paths, Mapping) or not isinstance(paths, str | os.PathLike | Iterable):
        got = redacted(repr(paths))
        raise TypeError(f"expected a path, a pattern or a list of them, got {got}")
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not given:
        raise ValueError("the list of files is empty")
    return [os.fspath(entry).removeprefix("file://") for entry in given]


def named(given: Iterable[str]) -> set[str]:
    """The last parts of these entries. Only a folder or a glob leads to a file of another name."""
    return {
        os.path.basename(each.partition("?")[0]) for entry in given for each in expand_braces(entry)
    }


def suffixed(entry: str, suffix: str) -> str:
    """A path or URL with more at the end of its name."""
    name, *query = entry.split("?", entry.startswith(("http://", "https://")))
    return "?".join([name + suffix, *query])


def find_files(
    paths: Paths, suffixes: tuple[str, ...], storage_options: Options = None
) -> tuple[File, ...]:
    """Expand files, folders, globs, braces and URLs.

    A folder gives what `Folder.data` takes for these suffixes.
    """
    if isinstance(paths, Found):
        return paths.files
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, got a {type(storage_options).__name__}")
    given = pin_revisions(entries(paths), storage_options)
    urls = {entry: expand_braces(entry) for entry in given if "://" in entry}
    patterns = [pattern for each in urls.values() for pattern in each]
    lists = for_each(partial(_list, suffixes, storage_options), patterns)
    listed = dict(zip(patterns, lists, strict=True))
    files: list[File] = []
    unnamed: list[str] = []
    for entry in given:
        if entry in urls:
            found = {(f.path, f.address): f for pattern in urls[entry] for f in listed[pattern]}
            own = sorted(found.values(), key=lambda f: (natural(f.address), natural(f.path)))
        else:
            own = list(map(local_file, _expand(entry, suffixes, unnamed)))
        if "" not in suffixes and redacted(entry).lower().endswith(".zip") and "::" not in entry:
            own = [each for file in own for each in _members(file, suffixes, storage_options)]
        files += own
    check_finished(unnamed)
    for file in files if any(suffixes) else ():
        small = not file.remote and file.size in _POINTER_BYTES
        if small and file.read(0, len(_POINTER)) == _POINTER:
            raise ValueError(f"{file.path} is a Git LFS pointer, not the data; run git lfs pull")
    return tuple(files)


def _members(file: File, suffixes: tuple[str, ...], options: Options) -> Sequence[File]:
    """A zip archive counts as a folder, unless it is one file's compression."""
    if reader_for(file.path) or not file.path.lower().endswith(".zip"):
        return [file]
    url = file.address if file.store and file.store.web else file.path
    return find_files(
        f"zip://::{url}", suffixes, {url.partition("://")[0]: options} if options else None
    )


def expand_braces(pattern: str) -> list[str]:
    if not {"{", "\\"} & set(pattern):
        return [pattern]
    import bracex

    return bracex.expand(pattern, limit=_MOST_EXPANDED) or [pattern]


def _list(suffixes: tuple[str, ...], options: Options, url: str) -> list[File]:
    store = Store(url, options)
    url = store.url
    if store.web:  # which has no folders, and where ? starts a query
        return [remote_file(store, url, store.info(url))]
    name = store.name
    patterned = glob.has_magic(name) and not ("[" in name and store.ask("exists", name))
    matches = store.ask("glob", name, detail=True) if patterned else {name: store.info(name)}
    matches = {path: matches[path] for path in (_visible(matches, name) if patterned else matches)}
    found = {path: info for path, info in matches.items() if info["type"] != "directory"}
    if patterned:
        marks = posixpath.join(posixpath.dirname(name), MARKS)
        check_finished(found, partial(store.ask, "glob", marks))
    for folder in matches.keys() - found.keys():
        found |= _remote_data(store, folder, suffixes)
    if not found:
        raise FileNotFoundError(f"no {_kind(suffixes)} matches {redacted(url)}")
    return [remote_file(store, path, info) for path, info in found.items()]


def _kind(suffixes: tuple[str, ...]) -> str:
    return f"{' or '.join(suffixes) or 'data'} file"


def _remote_data(store: Store, root: str, suffixes: tuple[str, ...]) -> dict[str, Any]:
    inside = {k: v for k, v in store.ask("find", root, detail=True).items() if k[-1] != "/"}
    paths = {path.removeprefix(root).lstrip("/"): path for path in inside}

    def above(levels: int, name: str) -> Any:
        path = posixpath.normpath(posixpath.join(root, "../" * levels, name))
        return store.ask("ls", path, detail=False)

    def file(name: str) -> File:
        return remote_file(store, paths[name], inside[paths[name]])

    folder = Folder(store.shown(root).rstrip("/"), sorted(paths), file, above)
    found = {paths[name]: inside[paths[name]] for name in folder.data(suffixes)}
    check_finished(found, inside.keys)
    return found


def _expand(entry: str, suffixes: tuple[str, ...], unnamed: list[str]) -> list[str]:
    """`unnamed` gains the files that a folder or a glob led to."""
    root, rest = existing_part(os.path.expanduser(entry))
    found: list[str] = []
    for pattern in expand_braces(rest):
        path = os.path.join(root, pattern) if pattern else root
        matches = _matches(*existing_part(path))
        files = [file for match in matches for file in _files_in(match, suffixes)]
        if not files and matches:
            raise FileNotFoundError(f"{path} holds no {_kind(suffixes)}")
        if not files:
            raise FileNotFoundError(f"no file matches {redacted(path)!r} (from {os.getcwd()})")
        if files != [path]:
            unnamed += files
        found += files
    # `**` finds a file both itself and through its folder.
    return sorted(set(map(_absolute, found)), key=natural)


def existing_part(path: str) -> tuple[str, str]:
    """The start of a path that exists, and so is no pattern whatever it holds; and the rest."""
    root = path
    while root and not os.path.exists(root):
        root = os.path.dirname(root)
    return root, path[len(root) :].lstrip(os.sep)


def _matches(root: str, pattern: str) -> list[str]:
    if not pattern:
        return [root] if root else []
    matches = glob.glob(pattern, root_dir=root or None, recursive=True)
    return [os.path.join(root, match) for match in _visible(matches, pattern)]


def _visible(matches: Iterable[str], pattern: str) -> list[str]:
    """A hidden name counts only if the pattern spells it."""
    spelled = set(pattern.split("/"))
    return [m for m in matches if not any(map(HIDDEN.match, set(m.split("/")) - spelled))]


def _absolute(path: str) -> str:
    # Only the system knows where `..` leads after a link.
    folder, name = os.path.split(path)
    return os.path.abspath(os.path.join(os.path.realpath(folder), name) if ".." in folder else path)


def _files_in(path: str, suffixes: tuple[str, ...]) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    root = _absolute(os.path.join(path, ""))
    folder = Folder(
        root,
        sorted(_walk(root)),
        lambda name: local_file(f"{root}/{name}"),
        lambda levels, name: os.listdir(os.path.join(root, "../" * levels, name)),
    )
    return [f"{root}/{name}" for name in folder.data(suffixes)]


def _walk(folder: str, prefix: str = "") -> Iterator[str]:
    """A hidden folder is named, but not entered."""
    for entry in list(os.scandir(folder)):
        if entry.is_dir() and not HIDDEN.match(entry.name):
            yield from _walk(entry.path, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name


def natural(path: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path
