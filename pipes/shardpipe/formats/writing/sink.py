"""What each format implements."""

from __future__ import annotations

import dataclasses
import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any, BinaryIO, ClassVar

from torch import Tensor

from shardpipe.core import columns
from shardpipe.core.block import Block, Columns, Objects

VALUE = "value"  # the column of outputs that are no dicts or tuples


class Sink(ABC):
    """Writes one file. Its options are the keyword-only arguments of `__init__`."""

    compressible: ClassVar[bool] = False  # it only appends, so a compressor can stand between
    companions: ClassVar[tuple[str, ...]] = ()  # the suffixes of more files, whose handles follow

    def __init__(self, handle: BinaryIO) -> None:
        self.handle = handle

    @abstractmethod
    def encode(self, block: Block) -> Any:
        """What `put` takes, or an error. To find a bad row, it is called again on the first few."""

    def put(self, encoded: Any) -> None:
        self.handle.write(encoded)

    def finish(self) -> None:  # noqa: B027
        """Complete the file."""

    def close(self) -> None:  # noqa: B027
        """Let go of the handle, whether or not the file is complete."""

    def adopt(self, known: bytes) -> None:  # noqa: B027
        """Begin with the columns that other parts of the data set have."""

    def agree(self, known: bytes) -> bytes:
        """The columns of this finished part and of the others, or an error if they conflict."""
        return known


def named(row: Any) -> Mapping[Any, Any]:
    """An output as named cells."""
    if isinstance(row, tuple):
        return dict(zip(getattr(row, "_fields", map(str, range(len(row)))), row, strict=True))
    return row if isinstance(row, Mapping) else {VALUE: row}


def simplify(value: Any, format: str) -> Any:
    """The built-in object that a value of another class stands for."""
    if isinstance(value, Tensor) and value.is_nested:
        return list(value.unbind())
    if isinstance(value, Mapping) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return dict(named(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, str | os.PathLike):
        return str.__str__(os.fsdecode(value))
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(memoryview(value))
    kind: Any
    for kind in int, float, list, tuple:
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"{format} cannot hold a {type(value).__name__}; convert it with map()")


def chosen(block: Block, column: Hashable) -> Block:
    if column is None:
        return block
    if isinstance(block, Columns) and column in block.columns:
        return block.columns[column]
    return Objects([columns.column(row, column) for row in block.rows()])
