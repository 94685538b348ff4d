"""Many files as one range of memory, so that one gather reads rows from all of them.

Python's `mmap` can neither choose an address nor let go of its descriptor, so this calls libc's.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.block import Ints, offsets_of
from shardpipe.storage.paths import File

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs
_HUGE_PAGE = 2**21


class MappedFiles:
    """Maps on first use, holds no descriptor, and pickles as the list of files."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files
        # At such a border the system can map a file's cached pages many at a time.
        pages = np.array([-(-file.size // _HUGE_PAGE) for file in files])
        self.starts = offsets_of(pages * _HUGE_PAGE)  # (files + 1,)
        self._memory: mmap.mmap | None = None
        self._versions: list[tuple[int, int]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedFiles, (self.files,)

    def refresh(self) -> None:
        """Notice files that were replaced. One of another size is an error."""
        versions = []
        for file in self.files:
            status = os.stat(file.path)
            if status.st_size != file.size:
                raise OSError(
                    f"{file.path} had {file.size} bytes when the pipe was built and has "
                    f"{status.st_size} now; build the pipe again"
                )
            versions.append((status.st_ino, status.st_mtime_ns))
        if versions != self._versions:
            self._memory, self._versions = self._map(), versions

    def memory(self) -> mmap.mmap:
        if self._memory is None:
            self.refresh()
        assert self._memory is not None
        return self._memory

    def gather(self, offsets: Ints, width: int) -> NDArray[np.uint8]:
        """A copy of `width` bytes from each offset, as (offsets, width)."""
        if not width:
            return np.empty((len(offsets), 0), np.uint8)
        memory = self.memory()
        windows: NDArray[Any] = np.ndarray(len(memory) - width + 1, f"V{width}", memory, 0, (1,))
        return windows[offsets].view(np.uint8).reshape(-1, width)

    def _map(self) -> mmap.mmap:
        # An anonymous mapping reserves the range, and unmaps all of it when it is collected.
        memory = mmap.mmap(-1, max(int(self.starts[-1]), 1), mmap.MAP_PRIVATE, mmap.PROT_READ)
        base = np.frombuffer(memory, np.uint8).ctypes.data
        call = ctypes.CDLL(None, use_errno=True).mmap
        call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
        call.restype = ctypes.c_void_p
        flags = mmap.MAP_SHARED | _MAP_FIXED
        for file, start in zip(self.files, self.starts.tolist(), strict=False):
            if not file.size:
                continue
            with open(file.path, "rb", buffering=0) as handle:
                address = call(base + start, file.size, mmap.PROT_READ, flags, handle.fileno(), 0)
            if address != base + start:
                code = ctypes.get_errno()
                reason = f"{os.strerror(code)} while mapping {len(self.files)} files"
                raise OSError(code, f"{reason} (Linux's limit is vm.max_map_count)", file.path)
        return memory
