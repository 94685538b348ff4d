"""Running many scans, on threads and divided among the ranks of a job.

Ranks meet in the job's key-value store, with no collective and no process group of our own. A file
goes to the rank that asks first, so nobody waits for a rank that does not load this data.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardpipe.execution.cores import COMPUTE, IO
from shardpipe.execution.threads import Threads, pause
from shardpipe.storage.files import File

PATIENCE = 60  # seconds without a sign of life, after which another rank's file is scanned here
_QUIET_SECONDS = 2
_SHOWN_BYTES = 2**23
_VALUE_BYTES = 2**22  # torch's store refuses values of over 8 MiB
_MOST_SHARED = 2**31  # bytes, which stay in the memory of the store's host


def scan_all(files: Sequence[File], attempt: Callable[[File, bool], bool]) -> None:
    """`attempt(file, wait)` says whether the file is done. It may pass only without `wait`."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # or a thread would outlive the bar

    def run(wait: bool, file: File) -> bool:
        reached = 0

        def watch(offset: int) -> None:
            nonlocal reached
            pause()  # so that an error or Ctrl-C waits for no long scan
            if offset - reached >= min(_SHOWN_BYTES, file.size - reached):
                with counting:
                    bar.update(offset - reached)
                reached = offset

        if done := attempt(replace(file, watch=watch), wait):
            watch(file.size)
        return done

    total, counting = sum(file.size for file in files), threading.Lock()
    with (
        Bar(None, "Indexing", total, unit="B", unit_scale=True, delay=_QUIET_SECONDS) as bar,
        Threads(IO if any(file.remote for file in files) else COMPUTE) as pool,
    ):
        # Passing over the files that others are at shares the work between ranks.
        for wait in False, True:
            done = list(pool.map(partial(run, wait), files))
            files = [file for file, own in zip(files, done, strict=True) if not own]


@cache
def _launchers_store(pid: int) -> Any:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.TCPStore(address, port, timeout=timedelta(seconds=PATIENCE))  # type: ignore[attr-defined]


def _job_store() -> Any:
    """The default group's, or else torchrun's. A worker must not use its parent's connection."""
    if not dist.is_available() or get_worker_info():
        return None
    if dist.is_initialized():
        return dist.group.WORLD.get_group_store() if dist.get_world_size() > 1 else None  # type: ignore[union-attr]
    launched = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    with suppress(dist.DistError):
        return (
            _launchers_store(os.getpid()) if launched and os.environ["WORLD_SIZE"] != "1" else None
        )
    return None


class Peers:
    """The job's other ranks. They only save work: whatever they fail to give is made here."""

    def __init__(self, wanted: bool = True) -> None:
        self._store: Any = _job_store() if wanted else None
        # torchrun keeps its store when it restarts a job.
        self._prefix = f"shardpipe/scans/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"

    @property
    def present(self) -> bool:
        return self._store is not None

    def obtain(
        self, key: str, file: File, make: Callable[[File], bytes], wait: bool
    ) -> bytes | None:
        """`make(file)`, from whichever rank began first. None if that would need a `wait`."""
        key, store = f"{self._prefix}/{key}", self._store
        if not self.present:
            return make(file)
        with suppress(dist.DistError):  # the store's host may have finished
            if store.add(f"{key}/taken", 1) == 1:
                return self._give(key, file, make)
            if not wait:
                return None
            if count := self._await(key):
                return b"".join(store.get(f"{key}/{part}") for part in range(count))
        return make(file)

    def _give(self, key: str, file: File, make: Callable[[File], bytes]) -> bytes:
        store, data, signed = self._store, b"", time.monotonic()

        def watch(offset: int) -> None:
            nonlocal signed
            if file.watch:
                file.watch(offset)
            if time.monotonic() - signed > PATIENCE / 4:
                signed = time.monotonic()
                store.add(f"{key}/alive", 1)

        try:
            return (data := make(replace(file, watch=watch)))
        finally:  # after a failure each rank scans, and so has the error itself
            with suppress(dist.DistError):
                fits = store.add(f"{self._prefix}/bytes", len(data)) <= _MOST_SHARED
                starts = range(0, len(data) * fits, _VALUE_BYTES)
                for part, start in enumerate(starts):
                    store.set(f"{key}/{part}", data[start : start + _VALUE_BYTES])
                store.set(f"{key}/parts", str(len(starts)))

    def _await(self, key: str) -> int:
        """The number of values that hold the result, or 0 if there will be none."""
        signs, since = 0, time.monotonic()
        while not self._store.check([f"{key}/parts"]):
            if (now := self._store.add(f"{key}/alive", 0)) != signs:
                signs, since = now, time.monotonic()
            if (waited := time.monotonic() - since) > PATIENCE:
                return 0
            pause(min(max(waited / 8, 0.005), 1))
        return int(self._store.get(f"{key}/parts"))
