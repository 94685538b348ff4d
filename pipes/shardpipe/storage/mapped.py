"""Many files as one range of memory, so that one gather reads rows from all of them.

Python's `mmap` can neither choose an address nor let go of its descriptor, so this calls libc's.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import resource
from collections.abc import Sequence
from itertools import pairwise
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipe.core.block import Ints, offsets_of
from shardpipe.core.faults import blaming_the_store, store_fault
from shardpipe.storage.files import File, Patrol, sizes_of

Memory: TypeAlias = mmap.mmap | bytes | memoryview
MOST_MAPPED = 30_000  # files; each has an index too, and Linux allows 65,530 mappings
_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs
_HUGE_PAGE = 2**21
_MOST_READ_AROUND = 2**32  # bytes of files
_MOST_IN_USE = 8  # files that are checked out of turn
_WIDE = 256  # bytes; the misses of narrower rows overlap by themselves

_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_mmap.restype = ctypes.c_void_p


class MappedFiles:
    """Maps on first use, holds no descriptor, and pickles as the list of files."""

    def __init__(self, files: Sequence[File], heads: Sequence[bytes] = ()) -> None:
        """`heads` has what each file must still start with, if it is replaced."""
        self.files, self._heads = files, heads
        self.starts = aligned_starts(sizes_of(files))  # (files + 1,)
        self._memory: mmap.mmap | None = None
        self._patrol = Patrol(files)
        self._disk_reads = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedFiles, (self.files, self._heads)

    def refresh(self) -> None:
        """Accept files that were replaced, between passes. One of another size is an error."""
        files = [f if f.matches(os.stat(f.path)) else f.current() for f in self.files]
        for file, now in zip(self.files, files, strict=True):
            if now.size != file.size:
                raise OSError(
                    f"{file.path} had {file.size} bytes when the pipe was built and has "
                    f"{now.size} now; build the pipe again"
                )
        if files != list(self.files):
            self.files, self._patrol, self._memory = files, Patrol(files), None
        self.memory()

    def memory(self, offsets: Ints | None = None) -> mmap.mmap:
        """Raises soon after a file has changed, and soonest if these offsets are in it."""
        if (memory := self._memory) is None:
            with blaming_the_store():
                memory = self._memory = self._map()
        elif self._patrol.due:
            used = sampled(offsets) if offsets is not None else self.starts[:0]
            self._patrol.check((self.starts[:-1].searchsorted(used, "right") - 1).tolist())
        return memory

    def gather(self, offsets: Ints, width: int) -> NDArray[np.uint8]:
        """A copy of `width` bytes from each offset, as (offsets, width)."""
        if not width:
            return np.empty((len(offsets), 0), np.uint8)
        memory = self.memory(offsets)
        (self.approach if width >= _WIDE else self.request)(offsets, offsets + width)
        return gather(memory, offsets, width)

    def approach(self, starts: Ints, stops: Ints) -> None:
        """Make these spans quick to copy one by one."""
        if not (filled := stops > starts).all():  # an empty one may border on a file's slack,
            starts, stops = starts[filled], stops[filled]  # whose touch would kill the process
        self.request(starts, stops)
        # Touching all their ends first lets the cache misses overlap.
        ends = np.concatenate((starts, stops - 1))
        np.frombuffer(self.memory(starts), np.uint8).take(ends)

    def request(self, starts: Ints, stops: Ints) -> None:
        """Ask for these spans all at once, if the process has lately had to wait for a disk.

        A page fault waits for one read, of far more than a record. That soon brings all of a
        small dataset into memory, but of a large one most is dropped before its turn comes.
        """
        if self.starts[-1] <= _MOST_READ_AROUND or len(starts) < 2:
            return
        usage = resource.getrusage(resource.RUSAGE_SELF)
        before, self._disk_reads = self._disk_reads, usage.ru_inblock + usage.ru_majflt
        scan = np.ptp(starts) < 16 * (stops - starts).sum()  # which the system reads ahead of
        if before != self._disk_reads and not scan:
            starts, memory = starts & -mmap.PAGESIZE, self.memory()
            for start, size in zip(starts.tolist(), (stops - starts).tolist(), strict=True):
                memory.madvise(mmap.MADV_WILLNEED, start, size)

    def _map(self) -> mmap.mmap:
        memory = reserve(int(self.starts[-1]))
        for file, (start, stop) in zip(self.files, pairwise(self.starts.tolist()), strict=True):
            if file.size:
                # Mapping the slack as well leaves no gap, which would count as another mapping.
                with file.open() as handle:
                    place(handle, memory, start, stop)
        for file, start, head in zip(self.files, self.starts.tolist(), self._heads, strict=False):
            if memory[start : start + len(head)] != head:
                problem = f"{file.path} has another header than when the pipe was built"
                raise store_fault(OSError(f"{problem}; build the pipe again"))
        return memory


def aligned_starts(sizes: Ints) -> Ints:
    """At such borders the system can map a file's cached pages many at a time."""
    return offsets_of(-(-sizes // _HUGE_PAGE) * _HUGE_PAGE)


def sampled(values: Ints) -> Ints:
    """A few, evenly spaced."""
    return values[:: len(values) // _MOST_IN_USE + 1]


def gather(memory: Memory, offsets: Ints, width: int) -> NDArray[np.uint8]:
    if width in (1, 2, 4, 8) and not np.bitwise_or.reduce(offsets) % width:  # twice as fast
        words = np.frombuffer(memory, f"u{width}", len(memory) // width)
        return words.take(offsets >> (width.bit_length() - 1)).view(np.uint8).reshape(-1, width)
    if not _can_unfold(memory, width):
        return np.stack([np.frombuffer(memory, np.uint8, width, at) for at in offsets.tolist()])
    windows: NDArray[Any] = np.ndarray(len(memory) - width + 1, f"V{width}", memory, 0, (1,))
    return windows[offsets].view(np.uint8).reshape(-1, width)


def _can_unfold(memory: Memory, width: int) -> bool:
    """Whether an array can count the bytes of a window at every offset."""
    return len(memory) * width < 2**63


def _address(memory: mmap.mmap) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


def map_file(handle: IO[bytes], size: int) -> mmap.mmap | bytes:
    """The first `size` bytes of an open file. They outlive the handle and the file's name."""
    return place(handle, reserve(size), 0, size) if size else b""


def reserve(size: int) -> mmap.mmap:
    # An anonymous mapping holds the range, and unmaps all of it when it is collected.
    return mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE, mmap.PROT_READ)


def place(handle: IO[bytes], memory: mmap.mmap, start: int, stop: int) -> mmap.mmap:
    address = _address(memory) + start
    flags = mmap.MAP_SHARED | _MAP_FIXED
    if _mmap(address, stop - start, mmap.PROT_READ, flags, handle.fileno(), 0) != address:
        code = ctypes.get_errno()
        reason = f"{os.strerror(code)} while mapping (Linux limits files by vm.max_map_count)"
        raise OSError(code, reason, handle.name)
    return memory
