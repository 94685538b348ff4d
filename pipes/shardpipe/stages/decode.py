"""`decode`: finding the bytes in a row that have a known type, and decoding them on threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from shardpipe.core.block import Block, Columns, Dense, Mixed, Objects, Ragged
from shardpipe.core.errors import add_context, integer
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Node, format_call, stage
from shardpipe.core.nullable import Nullable
from shardpipe.core.protocols import Context, RowStage
from shardpipe.execution.cores import ThreadPool
from shardpipe.formats.memory import block_of
from shardpipe.media import decoders as media

_MOST_SHARED = 2**30  # bytes in one buffer of images
_SLICE_BYTES, _SLICE_ROWS = 2**25, 2**11
_LEAST_THREADED = 48 * 48  # pixels; a smaller JPEG takes less time than passing the GIL on
_STRUCT = {"bytes", "path"}  # a Hugging Face image


@stage
class Decode(RowStage):
    mode: str | None
    threads: int | None = field(metadata=INCIDENTAL)

    releases_gil = True

    def describe(self) -> str:
        return format_call("decode", repr(self.mode), threads=self.threads)

    @cached_property
    def _threads(self) -> ThreadPool:
        return ThreadPool(self.threads)

    @property
    def slice_bytes(self) -> int:
        # The threads meet after each slice, and wait while the next is read.
        return _SLICE_BYTES if self._threads.threads > 1 else 0

    def weight(self, block: Block) -> int:
        """Stacked images count for half, as their memory is reused. Small rows need no long run."""
        if not (most := self.slice_bytes):
            return block.weight()
        parts = block.columns.values() if isinstance(block, Columns) else [block]
        stacked = sum(part.nbytes() for part in parts if isinstance(part, Dense))
        return max(block.weight() - stacked // 2, len(block) * most // _SLICE_ROWS)

    def finish(self) -> None:
        self._threads.close()

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return self._block(blocks[0], "")

    def _block(self, block: Block, name: Any) -> Block:
        """Columns that hold no bytes stay as they are, and so keep their dtypes."""
        if isinstance(block, Dense):
            return block
        if isinstance(block, Ragged):
            return replace(block, values=self._block(block.values, name))
        if isinstance(block, Mixed):
            return Mixed([self._block(part, name) for part in block.parts], block.which)
        if isinstance(block, Nullable) and block.valid.any():
            present = self._block(block.values.take(np.flatnonzero(block.valid)), name)
            return Nullable(present.take((block.valid.cumsum() - 1).clip(0)), block.valid)
        if isinstance(block, Nullable):
            return block
        if not isinstance(block, Columns) or block.columns.keys() == _STRUCT:
            return self._column(block.rows(), [name] * len(block))
        paths = block.columns.get("path")
        columns = {
            key: self._column(part.rows(), paths.rows())
            if key == "data" and paths and isinstance(part, Objects)
            else self._block(part, key)
            for key, part in block.columns.items()
        }
        return Columns(columns, block.kind)

    def _column(self, values: list[Any], names: list[Any]) -> Block:
        types = set(map(type, values))
        if not any(issubclass(kind, bytes | dict | list | tuple) for kind in types):
            return Objects(values)
        if all(issubclass(kind, bytes) for kind in types):
            extension, packed = media.split_extension(names[0])
            # Where the one name settles it, no value need be looked at.
            alike = types == {bytes} and not packed and names.count(names[0]) == len(names)
            if alike and extension in media.PARSERS:
                with suppress(Exception):  # it will come again, with its place
                    return Objects(list(map(media.PARSERS[extension], values)))
            named = alike and extension in media.IMAGE_EXTENSIONS
            images = [True] if named else list(map(_is_image, values, names))
            if all(images) and len(values) > 1:
                return self._images(values)
            if not any(images):  # threads would only take turns
                return Objects(list(map(self._value, values, names)))
        rows = range(len(values))
        return Objects(self._threads.map(lambda i: self._value(values[i], names[i]), rows))

    def _images(self, values: list[bytes]) -> Block:
        """JPEGs of one size go straight into one tensor, which `collate` then need not copy."""
        shape, *others = {media.jpeg_shape(v, self.mode) for v in values[:: len(values) // 3 + 1]}
        if others or not shape or len(values) * math.prod(shape) > _MOST_SHARED:
            images = self._threads.map(partial(media.decode_image, mode=self.mode), values)
            return Objects(list(map(torch.from_numpy if self.mode else _tensors, images)))
        stack = media.Stack(values, shape, self.mode)
        each = self._threads.map if shape[0] * shape[1] >= _LEAST_THREADED else map
        odd = list(each(stack.fill, range(len(values))))
        if all(image is None for image in odd):
            return Dense(torch.from_numpy(stack.pixels))
        return Objects([_tensors(stack.pixels[i] if x is None else x) for i, x in enumerate(odd)])

    def _value(self, value: Any, name: Any) -> Any:
        if isinstance(value, bytes):
            try:
                return self._bytes(value, name)
            except Exception as error:
                add_context(error, f"while decoding {name or 'the row'!r}")
                raise
        if type(value) in (list, tuple):
            return type(value)(self._value(item, name) for item in value)
        if not isinstance(value, dict):
            return value
        path = value.get("path")
        if value.keys() != _STRUCT:
            return {
                key: self._value(item, path if key == "data" and "path" in value else key)
                for key, item in value.items()
            }
        data = value["bytes"]
        if data is None and media.split_extension(path)[0] in media.IMAGE_EXTENSIONS:
            raise ValueError(f"{name!r} holds only the path {path!r}; read that file with map()")
        if isinstance(data, bytes) and media.IMAGE_MAGIC.match(data):
            data = media.ImageFile(data)  # its path is often None
        result = self._value(data, path or name)
        return value if result is data else result

    def _bytes(self, data: bytes, name: Any) -> Any:
        extension, packed = media.split_extension(name)
        if packed and (extension in media.DECODERS or extension in media.IMAGE_EXTENSIONS):
            data = media.gunzip(data)
        elif packed or not (extension in media.DECODERS or _is_image(data, name)):
            return data
        if extension not in media.DECODERS or isinstance(data, media.ImageFile):
            return _tensors(media.decode_image(data, self.mode))
        value = media.DECODERS[extension](data)
        if extension == "npz" and isinstance(value, dict):
            return {key: _tensors(array) for key, array in value.items()}
        return _tensors(value)


def _tensors(value: Any) -> Any:
    return block_of(value[None]).rows()[0] if isinstance(value, np.ndarray) else value


def _is_image(data: bytes, name: Any) -> bool:
    extension, packed = media.split_extension(name)
    if packed or isinstance(data, media.ImageFile) or extension in media.IMAGE_EXTENSIONS:
        return not packed
    # Such as `image/encoded`. Neither sign is enough alone: a hash may start like a JPEG.
    hinted = name == "" or (isinstance(name, str) and ("image" in name or "img" in name))
    return hinted and extension not in media.DECODERS and bool(media.IMAGE_MAGIC.match(data))


def decoded(node: Node, mode: str | None, threads: int | None) -> Node:
    if mode is not None and (not isinstance(mode, str) or mode not in media.MODES):
        raise ValueError(f"decode(mode) must be one of {[*media.MODES, None]}, got {mode!r}")
    return Decode(
        (node,), mode, threads if threads is None else integer(threads, "decode(threads)", 0)
    )
