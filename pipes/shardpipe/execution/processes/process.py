"""A process that runs tasks. Data goes over a socket, so nothing is left in shared memory."""

from __future__ import annotations

import fcntl
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

from shardpipe.core import buffers
from shardpipe.core.block import Block, Objects
from shardpipe.core.errors import add_context
from shardpipe.core.node import Node
from shardpipe.core.seeds import seed_generators
from shardpipe.execution.processes import pickling
from shardpipe.execution.task import Failure, Outcome, Task
from shardpipe.plan.directives import Prefetch
from shardpipe.plan.topology import NESTED

_BUFFER_BYTES = 2**22  # or each slice would take dozens of turns between the two processes
_lifelines = WeakSet[Connection]()  # the parent's ends of pipes, whose closing ends a process


def _drop_lifelines() -> None:
    for lifeline in list(_lifelines):
        lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)  # or any fork would keep the processes alive


class Process:
    """Two threads may call `run` at once, so that the next task is there when one ends."""

    def __init__(self, owner: Prefetch, nodes: Sequence[Node]) -> None:
        self._name = f"{owner!r} at {owner.site}"
        self._numbers = {id(node): number for number, node in enumerate(nodes)}
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._socket, theirs = socket.socketpair()
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        context: Any = multiprocessing.get_context(owner.start_method)
        lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        _lifelines.add(self._lifeline)
        args = theirs, lifeline, pickling.Portable(nodes, without_streams=True)
        self._process = context.Process(target=_serve, args=args, daemon=True)
        with theirs, lifeline:
            try:
                self._process.start()
            except Exception as error:
                self._socket.close()
                self._lifeline.close()
                add_context(error, f"while starting a process for {self._name}")
                raise

    def run(self, task: Task, seed: int) -> Outcome:
        try:
            message = pickling.dumps((task, seed), self._numbers)
        except Exception as error:
            add_context(error, f"while sending rows to a process of {self._name}; use threads")
            raise
        try:
            with self._sending:
                _send(self._socket, message)
                self._receiving.acquire()
            try:
                parts = _receive(self._socket)
            finally:
                self._receiving.release()
        except (EOFError, OSError):
            with self._receiving:  # of two threads that wait at once, one learns no exit code
                self._process.join(1)
            raise RuntimeError(
                f"a process of {self._name} ended with code {self._process.exitcode}; "
                "-9 often means that the machine ran out of memory"
            ) from None
        return pickling.loads(parts)  # type: ignore[no-any-return]

    def kill(self) -> None:
        self._process.kill()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._process.join()
        self._process.close()  # a traceback may keep this object for long
        self._socket.close()
        self._lifeline.close()


def _die_with_parent(lifeline: Connection) -> None:
    """The system signals the pipe's closing. On Linux that kills, even inside a call to C."""
    signal.signal(
        signal.SIGIO, signal.SIG_DFL if sys.platform == "linux" else lambda *_: os._exit(1)
    )
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if lifeline.poll():
        os._exit(1)


def _serve(parent: socket.socket, lifeline: Connection, nodes: Any) -> None:
    _die_with_parent(lifeline)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    torch.set_num_threads(1)  # OpenMP hangs after a fork
    NESTED.set(True)
    pickling.NODES[:] = nodes.value if isinstance(nodes, pickling.Portable) else nodes
    with parent, suppress(EOFError, OSError):
        while True:
            task, seed = pickling.loads(_receive(parent))
            seed_generators(seed)  # or all processes would draw the same numbers, in every epoch
            outcome = task.run()
            try:
                message = pickling.dumps(outcome, {})
            except Exception as error:
                good = _sendable_rows(outcome.block)
                stage = "prefetch(), sending rows from a process"
                failure = Failure(error, stage, task.where(len(good)))
                message = pickling.dumps(Outcome(good, 0, failure), {})
            _send(parent, message)


def _sendable_rows(block: Block) -> Block:
    """The rows before the first that does not pickle; none, if the fault does not recur."""
    for row in range(len(block)):
        try:
            pickling.dumps(block.cut(row, row + 1), {})
        except Exception:
            return block.cut(0, row)
    return Objects([])


def _send(peer: socket.socket, parts: list[Any]) -> None:
    peer.sendall(np.array([len(parts), *map(len, parts)], np.int64).data)
    for part in parts:
        peer.sendall(part)


def _receive(peer: socket.socket) -> list[Any]:
    count = int(_read(peer, 8).view(np.int64)[0])
    return [_read(peer, size) for size in _read(peer, 8 * count).view(np.int64).tolist()]


def _read(peer: socket.socket, size: int) -> Any:
    data, filled = buffers.empty((size,), np.uint8), 0
    while filled < size:
        if not (count := peer.recv_into(data.data[filled:], 0, socket.MSG_WAITALL)):
            raise EOFError
        filled += count
    return data
