"""What each stage's outputs look like, found by passing one sample down the plan."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Ragged
from shardpipe.core.node import Node
from shardpipe.core.protocols import Applying, Reading, positions
from shardpipe.core.seeds import kept_generators
from shardpipe.core.transfer import tensors_in
from shardpipe.execution.locate import locate
from shardpipe.execution.task import Given, Outcome, Step
from shardpipe.stages.batch import Batch
from shardpipe.stages.collate import Collate
from shardpipe.stages.combine import Zip
from shardpipe.stages.decode import Decode
from shardpipe.stages.device import Move, Staging
from shardpipe.stages.filter import Filter, Sifted
from shardpipe.stages.rows import Map
from shardpipe.stages.shapes.samples import ShapeStage
from shardpipe.stages.shapes.tiles import source_of
from shardpipe.stages.shapes.windows import Window
from shardpipe.stages.widen import Widen

# These keep nothing, so any sample serves them. A cache would store it.
_STATELESS = Map, ShapeStage, Widen, Collate, Decode, Move, Zip
_SHOWN_COLUMNS = 6


class Preview:
    """Each function of a user's is called once at most. A batch is copies of the one sample."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self._sample = cache(self._made)

    def describe(self, node: Node) -> tuple[str, str]:
        """An output's form and its devices; empty where finding out would take more."""
        if (source := source_of(node, Window)) is not None and source.deferred:
            return "left for a later stage to read", ""
        with kept_generators():
            block = self._sample(node)
        if block is None:
            return "", ""
        devices = {str(tensor.device) for tensor in tensors_in(block)}
        try:
            return _form(block.rows()[0]), ", ".join(sorted(devices or {"cpu"}))
        except NotImplementedError:  # Python scalars of a meta tensor
            return "", "meta"

    def _made(self, node: Node) -> Block | None:
        try:
            outcome = self._run(node)
            if outcome and outcome.failure:
                raise outcome.failure.error
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            self.problems.append(f"{node!r} fails on a sample with {cause}")
            return None
        finally:
            if isinstance(node, Decode | Reading):
                node.finish()
        return outcome.block if outcome and len(outcome.block.rows()) else None

    def _run(self, node: Node) -> Outcome | None:
        if node.info.size == 0:
            return None
        inputs = list(map(self._sample, node.inputs))
        blocks = [block for block in inputs if block is not None]
        if len(blocks) < len(inputs):
            return None
        if isinstance(node, Staging):
            return Outcome(blocks[0])
        if isinstance(node, Filter):
            assert isinstance(blocks[0], Sifted)
            return Outcome(blocks[0].kept)
        if isinstance(node, Batch | Window):
            count = min(node.rows, node.input.info.size or node.rows)
            copies = blocks[0].take(np.zeros(count, np.int64))
            if isinstance(node, Window):
                return Outcome(node.stack(copies, positions(0, 1, 0)))
            return Outcome(Ragged(copies, np.array([0, count])))
        if isinstance(node, _STATELESS):
            keys = torch.zeros(1, dtype=torch.int64, device="cpu")
            tasks = [Given(block, 1) for block in blocks]
            return Step(node, 1, tasks, [None] * len(tasks), positions(0, 1, 0), keys).run()
        if blocks and not isinstance(node, Applying):
            return None if node.traits.streams else Outcome(blocks[0])
        if not node.info.indexed or (blocks and any(map(_runs_user_code, node.walk()))):
            return None
        if isinstance(node, Reading):
            node.prepare()
        return locate(node, positions(0, 1, 0)).run()


def _runs_user_code(node: Node) -> bool:
    return node.traits.calls_user or hasattr(node, "fn")


def _form(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        dtype = str(value.dtype).removeprefix("torch.")
        if isinstance(value, np.ndarray):
            return f"numpy {dtype}{list(value.shape)}"
        plain = value.layout != torch.strided or value.is_contiguous()
        return f"{dtype}{list(value.shape)}" + ("" if plain else f" strides {value.stride()}")
    if isinstance(value, Mapping):
        columns = [f"{name}: {_form(item)}" for name, item in value.items()]
        if len(columns) > _SHOWN_COLUMNS:
            columns[_SHOWN_COLUMNS:] = [f"{len(columns) - _SHOWN_COLUMNS} more"]
        return f"{{{', '.join(columns)}}}"
    if isinstance(value, list | tuple) and value:
        forms = list(map(_form, value[:_SHOWN_COLUMNS]))
        if isinstance(value, list) and len(set(forms)) == 1:
            return f"[{len(value)} x {forms[0]}]"
        inner = ", ".join([*forms, *["..."] * (len(value) > _SHOWN_COLUMNS)])
        return f"[{inner}]" if isinstance(value, list) else f"({inner})"
    return type(value).__name__
