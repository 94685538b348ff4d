"""Choosing the frames of a clip, and decoding them through PyAV."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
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


class Sampling(NamedTuple):
    """Every `stride`th frame of the video, or of the video as played at `fps`."""

    frames: int
    stride: int
    fps: float | None

    def count_starts(self, index: VideoIndex) -> int:
        """How many frames a whole clip can start at."""
        times, steps = index.times, (self.frames - 1) * self.stride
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
    handle: BinaryIO,
    read: Callable[[int, int], bytes],
    index: VideoIndex,
    numbers: Ints,
    put: Callable[[slice, NDArray[np.uint8]], None],
) -> None:
    """Call `put(places in numbers, upright h w c pixels)` for each of these frames, which ascend.

    `read(start, stop)` gives bytes of the same file as `handle`.
    """
    reformatter = import_extra("av", "video").video.reformatter.VideoReformatter()

    chosen = numbers.tolist()

    def convert(frames: Iterator[tuple[int, Any]]) -> None:
        left = set(chosen)
        with naming_damage(), closing(frames):  # type: ignore[type-var]
            for number, frame in frames:
                if frame.is_corrupt or frame.decode_error_flags:  # later ones are made from it
                    break
                if number in left:
                    left.remove(number)
                    rgb = reformatter.reformat(frame, index.width, index.height, "rgb24", threads=1)
                    put(
                        slice(bisect_left(chosen, number), bisect_right(chosen, number)),
                        _turn(rgb.to_ndarray(), index),
                    )
        if left:
            raise ValueError(f"the video is damaged: its frame {min(left)} does not decode")

    if not index.codec:
        return convert(_decode_from_start(handle, int(numbers[-1]) + 1))
    packets, times = index.packets, index.times[numbers]
    wanted = np.flatnonzero(np.isin(packets["time"], times))
    # Frames that are shown before a key frame may follow it in the file, and need the one before.
    keys = np.flatnonzero((packets["key"] & (packets["time"] <= times[0]))[: wanted[0] + 1])
    earlier, first = [0, 0, *keys[-2:].tolist()][-2:]
    attempts = [(first, True)] * (index.codec.name == "h264")
    # A key frame that only begins a gradual refresh is no place to start, and nothing tells it.
    *attempts, last = dict.fromkeys([*attempts, (first, False), (earlier, False), (0, False)])

    def decode_from(first: int, skipping: bool) -> None:
        convert(_decode_packets(read, index, packets[first : wanted[-1] + 1], numbers, skipping))

    for attempt in attempts:
        with suppress(ValueError):
            return decode_from(*attempt)
    return decode_from(*last)


def _decode_from_start(handle: BinaryIO, count: int) -> Iterator[tuple[int, Any]]:
    with open_video(handle) as stream:
        yield from enumerate(islice(stream.container.decode(stream), count))


def _decode_packets(
    read: Callable[[int, int], bytes],
    index: VideoIndex,
    packets: Any,
    numbers: Ints,
    skipping: bool,
) -> Iterator[tuple[int, Any]]:
    """`skipping` passes over the unwanted frames that no other is made from.

    Only H.264 tells which those are. A frame lost to damage then looks like a skipped one, so the
    decoder must be strict, and that also refuses a start in an open group of pictures.
    """
    assert index.codec
    av, decoder = import_extra("av", "video"), index.codec.create_decoder(strict=skipping)
    wanted = dict(zip(index.times[numbers].tolist(), numbers.tolist(), strict=True))
    end, at, data = int((packets["start"] + packets["size"]).max()), 0, memoryview(b"")
    for time, start, size, _ in packets.tolist():
        if not at <= start <= at + len(data) - size:
            at, data = start, memoryview(read(start, min(start + max(size, _READ_BYTES), end)))
        packet = av.Packet(size)
        packet.update(data[start - at : start - at + size])
        packet.pts = time
        if skipping:
            decoder.skip_frame = "DEFAULT" if time in wanted else "NONREF"
        yield from ((wanted.get(frame.pts, -1), frame) for frame in decoder.decode(packet))
    yield from ((wanted.get(frame.pts, -1), frame) for frame in decoder.decode(None))
