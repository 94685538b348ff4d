"""Files that appear whole or not at all. Each is written under a hidden name, and then renamed."""

from __future__ import annotations

import fcntl
import glob
import os
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

_ABANDONED_SECONDS = 3600


def _ending() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}.draft"


@contextmanager
def _claimed(path: Path, mode: int) -> Iterator[Path]:
    """A new draft, locked so that `remove_stale_temps` knows that its writer lives."""
    while True:
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.{_ending()}")
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as claim:
            with suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(claim, fcntl.LOCK_EX)
            if draft.exists():  # or else it was swept before it was locked
                yield draft
                return


@contextmanager
def atomic_write(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file to write, which becomes `path` if it also closes well."""
    with _claimed(path, mode) as draft:
        try:
            with open(draft, "r+b") as handle:
                yield handle
            draft.replace(path)
        except BaseException as error:
            draft.unlink(missing_ok=True)
            # A failed write knows no name. An error with a note is a stage's, and has its place.
            if isinstance(error, OSError) and error.errno and not hasattr(error, "__notes__"):
                error.filename = error.filename or str(path)
            raise


def synced(handle: BinaryIO) -> None:
    handle.flush()
    os.fsync(handle.fileno())


def save(path: Path, data: bytes) -> None:
    with atomic_write(path) as handle:
        handle.write(data)
        synced(handle)


def remove_stale_temps(folder: Path, stem: str = "") -> None:
    """Remove the drafts that killed writers left, of the files whose names start with `stem`."""
    for draft in folder.glob(f".{glob.escape(stem)}*.draft"):
        with suppress(OSError), open(draft, "r+b") as handle:
            idle = time.time() - os.fstat(handle.fileno()).st_mtime
            # Another machine's lock may not show here.
            if draft.name.endswith(_ending()) or idle > _ABANDONED_SECONDS:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.unlink()
