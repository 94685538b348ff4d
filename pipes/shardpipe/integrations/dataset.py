"""A map-style view of a pipe, for trainers that sample and shard by themselves."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.data import Dataset

from shardpipe.core.errors import integer
from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node
from shardpipe.core.protocols import Positions
from shardpipe.core.transfer import deliver
from shardpipe.execution.processes.pickling import Portable
from shardpipe.execution.ranks.simulate import simulate_rank
from shardpipe.execution.run import fetch, prepare
from shardpipe.integrations.callers import samplers_epoch
from shardpipe.plan.bind import Binding
from shardpipe.plan.sharding import WHOLE

if TYPE_CHECKING:
    from shardpipe.pipe import Pipe

T = TypeVar("T", covariant=True)


class View(Dataset[T]):
    """All ranks' outputs in one epoch, which `set_epoch` or else its sampler's changes."""

    def __init__(self, plan: Node, epoch: torch.Tensor) -> None:
        self._source, self._epoch = plan, epoch.share_memory_()  # persistent workers see it change
        self._plan = Binding(plan, simulate_rank(WHOLE), None).plan
        self._prepared_by: int | None = None
        self._first: int | None = int(epoch)  # None once it has been told an epoch
        if not self._plan.info.indexed or self._plan.info.size in (None, ENDLESS):
            raise TypeError(
                "as_dataset() needs an indexed pipe with an end; cache() makes a streamed one "
                "indexed, and header(n) ends an endless one"
            )
        if self._plan.info.ranks > 1:
            raise ValueError(
                f"as_dataset() is for samplers that split the rows themselves, and this pipe is "
                f"already one of {self._plan.info.ranks} shards; leave out its sharding_filter"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (Portable(self._source), self._epoch)

    def __deepcopy__(self, memo: dict[int, Any]) -> View[T]:
        return View(self._source, self._epoch.clone())

    def __len__(self) -> int:
        # On several ranks, trainers tell the epoch to the sampler alone.
        if self._first is not None and (epoch := samplers_epoch()) is not None:
            self._epoch.fill_(max(epoch, self._first))
        return self._plan.info.size or 0

    def __getitem__(self, index: int) -> T:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[T]:
        """A DataLoader asks for a whole batch through this, which takes one gather."""
        size = self._plan.info.size or 0
        numbers = [integer(index, "a dataset's index") for index in indices]
        for index in numbers:
            if not -size <= index < size:
                raise IndexError(f"index {index} is outside a dataset of {size}")
        if self._prepared_by != os.getpid():
            prepare(self._plan)
            self._prepared_by = os.getpid()
        positions = torch.tensor(
            [index % size for index in numbers], dtype=torch.int64, device="cpu"
        )
        block = fetch(self._plan, Positions(positions, int(self._epoch)))
        return list(deliver((row for row in block.rows()), self._plan))

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(integer(epoch, "set_epoch(epoch)", 0))
        self._first = None


def as_dataset(pipe: Pipe[T]) -> View[T]:
    return View(pipe._node, torch.tensor(pipe._session.epochs.peek().epoch, device="cpu"))
