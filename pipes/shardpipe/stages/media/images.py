"""The stage of an `ImageTransform`, which takes over the work of the stages just before it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints, Objects, Ragged, join
from shardpipe.core.errors import Interrupted
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, stage
from shardpipe.core.protocols import Batching, Context
from shardpipe.core.transfer import send_all
from shardpipe.core.transform import Transform
from shardpipe.execution.cores import ThreadPool
from shardpipe.index.hashing import extend
from shardpipe.stages.apply import Apply
from shardpipe.stages.decode import Decode
from shardpipe.stages.shapes.samples import ROW, picked, regular
from shardpipe.vision.base import Column, ImageTransform, edit_columns

_LEAST_THREADED = 2**14  # bytes; a smaller image takes less time than passing the GIL on


@stage
class ApplyToImages(Apply):
    """After `collate` it still works on each sample, with a seed that comes from its batch's."""

    fn: ImageTransform

    def __post_init__(self) -> None:
        if isinstance(self.input, Batching):
            raise TypeError(f"{self!r} cannot take lists; put it before batch() or after collate()")
        if len(self.outputs) != len(self.selection.inputs):
            raise ValueError(f"{self!r} needs one output_col for each input_col")

    @cached_property
    def fuses_input(self) -> bool:
        before, names = self.input, self.selection.inputs
        if self.target or self.forked or before.forked:
            return False
        if isinstance(before, Decode):
            # A column that goes on beside its result must be decoded whole.
            return names == self.outputs and before.layout == "hwc" and not self.info.batch_axes
        return (
            isinstance(before, ApplyToImages)
            and not (before.fn.gives_planes or before.target)
            and before.outputs == names == self.outputs
        )

    @cached_property
    def _pool(self) -> ThreadPool:
        return ThreadPool(None)

    def finish(self) -> None:
        self._pool.close()

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        nodes: list[Any] = [self]
        for _ in range(context.fused):
            nodes.insert(0, nodes[0].input)
        try:
            return self._run(nodes, blocks[0], context.keys)
        except Exception:
            if len(blocks[0]) > 1 or not context.fused:
                raise  # the runner tries fewer rows
        # The stages run apart on the bad row, so that the error names the right one.
        block = blocks[0]
        for depth, node in zip(range(context.fused, -1, -1), nodes, strict=True):
            try:
                if isinstance(node, Decode):
                    block = node.decode(block)
                else:
                    block = self._run([node], block, context.keys)
            except Exception as error:
                raise Interrupted(Objects([]), error, depth) from None
        return block

    def _run(self, nodes: Sequence[Node], block: Block, keys: Tensor) -> Block:
        stages = [node for node in nodes if isinstance(node, ApplyToImages)]
        names, pool = stages[0].selection.inputs or (ROW,), self._pool
        if isinstance(nodes[0], Decode):
            block, pool = nodes[0].decode(block, deferred=names), nodes[0].pool
        columns = [_to_column(picked(block, name)) for name in names]
        columns = send_all(columns, self.target) if self.target else columns
        chain, seeds = [own.fn for own in stages], [own.seeds(keys) for own in stages]
        small = pool is self._pool and block.nbytes() < _LEAST_THREADED * len(block)

        def edit(columns: Sequence[Column], seeds: Sequence[Ints]) -> list[Block]:
            made = edit_columns(chain, columns, seeds, map if small else pool.map)
            return [Dense(own) if isinstance(own, Tensor) else Objects(list(own)) for own in made]

        def edit_batch(row: int) -> Block:
            samples = np.arange(len(columns[0][row]))
            drawn = [extend(int(own[row]), samples) for own in seeds]
            made, offsets = edit([own[row] for own in columns], drawn), np.array([0, len(samples)])
            return _tuples([Ragged(own, offsets, isinstance(own, Dense)) for own in made])

        if self.info.batch_axes:
            results = join(list(map(edit_batch, range(len(block)))))
        else:
            results = _tuples(edit(columns, seeds))
        return stages[0].write(block, results if self.outputs else picked(results, 0))


def _tuples(columns: Sequence[Block]) -> Block:
    return Columns(dict(enumerate(columns)), tuple)


def _to_column(block: Block) -> Column:
    return own.tensor if isinstance(own := regular(block), Dense) else own.rows()


def choose_stage(transform: Transform) -> type[Apply]:
    plain = type(transform).__call__ is ImageTransform.__call__  # a subclass may have its own
    return ApplyToImages if plain else Apply
