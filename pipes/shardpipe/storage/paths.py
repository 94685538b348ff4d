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
    return tuple(File(os.path.abspath(path), os.path.getsize(path)) for path in found)


def _expand(entry: str, suffixes: tuple[str, ...]) -> list[str]:
    if "://" in entry:
        raise ValueError(f"only local files can be read, got a {entry.split('://')[0]}:// URL")
    entry = os.path.expanduser(entry)
    literal = os.path.exists(entry)
    found: list[str] = []
    for pattern in [entry] if literal else bracex.expand(entry, limit=_MOST_EXPANDED) or [entry]:
        if os.path.exists(pattern):
            matches = [pattern]
        else:
            matches = [m for m in glob.glob(pattern, recursive=True) if _is_data(m)]
        files = [file for match in matches for file in _files_in(match, suffixes)]
        if not files and matches:
            raise FileNotFoundError(f"{pattern} holds no {' or '.join(suffixes)} file")
        if not files:
            raise FileNotFoundError(f"no file matches {pattern!r} (from {os.getcwd()})")
        found += files
    # `**` finds a file both itself and through its folder.
    return sorted(set(map(os.path.normpath, found)), key=_natural)


def _files_in(path: str, suffixes: tuple[str, ...]) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    inside = [entry.path for entry in os.scandir(path) if _is_data(entry.path)]
    wanted = (p for p in inside if os.path.isdir(p) or p.lower().endswith(suffixes))
    return [file for entry in wanted for file in _files_in(entry, suffixes)]


def _is_data(path: str) -> bool:
    name = os.path.basename(path.rstrip(os.sep))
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
