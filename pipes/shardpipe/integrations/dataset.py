"""A map-style view of a pipe, for trainers that sample and shard by themselves."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeGuard, TypeVar
from weakref import ref

import torch
from torch.utils.data import Dataset, get_worker_info

from shardpipe.core.errors import integer
from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node
from shardpipe.core.protocols import Positions
from shardpipe.core.transfer import deliver
from shardpipe.execution.processes.pickling import Portable
from shardpipe.execution.ranks.simulate import simulate_rank
from shardpipe.execution.run import fetch, prepare
from shardpipe.index.hashing import combine
from shardpipe.integrations.callers import find_fetcher, samplers_epoch
from shardpipe.integrations.lightning import Opening, find_opening
from shardpipe.plan.bind import Binding
from shardpipe.plan.sharding import WHOLE, ShardSpec
from shardpipe.stages.memory_cache import MemoryCache
from shardpipe.stages.rows import KeyedMap
from shardpipe.state.epochs import EpochTracker
from shardpipe.state.format import ResumePoint

T = TypeVar("T", covariant=True)


class _Passes(EpochTracker):
    """Counts the passes of DataLoaders over a map-style dataset."""

    @staticmethod
    def find_worker() -> ShardSpec | None:
        return ShardSpec(info.num_workers, info.id) if (info := get_worker_info()) else None


class View(Dataset[T]):
    """All ranks' outputs in one epoch, which `set_epoch` or else its sampler's changes.

    Until it hears of one, each pass of a DataLoader has new random draws. The order stays, since
    a `Subset` or another rank may count on which row an index has.
    """

    def __init__(
        self,
        plan: Node,
        epoch: int | torch.Tensor,
        passes: _Passes | None = None,
        opening: Opening | None = None,
    ) -> None:
        # The epoch, and whether it has heard of one. Persistent workers see them change.
        epoch = torch.tensor([epoch, 0], device="cpu") if isinstance(epoch, int) else epoch
        self._source, self._epoch = plan, epoch.share_memory_()
        self._plan = self._drawing = Binding(plan, simulate_rank(WHOLE), None).plan
        self._passes, self._opening = passes or _Passes(ResumePoint()), opening
        self._random = any(map(_draws, plan.walk()))
        self._fetcher: Callable[[], Any] = lambda: None
        self._prepared: tuple[int, Node] | None = None  # by which process
        self._first: int | None = int(epoch[0])  # None once it has been told an epoch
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
        return View, (Portable(self._source), self._epoch, self._passes, find_opening())

    def __deepcopy__(self, memo: dict[int, Any]) -> View[T]:
        return View(self._source, self._epoch.clone())

    def __len__(self) -> int:
        # On several ranks, trainers tell the epoch to the sampler alone.
        if self._first is not None and (epoch := samplers_epoch()) is not None:
            self._hear(max(epoch, self._first))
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
        epoch, heard = self._epoch.tolist()
        plan = self._plan if heard or not self._random else self._follow_passes()
        if self._prepared != (os.getpid(), plan):
            prepare(plan)
            self._prepared = os.getpid(), plan
        positions = torch.tensor(
            [index % size for index in numbers], dtype=torch.int64, device="cpu"
        )
        block = fetch(plan, Positions(positions, epoch))
        return list(deliver((row for row in block.rows()), self._plan))

    def _follow_passes(self) -> Node:
        """The plan with the draws of the latest pass."""
        if (fetcher := find_fetcher()) and fetcher is not self._fetcher():
            if opening := self._opening or find_opening():
                self._passes.begin_at(opening.epoch)
            self._fetcher, number = ref(fetcher), self._passes.take(self._passes.open()).epoch
            self._drawing = _reseed(self._plan, number) if number else self._plan
        return self._drawing

    def set_epoch(self, epoch: int) -> None:
        self._hear(integer(epoch, "set_epoch(epoch)", 0))
        self._first = None

    def _hear(self, epoch: int) -> None:
        self._epoch[0], self._epoch[1] = epoch, True


def _draws(node: Node) -> TypeGuard[KeyedMap]:
    return isinstance(node, KeyedMap) and node.traits.random


def _reseed(node: Node, number: int) -> Node:
    if not isinstance(node, MemoryCache):  # whose input always runs as in epoch 0
        node = node.on(*(_reseed(source, number) for source in node.inputs))
    return replace(node, seed=combine(node.seed, number)) if _draws(node) else node
