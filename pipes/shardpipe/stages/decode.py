"""`decode`: finding the bytes in a row that have a known type, and decoding them on threads."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from shardpipe.core import buffers
from shardpipe.core.block import Block, Columns, Dense, Mixed, Objects, Ragged
from shardpipe.core.blocks.nullable import Nullable
from shardpipe.core.columns import column_names
from shardpipe.core.errors import add_context, integer
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Node, format_call, stage
from shardpipe.core.protocols import Context, RowStage
from shardpipe.execution.cores import ThreadPool
from shardpipe.formats.memory import block_of
from shardpipe.media import decoders as media
from shardpipe.media.images import MODES, ImageDecoder, Jpeg
from shardpipe.stages.shapes.samples import ROW, picked, written

_MOST_SHARED = 2**30  # bytes in one buffer of images
_SLICE_BYTES, _SLICE_ROWS = 2**24, 2**11
_LEAST_THREADED = 48 * 48  # pixels; a smaller JPEG takes less time than passing the GIL on
_STRUCT = {"bytes", "path"}  # a Hugging Face image


@stage
class Decode(RowStage):
    """The later options reach the names of caches through `describe`, and only where given."""

    mode: str | None
    threads: int | None = field(metadata=INCIDENTAL)
    columns: dict[Hashable, str | None] | None = field(default=None, metadata=INCIDENTAL)  # modes
    layout: str = field(default="hwc", metadata=INCIDENTAL)
    orient: bool | None = field(default=None, metadata=INCIDENTAL)
    min_size: int | None = field(default=None, metadata=INCIDENTAL)

    releases_gil = True

    def describe(self) -> str:
        return format_call(
            "decode",
            repr(self.mode),
            *["orient=False"] * (self.orient is False),
            columns=self.columns,
            layout=self.layout != "hwc" and self.layout,
            orient=self.orient,
            min_size=self.min_size,
            threads=self.threads,
        )

    @cached_property
    def pool(self) -> ThreadPool:
        return ThreadPool(self.threads)

    @property
    def slice_bytes(self) -> int:
        # The threads meet after each slice, and wait while the next is read.
        return _SLICE_BYTES if self.pool.threads > 1 else 0

    def weight(self, block: Block) -> int:
        """Stacked images count for half, as their memory is reused. Small rows need no long run."""
        if not (most := self.slice_bytes):
            return block.weight()
        parts = block.columns.values() if isinstance(block, Columns) else [block]
        stacked = sum(part.nbytes() for part in parts if isinstance(part, Dense))
        return max(block.weight() - stacked // 2, len(block) * most // _SLICE_ROWS)

    def finish(self) -> None:
        self.pool.close()

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return self.decode(blocks[0])

    def decode(self, block: Block, deferred: Collection[Hashable] = ()) -> Block:
        """Where it can, it leaves `Deferred` values in the columns `deferred`."""
        if self.columns is None:
            return self._decoder(self.mode).decode_block(block, "", deferred)
        if isinstance(block, Ragged) and not block.stacked:  # batches
            return replace(block, values=self.decode(block.values))
        for name, mode in self.columns.items():
            own, decoder = picked(block, name), self._decoder(mode)
            paths = None
            if name == "data":
                with suppress(KeyError):
                    paths = picked(block, "path")
            block = written(block, name, decoder.decode_column(own, name, paths, name in deferred))
        return block

    def _decoder(self, mode: str | None) -> _Decoder:
        images = ImageDecoder(mode, self.orient, self.min_size)
        return _Decoder(images, self.pool, self.layout == "chw", self.columns is not None)


class Deferred(partial[Any]):
    """Gives a value as `decode` would, except that an image may still be a `Jpeg`."""


@dataclass(frozen=True)
class _Decoder:
    images: ImageDecoder
    pool: ThreadPool
    channels_first: bool
    named: bool  # the user has named the column, so bytes of no known type must be an image
    lazy: bool = False

    def decode_block(self, block: Block, name: Any, deferred: Collection[Hashable] = ()) -> Block:
        """Columns that hold no bytes stay as they are, and so keep their dtypes."""
        if isinstance(block, Dense):
            return block
        if isinstance(block, Ragged):
            return replace(block, values=self.decode_block(block.values, name))
        if isinstance(block, Mixed):
            parts = [self.decode_block(part, name, deferred) for part in block.parts]
            return Mixed(parts, block.which)
        if isinstance(block, Nullable) and block.valid.any():
            present = self.decode_block(block.values.take(np.flatnonzero(block.valid)), name)
            return Nullable(present.take((block.valid.cumsum() - 1).clip(0)), block.valid)
        if isinstance(block, Nullable):
            return block
        if ROW in deferred:
            return self.decode_column(block, name, None, True)
        if not isinstance(block, Columns) or block.columns.keys() == _STRUCT:
            return self._values(block.rows(), [name] * len(block))
        columns = {
            key: self.decode_column(part, key, block.columns.get("path"), key in deferred)
            for key, part in block.columns.items()
        }
        return Columns(columns, block.kind)

    def decode_column(self, part: Block, name: Any, paths: Block | None, deferred: bool) -> Block:
        """The column `data` goes by the `paths` beside it."""
        by_path = paths and name == "data" and isinstance(part, Objects)
        names = paths.rows() if paths and by_path else [name] * len(part)
        if deferred and not isinstance(part, Dense):
            value = replace(self, lazy=True)._value
            return Objects(
                [Deferred(value, *pair) for pair in zip(part.rows(), names, strict=True)]
            )
        return self._values(part.rows(), names) if by_path else self.decode_block(part, name)

    def _values(self, values: list[Any], names: list[Any]) -> Block:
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
            images = [True] if named else list(map(self._is_image, values, names))
            if all(images) and len(values) > 1:
                return self._stack(values)
            if not any(images):  # threads would only take turns
                return Objects(list(map(self._value, values, names)))
        rows = range(len(values))
        return Objects(self.pool.map(lambda i: self._value(values[i], names[i]), rows))

    def _stack(self, values: list[bytes]) -> Block:
        """JPEGs of one size go straight into one tensor, which `collate` then need not copy."""
        first, *others = map(self.images.open_jpeg, values[:: len(values) // 3 + 1])
        if (
            not first
            or any(not other or other.shape != first.shape for other in others)
            or len(values) * math.prod(first.shape) > _MOST_SHARED
            or self.images.orient
            or self.channels_first
        ):
            return Objects(self.pool.map(self._image, values))
        memory = buffers.empty((len(values) * math.prod(first.shape) + 32,), np.uint8)
        # At a multiple of 32, libjpeg-turbo would write past the cache, which is slower.
        start = (16 - memory.ctypes.data) % 32
        stack = memory[start : start - 32].reshape(len(values), *first.shape)

        def fill(row: int) -> Any:
            """The pixels, if they could not go into the stack."""
            if not isinstance(image := self.images.open(values[row]), Jpeg):
                return image
            out = stack[row] if image.shape == stack.shape[1:] else None
            return None if (pixels := image.decode(out)) is out else pixels

        each: Any = self.pool.map if math.prod(first.shape[:2]) >= _LEAST_THREADED else map
        odd = list(each(fill, range(len(values))))
        if all(image is None for image in odd):
            return Dense(torch.from_numpy(stack))
        return Objects([_tensors(stack[i] if x is None else x) for i, x in enumerate(odd)])

    def _image(self, data: bytes) -> Any:
        if isinstance(pixels := self.images.open(data), Jpeg):
            if self.lazy:
                return pixels
            pixels = pixels.decode()
        pixels = pixels.transpose(2, 0, 1).copy() if self.channels_first else pixels
        return torch.from_numpy(pixels) if self.images.mode else _tensors(pixels)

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
            raise ValueError(f"{name!r} holds only the path {path!r}; add load({name!r}) first")
        if isinstance(data, bytes) and media.IMAGE_MAGIC.match(data):
            data = media.ImageFile(data)  # its path is often None
        result = self._for_hugging_face._value(data, path or name)
        return value if result is data else result

    @cached_property
    def _for_hugging_face(self) -> _Decoder:
        """Its own library applies the EXIF orientation."""
        return replace(self, images=replace(self.images, orient=self.images.orient is not False))

    def _bytes(self, data: bytes, name: Any) -> Any:
        extension, packed = media.split_extension(name)
        if packed and (extension in media.DECODERS or extension in media.IMAGE_EXTENSIONS):
            data = media.gunzip(data)
        elif packed or not (extension in media.DECODERS or self._is_image(data, name)):
            return data
        if extension not in media.DECODERS or isinstance(data, media.ImageFile):
            return self._image(data)
        value = media.DECODERS[extension](data)
        if extension == "npz" and isinstance(value, dict):
            return {key: _tensors(array) for key, array in value.items()}
        return _tensors(value)

    def _is_image(self, data: bytes, name: Any) -> bool:
        extension, packed = media.split_extension(name)
        if packed or isinstance(data, media.ImageFile) or extension in media.IMAGE_EXTENSIONS:
            return not packed
        if extension in media.DECODERS or self.named:
            return extension not in media.DECODERS
        # Such as `image/encoded`. Neither sign is enough alone: a hash may start like a JPEG.
        hinted = name == "" or (isinstance(name, str) and ("image" in name or "img" in name))
        return hinted and bool(media.IMAGE_MAGIC.match(data))


def _tensors(value: Any) -> Any:
    return block_of(value[None]).rows()[0] if isinstance(value, np.ndarray) else value


def build_decode(
    node: Node,
    mode: str | None,
    columns: Any,
    layout: str,
    orient: bool | None,
    min_size: int | None,
    threads: int | None,
) -> Node:
    names = column_names([*columns] if isinstance(columns, Mapping) else columns, "decode(columns)")
    modes = {name: columns[name] if isinstance(columns, Mapping) else mode for name in names}
    for each in mode, *modes.values():
        if each is not None and (not isinstance(each, str) or each not in MODES):
            raise ValueError(f"decode(mode) must be one of {[*MODES, None]}, got {each!r}")
    if layout not in ("hwc", "chw"):
        raise ValueError(f'decode(layout) must be "hwc" or "chw", got {layout!r}')
    if not isinstance(orient, bool | None):
        raise TypeError(f"decode(orient) must be True, False or None, got {orient!r}")
    min_size = None if min_size is None else integer(min_size, "decode(min_size)", 1)
    threads = None if threads is None else integer(threads, "decode(threads)", 0)
    return Decode((node,), mode, threads, modes or None, layout, orient, min_size)
