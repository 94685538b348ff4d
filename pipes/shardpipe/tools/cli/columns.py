"""The stages that `--columns` and `--tokenizer` add. They take rows and batches alike."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from shardpipe.core.block import Block, Columns, Objects
from shardpipe.core.columns import column
from shardpipe.core.errors import each
from shardpipe.core.node import format_call, stage
from shardpipe.core.protocols import Context, RowStage


@stage
class Kept(RowStage):
    names: tuple[str, ...]

    def describe(self) -> str:
        return format_call("columns", *map(repr, self.names))

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        block = blocks[0]
        if isinstance(block, Columns) and block.columns.keys() >= set(self.names):
            return Columns({name: block.columns[name] for name in self.names})
        return Objects(each(self._kept, block.rows()))

    def _kept(self, output: Any) -> Any:
        if isinstance(output, list):
            return list(map(self._kept, output))
        if not isinstance(output, Mapping):
            raise TypeError(f"--columns needs dicts, and this is a {type(output).__name__}")
        return {name: column(output, name) for name in self.names}


class Tokens:
    """Adds "text" to what has "input_ids", and the reverse."""

    __name__ = "--tokenizer"

    def __init__(self, name: str) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise ImportError("--tokenizer needs `pip install tokenizers`") from None
        path = os.path.join(name, "tokenizer.json") if os.path.isdir(name) else name
        local = os.path.exists(name) or name.endswith(".json")
        self._tokenizer = Tokenizer.from_file(path) if local else Tokenizer.from_pretrained(name)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def __call__(self, output: Any) -> Any:
        if isinstance(output, list) and output and isinstance(output[0], Mapping):
            return list(map(self, output))
        row = output if isinstance(output, Mapping) else {"input_ids": output}
        if "input_ids" in row or "text" not in row:
            name = "decoded" if "text" in row else "text"
            return {**row, name: self._decoded(column(row, "input_ids"))}
        return {**row, "input_ids": self._encoded(row["text"])}

    def _decoded(self, ids: Any) -> Any:
        ids = ids.tolist() if isinstance(ids, Tensor | np.ndarray) else ids
        if ids and not isinstance(ids[0], int):
            return list(map(self._decoded, ids))
        return self._tokenizer.decode([id for id in ids if id >= 0], skip_special_tokens=False)

    def _encoded(self, text: Any) -> Any:
        if isinstance(text, list):
            return list(map(self._encoded, text))
        return self._tokenizer.encode(text).ids
