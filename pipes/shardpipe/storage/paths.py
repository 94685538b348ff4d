"""From what users type to a list of files."""

from __future__ import annotations

import glob
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import bracex

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_MOST_EXPANDED = 1_000_000
_MOST_NAMED = 4


class File(NamedTuple):
    path: str  # absolute
    size: int


def find_files(paths: Paths, suffixes: tuple[str, ...]) -> tuple[File, ...]:
    """Expand files, folders, globs and braces. A folder gives its files with these suffixes."""
    if isinstance(paths, set | frozenset):
        raise TypeError("a set's order differs between processes; pass sorted(paths)")
    if not isinstance(paths, str | os.PathLike | Iterable):
        raise TypeError(f"expected a path, a pattern or a list of them, got {paths!r}")
    entries = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not entries:
        raise ValueError("the list of files is empty")
    found = [path for entry in entries for path in _expand(os.fspath(entry), suffixes)]
    return tuple(File(path, os.path.getsize(path)) for path in found)


def _expand(entry: str, suffixes: tuple[str, ...]) -> list[str]:
    if "://" in entry:
        raise ValueError(f"only local files can be read, got a {entry.split('://')[0]}:// URL")
    root, rest = _existing_part(os.path.expanduser(entry))
    found: list[str] = []
    for pattern in bracex.expand(rest, limit=_MOST_EXPANDED) or [rest]:
        path = os.path.join(root, pattern) if pattern else root
        matches = _matches(*_existing_part(path))
        files = [file for match in matches for file in _files_in(match, suffixes)]
        if not files and matches:
            raise FileNotFoundError(f"{path} holds no {' or '.join(suffixes)} file")
        if not files:
            raise FileNotFoundError(f"no file matches {path!r} (from {os.getcwd()})")
        found += files
    # `**` finds a file both itself and through its folder.
    return sorted(set(map(_absolute, found)), key=_natural)


def _existing_part(path: str) -> tuple[str, str]:
    """The start of a path that exists, and so is no pattern whatever it holds; and the rest."""
    root = path
    while root and not os.path.exists(root):
        root = os.path.dirname(root)
    return root, path[len(root) :].lstrip(os.sep)


def _matches(root: str, pattern: str) -> list[str]:
    if not pattern:
        return [root] if root else []
    spelled = {"", *pattern.split(os.sep)}
    return [
        os.path.join(root, match)
        for match in glob.glob(pattern, root_dir=root or None, recursive=True)
        if all(name in spelled or _is_data(name) for name in match.split(os.sep))
    ]


def _absolute(path: str) -> str:
    # Only the system knows where `..` leads after a link.
    folder, name = os.path.split(path)
    return os.path.abspath(os.path.join(os.path.realpath(folder), name) if ".." in folder else path)


def _files_in(path: str, suffixes: tuple[str, ...]) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    inside = [entry.path for entry in os.scandir(path) if _is_data(entry.name)]
    wanted = (p for p in inside if os.path.isdir(p) or p.lower().endswith(suffixes))
    return [file for entry in wanted for file in _files_in(entry, suffixes)]


def _is_data(name: str) -> bool:
    return not name.startswith((".", "_SUCCESS", "_temporary", "__MACOSX"))


def _natural(path: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path


def fingerprint(files: Sequence[File]) -> str:
    """Relative names and sizes, so that data is the same wherever it is moved."""
    root = os.path.commonpath([os.path.dirname(file.path) for file in files])
    names = [f"{file.path[len(root) :].lstrip(os.sep)}: {file.size} bytes" for file in files]
    if len(names) <= _MOST_NAMED:
        return ", ".join(names)
    digest = hashlib.sha256(os.fsencode("\n".join(names))).hexdigest()[:12]
    return f"{len(files)} files, {sum(file.size for file in files)} bytes, digest {digest}"
