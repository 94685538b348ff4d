"""Exchanging counts among ranks through the default process group's store.

A group of our own would change the names that torch gives the user's later groups, and a collective
on one of the user's could cross the model's.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch.distributed as dist

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1e-4, 0.1  # seconds between looks at the store


class Exchange:
    """All of `peers` must make it, and then call `bounds` equally often."""

    def __init__(self, store: Any, peers: tuple[int, ...]) -> None:
        self._store, self._peers, self._round = store, peers, 0
        self._prefix = self._meet(f"shardpipe/exchange/{hash(peers)}")

    def _meet(self, lobby: str) -> str:
        """Agree on keys that are new, since torchrun keeps its store when it restarts a job.

        The first peer publishes its random name with those that it has heard. Another knows the
        list to be this job's once its own name is there.
        """
        store, own = self._store, secrets.token_hex(6)
        store.append(f"{lobby}/names", f" {own}")

        def all_came() -> bool:
            store.set(f"{lobby}/heard", own + store.get(f"{lobby}/names").decode())
            return int(store.add(f"{lobby}/{own}/came", 0)) == len(self._peers) - 1

        if dist.get_rank() == self._peers[0]:
            self._wait(all_came)
            return f"{lobby}/{own}"
        self._wait(lambda: store.check([f"{lobby}/heard"]))
        self._wait(lambda: own in store.get(f"{lobby}/heard").decode())
        prefix = f"{lobby}/{store.get(f'{lobby}/heard').decode().split()[0]}"
        store.add(f"{prefix}/came", 1)
        return prefix

    def bounds(self, count: int) -> tuple[int, int]:
        """The least and the most of the peers' counts. The last to come works them out."""
        store, self._round = self._store, self._round + 1
        counts, came, result = self._keys(self._round)
        store.append(counts, f" {count}")
        if store.add(came, 1) == len(self._peers):
            values = list(map(int, store.get(counts).split()))
            for key in self._keys(self._round - 1):  # every peer has left that round
                store.delete_key(key)
            store.set(result, f"{min(values)} {max(values)}")
        self._wait(lambda: store.check([result]))
        least, most = map(int, store.get(result).split())
        return least, most

    def _keys(self, round: int) -> list[str]:
        return [f"{self._prefix}/{round}/{name}" for name in ("counts", "came", "result")]

    def _wait(self, done: Callable[[], bool]) -> None:
        """The store's own `wait` would hold its lock against other threads, and ignore Ctrl-C."""
        start = time.monotonic()
        while not done():
            if (waited := time.monotonic() - start) > self._store.timeout.total_seconds():
                raise TimeoutError(
                    f"waited {waited:.0f} s for the other {len(self._peers) - 1} ranks to say "
                    "where their streams end. All must iterate the pipe together; if they do "
                    'not, use uneven="allow"'
                )
            time.sleep(min(max(waited / 8, _SHORTEST_PAUSE), _LONGEST_PAUSE))


@cache
def exchange_among(world: Any, peers: tuple[int, ...]) -> Exchange:
    return Exchange(world.get_group_store(), peers)
