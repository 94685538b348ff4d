"""Measuring when the GIL is held, by how late a thread wakes from short sleeps."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from shardpipe.execution.threads import Threads

_SLEEP, _CALIBRATIONS = 1e-4, 9  # seconds, and how often


def _time_sleep() -> tuple[float, float]:
    start = time.perf_counter()
    time.sleep(_SLEEP)
    return start, time.perf_counter()


@contextmanager
def probing_gil() -> Iterator[Callable[[Any], Any]]:
    """A function to call afterwards: about how long the GIL was held, up to each of some times."""
    sleeps = [_time_sleep() for _ in range(_CALIBRATIONS)]
    usual = np.median(np.diff(sleeps))

    def probe() -> None:
        while not threads.closed.is_set():
            sleeps.append(_time_sleep())

    def held_until(times: Any) -> Any:
        stops = np.array(sleeps)[:, 1]
        # A sleep that ends late found the GIL taken, as it most likely was all along.
        lengths = np.diff(stops, prepend=stops[0])
        return np.interp(times, stops, (lengths * (lengths > 2 * usual)).cumsum())

    with Threads(1) as threads:
        threads.submit(probe)
        yield held_until
