"""`load_video`: clips from the video files that a column holds or names."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

import cachetools
import msgspec
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardpipe.core.errors import import_extra, integer
from shardpipe.core.node import Node
from shardpipe.media.decoders import split_extension
from shardpipe.media.video import Sampling, decode_frames, upright_size
from shardpipe.media.video_index import INDEX_FORMAT, VideoIndex, scan_part, scan_video
from shardpipe.stages.media.handles import Handle, Loader, build_loader, bytes_or_path
from shardpipe.storage.cache import shared
from shardpipe.storage.fetch import Fetcher
from shardpipe.storage.files import File, version_of
from shardpipe.vision.arrays import Results
from shardpipe.vision.geometry import Resize

_MOST_BYTES = 2**31  # in a clip
_STORED_FROM = 2**25  # bytes in a local file whose index is worth a file in the cache folder
_PARTS_FROM = 2**22  # bytes in a Matroska file that is worth seeking in
_HEAD_BYTES = 2**18  # they spare an index some requests, and are all of a short video
_PLACES = "center", "random"
_indexes = cachetools.LRUCache[File, VideoIndex](
    2**26, lambda index: 1024 + len(index.time_bytes) + len(index.packet_bytes)
)
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def _scan(handle: Handle) -> VideoIndex:
    with handle.lend() as lent:
        return scan_video(lent, handle.size, handle.blank)


def _find_index(file: File) -> tuple[VideoIndex, Handle]:
    handle = Handle(file)

    def scan() -> VideoIndex:
        nonlocal handle
        return _scan(handle := Handle(file, file.read(0, _HEAD_BYTES)))

    with _lock:
        if index := _indexes.get(file):
            return index, handle
    if file.remote or file.size >= _STORED_FROM:
        key = f"video {INDEX_FORMAT} {version_of([file])}"
        stored = shared(key, lambda out: out.write(msgspec.msgpack.encode(scan())))
        index = msgspec.msgpack.decode(stored, type=VideoIndex)
    else:
        index = scan()
    if _indexes.getsizeof(index) <= _indexes.maxsize:
        with _lock:
            _indexes[file] = index
    return index, handle


@dataclass(frozen=True, repr=False)
class LoadVideo(Loader):
    """Where `start` is a column's name, that column follows the files."""

    sampling: Sampling
    start: int | str
    resize: Resize | None

    @property
    def random(self) -> bool:  # type: ignore[override]
        return self.start == "random"

    def __call__(self, files: Any, *columns: Any, seeds: Any) -> Any:
        files, draws = list(map(bytes_or_path, files)), self.uniform(seeds, 1)[:, 0].tolist()
        starts = columns[0] if columns else [self.start] * len(files)
        starts = starts.tolist() if isinstance(starts, Tensor) else starts
        # Clips of one shape go straight into one tensor, which `collate` then need not copy.
        clips = Results(len(files), alike=all(file is not None for file in files))

        def load(row: int) -> None:
            def pick(count: int) -> int:
                if self.start in _PLACES:
                    return int(draws[row] * count) if self.random else (count - 1) // 2
                return integer(starts[row], f"a start in column {self.start!r}", 0)

            index, handle, start = self._find_clip(files[row], pick)
            numbers = self.sampling.choose(index, start)
            out = clips.reserve(row, self._shape(index), np.uint8)

            def put(places: slice, pixels: NDArray[np.uint8]) -> None:
                out[places] = self.resize.edit(pixels, [], False) if self.resize else pixels

            with handle.lend() as lent:
                decode_frames(lent, handle.read, index, numbers, put)

        self.for_each_file(load, files)
        return clips.finish()

    def _find_clip(self, value: Any, pick: Callable[[int], int]) -> tuple[VideoIndex, Handle, int]:
        """`pick` chooses one of so many starts."""
        if isinstance(value, bytes):
            index = _scan(handle := Handle(None, value))
        elif part := self._find_part(file := self.fetcher.find(value), pick):
            return part
        else:
            index, handle = _find_index(file)
        return index, handle, pick(max(self.sampling.count_starts(index), 1))

    def _find_part(
        self, file: File, pick: Callable[[int], int]
    ) -> tuple[VideoIndex, Handle, int] | None:
        """A clip that needs no frame's number spares a large Matroska file its index."""
        large = file.size >= _PARTS_FROM and split_extension(file.path)[0] in ("mkv", "webm")
        if not large or self.start not in (0, *_PLACES):
            return None
        # What is amiss will show again in the whole file, if it matters.
        with Handle(file).lend() as lent, suppress(ValueError):
            part = scan_part(lent, file.size, self.sampling.steps, self.sampling.fps, pick)
            if part and (count := self.sampling.count_starts(part[0])):
                return part[0], Handle(None, part[1]), min(part[2], count - 1)
        return None

    def _shape(self, index: VideoIndex) -> tuple[int, ...]:
        size: tuple[int, ...] = upright_size(index)
        size = self.resize.output_size(*size) if self.resize else size
        if math.prod(shape := (self.sampling.frames, *size, 3)) > _MOST_BYTES:
            raise ValueError(
                f"a clip of shape {shape} is over the limit of 2 GiB; lower frames= or size="
            )
        return shape


def build_load_video(
    node: Node,
    input_col: Any,
    output_col: Any,
    fetcher: Fetcher,
    frames: int,
    stride: int,
    fps: float | None,
    start: Any,
    size: Any,
    seed: int,
) -> Node:
    import_extra("av", "video")
    frames, stride = (
        integer(frames, "load_video(frames)", 1),
        integer(stride, "load_video(stride)", 1),
    )
    if fps is not None and not (isinstance(fps, Real) and 0 < fps < math.inf):
        raise ValueError(f"load_video(fps) must be a number above 0, got {fps!r}")
    start = start if isinstance(start, str) else integer(start, "load_video(start)", 0)
    resize = None if size is None else Resize(size)
    load = LoadVideo(fetcher, Sampling(frames, stride, fps and float(fps)), start, resize)
    names = [start] if isinstance(start, str) and start not in _PLACES else []
    return build_loader(node, "load_video", load, input_col, names, output_col, seed)
