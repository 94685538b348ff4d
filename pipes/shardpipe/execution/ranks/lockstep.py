"""Equal steps for streams, whose ranks must ask each other how much they have left."""

from __future__ import annotations

import logging
from collections.abc import Iterator

import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardpipe.core.chunk import Chunk, ChunkReader
from shardpipe.execution.ranks.exchange import exchange_among
from shardpipe.plan.bind import Lockstep
from shardpipe.plan.filler import Filler, NoRowsError

_FAILED = -1


class Evener:
    def __init__(self, lockstep: Lockstep) -> None:
        """Raises unless the other ranks can be reached."""
        self.filter, self.ranks = lockstep
        if self.ranks == 1:
            return
        if get_worker_info():
            cause = (
                "a DataLoader's worker has none; use prefetch(processes=...) in place of workers"
            )
        elif not (dist.is_available() and dist.is_initialized()):
            cause = "there is none; call torch.distributed.init_process_group first"
        elif not self.filter.peers and dist.get_world_size() != self.ranks:
            cause = f"it has {dist.get_world_size()} ranks and not {self.ranks}; pass mesh="
        else:
            return
        raise RuntimeError(
            f'uneven="{self.filter.uneven}" at {self.filter.site} needs the process group to even '
            f'a stream, and {cause}, or use uneven="allow"'
        )

    def run(self, chunks: Iterator[Chunk], filler: Filler | None) -> Iterator[Chunk]:
        """End with the first rank or, with a `filler`, the last.

        The ranks agree on as many steps as they have in hand, so most steps cost no message.
        """
        reader, agreed, delivered = ChunkReader(chunks), 0, 0
        while True:
            try:
                ready = reader.ready()
            except Exception as error:
                alike = not agreed and self._exchange(_FAILED)[1] == _FAILED
                if alike and isinstance(error, NoRowsError):
                    return
                raise
            if not agreed:
                real = max(filler.real[0] - delivered, 0) if filler and filler.real else ready
                least, most = self._exchange(min(ready, real))
                if least == _FAILED:
                    raise RuntimeError("another rank's pipe has failed; its own error says why")
                agreed = most if filler else least
            if not ready or not agreed:
                if ready and not filler:
                    message = 'uneven="drop": another rank has ended after %d steps'
                    logging.getLogger("shardpipe").info(message, delivered)
                return
            count = min(agreed, ready)
            yield reader.take(count)
            agreed, delivered = agreed - count, delivered + count

    def _exchange(self, count: int) -> tuple[int, int]:
        """The least and the most of the ranks' counts."""
        if self.ranks == 1:
            return count, count
        peers = self.filter.peers or tuple(range(self.ranks))
        return exchange_among(dist.group.WORLD, peers).bounds(count)
