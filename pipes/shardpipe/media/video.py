"""Choosing the frames of a clip, and decoding them through PyAV."""

from __future__ import annotations

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.core.block import Ints
from shardpipe.core.errors import import_extra
from shardpipe.media.video_index import VideoIndex, naming_damage, open_video

_ROUNDING = 0.00101  # seconds: Matroska keeps times to the millisecond
_READ_BYTES = 2**24  # at a time
_thread = threading.local()
Frames = Generator[tuple[int, Any], None, None]  # PyAV's, with their numbers
Put = Callable[[slice, NDArray[np.uint8]], None]


class Sampling(NamedTuple):
    """Every `stride`th frame of the video, or of the video as played at `fps`."""

    frames: int
    stride: int
    fps: float | None

    @property
    def steps(self) -> int:
        """From a clip's first frame to its last."""
        return (self.frames - 1) * self.stride

    def count_starts(self, index: VideoIndex) -> int:
        """How many frames a whole clip can start at."""
        times, steps = index.times, self.steps
        if self.fps is None:
            return max(len(times) - steps, 0)
        end = 2 * times[-1] - times[-2:][0]  # the last frame lasts as long as the one before
        latest = end - (steps / self.fps + _ROUNDING) / index.tick
        return int(times.searchsorted(latest)) if steps else len(times)

    def choose(self, index: VideoIndex, start: int) -> Ints:
        """The numbers of the clip's frames."""
        times, steps = index.times, np.arange(self.frames) * self.stride
        if start >= self.count_starts(index):
            rate = f" at fps={self.fps:g}" if self.fps else ""
            raise ValueError(
                f"the video is too short: it has {len(times)} frames, and the clip takes "
                f"{self.frames} with stride={self.stride}{rate} from frame {start}"
            )
        if self.fps is None:
            return start + steps
        shown = times[start] + (steps / self.fps + _ROUNDING * (steps > 0)) / index.tick
        numbers: Ints = times.searchsorted(shown, "right") - 1
        return numbers


def upright_size(index: VideoIndex) -> tuple[int, int]:
    a, b, _, _ = index.matrix
    return (index.width, index.height) if abs(b) > abs(a) else (index.height, index.width)


def _turn(pixels: NDArray[np.uint8], index: VideoIndex) -> NDArray[np.uint8]:
    a, b, c, d = index.matrix
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def decode_frames(
    handle: BinaryIO, read: Callable[[int, int], bytes], index: VideoIndex, numbers: Ints, put: Put
) -> None:
    """Call `put(places in numbers, upright h w c pixels)` for each of these frames, which ascend.

    `read(start, stop)` gives bytes of the same file as `handle`.
    """
    chosen = numbers.tolist()
    if not index.codec:
        return _convert(_decode_from_start(handle, chosen[-1] + 1), index, chosen, put)
    packets, times = index.packets, index.times[numbers]
    wanted = dict(zip(times.tolist(), chosen, strict=True))
    places = np.flatnonzero(np.isin(packets["time"], times))
    # Frames that are shown before a key frame may follow it in the file, and need the one before.
    keys = np.flatnonzero((packets["key"] & (packets["time"] <= times[0]))[: places[0] + 1])

    def decode_from(first: int) -> None:
        frames = _decode_packets(read, index, packets[first : places[-1] + 1], wanted)
        _convert(frames, index, chosen, put)

    # A key frame that only begins a gradual refresh is no place to start, and nothing tells it.
    for key in filter(None, keys[:-3:-1].tolist()):
        with suppress(ValueError):
            return decode_from(key)
    return decode_from(0)


def _convert(frames: Frames, index: VideoIndex, chosen: list[int], put: Put) -> None:
    if not (reformatter := getattr(_thread, "reformatter", None)):  # setting one up is slow
        reformatter = import_extra("av", "video").video.reformatter.VideoReformatter()
        _thread.reformatter = reformatter
    left = set(chosen)
    with naming_damage(), closing(frames):
        for number, frame in frames:
            if frame.is_corrupt or frame.decode_error_flags:  # later ones are made from it
                break
            if number in left:
                left.remove(number)
                rgb = reformatter.reformat(frame, index.width, index.height, "rgb24", threads=1)
                places = slice(bisect_left(chosen, number), bisect_right(chosen, number))
                put(places, _turn(rgb.to_ndarray(), index))
    if left:
        raise ValueError(f"the video is damaged: its frame {min(left)} does not decode")


def _decode_from_start(handle: BinaryIO, count: int) -> Frames:
    with open_video(handle) as stream:
        yield from enumerate(islice(stream.container.decode(stream), count))


def _decode_packets(
    read: Callable[[int, int], bytes], index: VideoIndex, packets: Any, wanted: dict[int, int]
) -> Frames:
    """`wanted` has the numbers of frames, by their times. The others get -1."""
    assert index.codec
    av, decoder = import_extra("av", "video"), index.codec.create_decoder()
    end, at, data = int((packets["start"] + packets["size"]).max()), 0, memoryview(b"")
    for time, start, size, _ in packets.tolist():
        if not at <= start <= at + len(data) - size:
            at, data = start, memoryview(read(start, min(start + max(size, _READ_BYTES), end)))
        content = data[start - at : start - at + size]
        if time in wanted or not index.codec.is_disposable(content):
            packet = av.Packet(size)
            packet.update(content)
            packet.pts = time
            for frame in decoder.decode(packet):
                yield wanted.get(frame.pts, -1), frame
    for frame in decoder.decode(None):
        yield wanted.get(frame.pts, -1), frame
