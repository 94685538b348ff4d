"""`load_video`: clips from the video files that a column holds or names."""

from __future__ import annotations

import math
import os
import threading
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, cast

import cachetools
import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardpipe.core import buffers
from shardpipe.core.block import Ints
from shardpipe.core.errors import import_extra, integer
from shardpipe.core.node import Node, format_call
from shardpipe.core.transform import Transform
from shardpipe.media.video import Sampling, decode_frames, upright_size
from shardpipe.media.video_index import INDEX_FORMAT, VideoIndex, scan_video
from shardpipe.stages.media.handles import Handle, build_loader, bytes_or_path, for_each_file
from shardpipe.storage.cache import shared
from shardpipe.storage.fetch import Fetcher
from shardpipe.storage.files import File, version_of
from shardpipe.vision.geometry import Resize

_MOST_BYTES = 2**31  # in a clip
_STORED_FROM = 2**25  # bytes in a local file whose index is worth a file in the cache folder
_PLACES = "center", "random"
_indexes = cachetools.LRUCache[File, VideoIndex](
    2**26, lambda index: 1024 + len(index.time_bytes) + len(index.packet_bytes)
)
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class _Bytes(NamedTuple):
    """Read as a `File` is."""

    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, start: int, stop: int) -> bytes:
        return self.data[start:stop]


class _Clip(NamedTuple):
    file: File | _Bytes
    video: VideoIndex
    numbers: Ints
    shape: tuple[int, ...]


def _scan(file: File | _Bytes) -> VideoIndex:
    with (handle := Handle(file.read, file.size)).lend() as lent:
        return scan_video(lent, file.size, handle.blank)


def _find_index(file: File) -> VideoIndex:
    with _lock:
        if index := _indexes.get(file):
            return index
    if file.remote or file.size >= _STORED_FROM:
        key = f"video {INDEX_FORMAT} {version_of([file])}"
        stored = shared(key, lambda out: out.write(msgspec.msgpack.encode(_scan(file))))
        index = msgspec.msgpack.decode(stored, type=VideoIndex)
    else:
        index = _scan(file)
    if _indexes.getsizeof(index) <= _indexes.maxsize:
        with _lock:
            _indexes[file] = index
    return index


@dataclass(frozen=True, repr=False)
class LoadVideo(Transform):
    """Where `start` is a column's name, that column follows the files."""

    fetcher: Fetcher
    sampling: Sampling
    start: int | str
    resize: Resize | None

    cost = "nogil"

    @property
    def random(self) -> bool:  # type: ignore[override]
        return self.start == "random"

    def __repr__(self) -> str:
        size = self.resize and self.resize.size
        options = {**self.sampling._asdict(), "start": self.start, "size": size}
        return format_call("", f"root={self.fetcher!r}", **options)[1:-1]

    def __call__(self, files: Any, *columns: Any, seeds: Any) -> Tensor | list[Tensor | None]:
        files, draws = list(map(bytes_or_path, files)), self.uniform(seeds, 1)[:, 0].tolist()
        starts = columns[0] if columns else None
        starts = starts.tolist() if isinstance(starts, Tensor) else starts

        def choose(row: int) -> _Clip:
            file = files[row]
            file = _Bytes(file) if isinstance(file, bytes) else self.fetcher.find(file)
            index = _scan(file) if isinstance(file, _Bytes) else _find_index(file)
            if starts is not None:
                start = integer(starts[row], f"a start in column {self.start!r}", 0)
            elif isinstance(start := self.start, str):  # type: ignore[assignment]
                count = max(self.sampling.count_starts(index), 1)
                start = int(draws[row] * count) if self.random else (count - 1) // 2
            return _Clip(file, index, self.sampling.choose(index, start), self._shape(index))

        clips = for_each_file(choose, files, self.fetcher)
        # Clips of one shape go straight into one tensor, which `collate` then need not copy.
        shape, *others = {clip and clip.shape for clip in clips}
        whole = buffers.empty((len(clips), *shape), np.uint8) if shape and not others else None

        def decode(row: int) -> Tensor:
            clip = cast(_Clip, clips[row])
            out = buffers.empty(clip.shape, np.uint8) if whole is None else whole[row]
            self._decode_into(out, clip)
            return torch.from_numpy(out)

        decoded = for_each_file(decode, files, self.fetcher)
        return decoded if whole is None else torch.from_numpy(whole)

    def _shape(self, index: VideoIndex) -> tuple[int, ...]:
        size: tuple[int, ...] = upright_size(index)
        size = self.resize.output_size(*size) if self.resize else size
        if math.prod(shape := (self.sampling.frames, *size, 3)) > _MOST_BYTES:
            raise ValueError(
                f"a clip of shape {shape} is over the limit of 2 GiB; lower frames= or size="
            )
        return shape

    def _decode_into(self, out: NDArray[np.uint8], clip: _Clip) -> None:
        def put(places: slice, pixels: NDArray[np.uint8]) -> None:
            out[places] = self.resize.edit(pixels, [], False) if self.resize else pixels

        with Handle(clip.file.read, clip.file.size).lend() as handle:
            decode_frames(handle, clip.file.read, clip.video, clip.numbers, put)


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
