"""Saying what a pass is waiting for, in a warning or when a loader's timeout is over."""

from __future__ import annotations

import logging
import os
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TypeVar

from shardpipe.core.chunk import Chunk
from shardpipe.core.faults import Waited
from shardpipe.core.node import Node, stage
from shardpipe.execution import threads
from shardpipe.execution.task import Pending, Step
from shardpipe.plan.directives import Prefetch

T = TypeVar("T")
WARN_SECONDS = 60
_MOST_NAMED = 3
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_LIBRARIES = *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<frozen"


@stage
class TimedPrefetch(Prefetch):
    """A loader's processes, for which the consumer waits `timeout` seconds at most."""

    timeout: float


def awaited(timeout: float | None, future: Future[T]) -> T:
    if timeout and not wait([future], timeout).done:
        waits = _waits(threading.get_ident())
        raise RuntimeError(f"the loader timed out after {timeout} seconds, waiting for {waits}")
    return future.result()


def watched(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Warn when the next chunk is a minute late, and whenever the wait has doubled."""
    asked: tuple[float, int] | None = None  # when, and by which thread
    over, pid = threading.Event(), os.getpid()

    def watch() -> None:
        last, patience = None, WARN_SECONDS
        while not over.wait(WARN_SECONDS / 20):
            if (ask := asked) is not last:
                last, patience = ask, WARN_SECONDS
            if ask and (seconds := time.monotonic() - ask[0]) >= patience:
                message = "no output for %d seconds, waiting for %s"
                logging.getLogger("shardpipe").warning(message, seconds, _waits(ask[1]))
                patience *= 2

    (watcher := threading.Thread(target=watch, name="shardpipe-watch", daemon=True)).start()
    try:
        asked = time.monotonic(), threading.get_ident()
        for chunk in chunks:
            asked = None
            yield chunk
            del chunk  # as in `StreamRunner`
            asked = time.monotonic(), threading.get_ident()
    finally:
        if os.getpid() == pid and not sys.is_finalizing():
            over.set()
            if threading.current_thread() is not watcher:  # where the collector may run this
                watcher.join(1)


def _waits(consumer: int) -> str:
    idents = [consumer, *(thread.ident for thread in threads.busy())]
    places = list(dict.fromkeys(filter(None, map(_place, idents))))
    return "; ".join(places[:_MOST_NAMED]) or "its threads"


def _place(ident: int | None) -> str:
    """The innermost stage, file and line of the user's on a thread's stack."""
    found: dict[str, str] = {}
    top = sys._current_frames().get(ident or 0)
    for frame, line in traceback.walk_stack(top) if top else ():
        if frame.f_code is watched.__code__ or "stage" in found:
            break
        if (path := frame.f_code.co_filename).startswith(_PACKAGE):
            match frame.f_locals.get("self"):
                case Waited() as file:
                    found.setdefault("file", f"reading {file.path}")
                case Pending(task=Step(node=node)) | Step(node=node) | (Node() as node):
                    found["stage"] = f"{node!r} at {node.site}"
        elif not path.startswith(_LIBRARIES):
            found.setdefault("line", f"running {path}:{line}")
    return ", ".join(reversed(found.values()))
