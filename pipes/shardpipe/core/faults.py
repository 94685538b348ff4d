"""Telling a failure of a store or a disk from a bad row, whatever the error's type."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

E = TypeVar("E", bound=BaseException)
_MARK = "shardpipe_store_fault"  # an attribute, which a pickle keeps
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_MACHINE = *NO_ROOM, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EIO, errno.ESTALE


def store_fault(error: E) -> E:
    vars(error)[_MARK] = True
    return error


def is_store_fault(error: BaseException) -> bool:
    """A full or failing disk counts even in a user's function."""
    return _MARK in vars(error) or (isinstance(error, OSError) and error.errno in _MACHINE)


def changed(path: str) -> OSError:
    return store_fault(
        OSError(f"{path} has changed since the pipe was built; build the pipe again")
    )


@contextmanager
def blaming_the_store() -> Iterator[None]:
    """Mark the errors of system calls. A parser's OSError has no number."""
    try:
        yield
    except OSError as error:
        if error.errno:
            store_fault(error)
        raise


class Waited:
    """A file, which a report of a stall names if one of its methods is running."""

    __slots__ = ()
    path: str
