"""Stages that call a function on each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from shardpipe.core.block import Block
from shardpipe.core.columns import Selection
from shardpipe.core.errors import name_of
from shardpipe.core.info import PlanInfo
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import MAP, format_call, stage
from shardpipe.core.protocols import Context, RowStage
from shardpipe.core.seeds import kept_generators, seed_generators
from shardpipe.index.hashing import combine


@stage
class Map(RowStage):
    """`name` is the method that made it: several are a map, or begin with one."""

    name: str
    fn: Callable[..., Any]
    selection: Selection = Selection()

    traits = MAP.but(cost="python")

    def describe(self) -> str:
        return format_call(self.name, name_of(self.fn), *map(repr, self.selection.inputs))

    def derive(self, info: PlanInfo) -> PlanInfo:
        collates = self.name == "collate" or self.fn is default_collate
        return info._replace(batch_axes=info.batch_axes + 1) if collates else info

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return self.selection.mapped(self.fn, blocks[0])


@stage
class KeyedMap(Map):
    """It has a seed for each row."""

    seed: int = 0

    traits = MAP.but(cost="python", random=True)

    @cached_property
    def key(self) -> int | None:
        return self._salt

    @cached_property
    def _salt(self) -> int:
        # Two in a row must differ even if their seeds do not.
        earlier = [n for n in self.input.walk() if isinstance(n, KeyedMap) and n.traits.random]
        return combine(self.seed, len(earlier))

    def _seeds(self, context: Context) -> list[int]:
        return context.keys.cpu().numpy().view(np.uint64).tolist()  # type: ignore[no-any-return]


@stage
class RandomMap(KeyedMap):
    """Calls `fn(row, rng)`, or `fn(*columns, rng)`."""

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        def call(*args: Any) -> Any:
            return self.fn(*args[:-1], np.random.Generator(np.random.PCG64(args[-1])))

        return self.selection.mapped(call, blocks[0], self._seeds(context))


@stage
class SeededMap(KeyedMap):
    """Seeds the global generators for each row, so it must never run beside other threads."""

    thread_safe = False

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        def call(*args: Any) -> Any:
            seed_generators(args[-1])
            return self.fn(*args[:-1])

        with kept_generators():
            return self.selection.mapped(call, blocks[0], self._seeds(context))
