"""The cache folder. Each entry is built once, by whichever process comes first, and appears whole.

`cached` keeps a file for good, and `shared` keeps one while there is room. Offset indexes are
in `shardpipe.storage.indexes`: see `indexed` there.
"""

from __future__ import annotations

import fcntl
import hashlib
import mmap
import os
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO, TypeAlias

from shardpipe.core.faults import NO_ROOM, blaming_the_store
from shardpipe.storage.atomic import atomic_write, remove_stale_temps, synced
from shardpipe.storage.mapped import map_file

Buffer: TypeAlias = mmap.mmap | bytes

SECTIONS = "indexes", "files", "blocks"
PRIVATE = 0o600  # an entry may hold data that others cannot read at its source
_FORMAT = 1
_PASSING_ENTRIES = 128
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def folder() -> Path:
    if chosen := os.environ.get("SHARDPIPE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardpipe")


def limit() -> int:
    """The most bytes that `shared` keeps."""
    text = os.environ.get("SHARDPIPE_CACHE_LIMIT") or "20G"
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)I?B?", text.upper())):
        raise ValueError(f"SHARDPIPE_CACHE_LIMIT must be a size such as 500M or 20G, got {text!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def entry(section: str, key: str) -> Path:
    return folder() / section / hashlib.sha256(f"{_FORMAT} {key!r}".encode()).hexdigest()[:32]


def cached(key: str, build: Callable[[Path], object]) -> Path:
    """The file for `key`, which `build(path)` writes unless someone has.

    The key names all that the contents depend on, their format's version included.
    """
    path = entry("files", key)
    if not path.exists():
        with locked(path):
            if not path.exists():
                with atomic_write(path, PRIVATE) as handle:
                    build(Path(handle.name))
                    synced(handle)
    return path


def shared(
    key: str,
    build: Callable[[BinaryIO], object],
    mapper: Callable[[Any, int], Any] = map_file,
    passing: deque[Path] | None = None,
) -> Buffer:
    """The bytes for `key`, mapped, which `build(handle)` writes unless someone has.

    The entries least recently asked for make room for new ones. A mapping holds no descriptor,
    and stays good after its entry has gone. `mapper(handle, size)` makes it.
    See `passing_for` for the last argument.
    """
    path = entry("blocks", key)
    if (found := _mapped(path, mapper)) is not None:
        return found
    with locked(path):
        if (found := _mapped(path, mapper)) is None:
            with atomic_write(path, PRIVATE) as handle:
                build(handle)
                size = handle.seek(0, os.SEEK_END)
                handle.write(size.to_bytes(8))  # shows a write that a power cut undid
                handle.flush()
                found = mapper(handle, size)
                _make_room(path.parent, size + 8)
            if passing is not None:
                passing.append(path)
                if len(passing) > _PASSING_ENTRIES:
                    passing.popleft().unlink(missing_ok=True)
    return found


def passing_for(nbytes: int) -> deque[Path] | None:
    """A list for a reader's latest entries, if its data is too large for a later epoch to find.

    Those stay just long enough for the machine's other processes, and seldom reach the disk.
    """
    return deque() if nbytes > limit() else None


def _mapped(path: Path, mapper: Callable[[Any, int], Buffer]) -> Buffer | None:
    with suppress(FileNotFoundError, NotADirectoryError), open(path, "rb", buffering=0) as handle:
        size = handle.seek(0, os.SEEK_END) - 8
        if size >= 0 and os.pread(handle.fileno(), 8, size) == size.to_bytes(8):
            with suppress(OSError):  # the folder may be read-only
                os.utime(handle.fileno())
            return mapper(handle, size)
    return None


def _make_room(blocks: Path, added: int) -> None:
    """A running total spares most calls the listing. A kill can only leave it too high."""
    tally, most = blocks / "total", limit()
    with _flocked(tally) as descriptor:
        before = os.pread(descriptor, 8, 0)
        total = int.from_bytes(before) + added
        if total > most or not before:
            remove_stale_temps(blocks)
            files = sorted(_listed(blocks), key=lambda file: file[1].st_mtime_ns)
            total = sum(status.st_size for _, status in files)
            for path, status in files:
                if total > most * 0.9 and not path.suffix and path != tally:
                    path.unlink(missing_ok=True)
                    total -= status.st_size
        os.pwrite(descriptor, total.to_bytes(8), 0)


def _listed(section: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in section.rglob("*"):
        with suppress(FileNotFoundError):
            if not path.is_dir():
                yield path, path.stat()


def scratch() -> IO[bytes]:
    """A file with no name, for what may not fit in memory."""
    with _naming_the_folder():
        folder().mkdir(0o700, parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=folder())


def usage() -> dict[str, int]:
    """The bytes in each section."""
    return {name: sum(s.st_size for _, s in _listed(folder() / name)) for name in SECTIONS}


def clear() -> None:
    """Remove the sections. Whatever else the folder holds stays."""
    for name in SECTIONS:
        shutil.rmtree(folder() / name, ignore_errors=True)  # a running pass may be adding to it
        if (folder() / name).exists() and not os.access(folder() / name, os.W_OK):
            raise PermissionError(f"cannot empty {folder() / name}, which is read-only")


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Take the turn to write `path`, which a kill gives up too. False if it would have to wait.

    The lock only saves work: without it, entries are still whole.
    """
    lock = path.with_suffix(".lock")
    with blaming_the_store(), _naming_the_folder():
        folder().mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        while True:
            left = lock.exists()
            with ExitStack() as stack:
                try:
                    descriptor = stack.enter_context(_flocked(lock, wait))
                except BlockingIOError:
                    break
                if _is_at(descriptor, lock):  # or else its last holder removed it
                    if left:  # by a holder that was killed
                        remove_stale_temps(path.parent)
                    stack.callback(lock.unlink, missing_ok=True)
                    yield True
                    return
    yield False


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def _flocked(path: Path, wait: bool = True) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    with ExitStack() as stack:
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may share it
        except OSError as error:  # some cluster file systems have no locks
            if isinstance(error, BlockingIOError):
                raise
        yield descriptor


@contextmanager
def _naming_the_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = Path(str(error.filename))
        inside = name.is_relative_to(folder()) or folder().is_relative_to(name)
        if not inside and error.errno not in NO_ROOM:
            raise
        raise OSError(
            error.errno,
            f"cannot write to the cache folder {folder()}: {os.strerror(error.errno or 0)}; "
            "set SHARDPIPE_CACHE to a writable folder with room",
        ) from error
