"""Where each frame of a video lies in its file, so that a clip needs no pass through the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import Any, BinaryIO

import msgspec
import numpy as np

from shardpipe.core.block import Ints, offsets_of
from shardpipe.core.errors import import_extra

INDEX_FORMAT = 1
MOST_PIXELS = 2**26  # in a frame: 8192 x 8192
# No playlists, which would have FFmpeg open the files and URLs that they name.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif"
# With these codecs, a packet is a frame and needs nothing from its container but `Codec`.
_INDEXED = {"h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4"}
_COLOURS = "color_range", "color_primaries", "color_trc", "colorspace"
_PACKET = np.dtype([("time", "<i8"), ("start", "<i8"), ("size", "<i4"), ("key", "?")])
_LEAST_MPEG4 = 20  # bytes; a smaller packet may only say that there is no frame
_H264_UNREFERENCED, _H264_NOTES = 1, {6, 9}  # a slice; side information and a delimiter
_MOST_REORDERED = 16  # frames that come before one in the file, and are shown after it
_SEGMENT = b"\x18\x53\x80\x67"  # Matroska's outer element


class Codec(msgspec.Struct):
    name: str
    settings: dict[str, Any]  # attributes of PyAV's codec context

    def create_decoder(self) -> Any:
        decoder = import_extra("av", "video").CodecContext.create(self.name, "r")
        for name, value in self.settings.items():
            setattr(decoder, name, value)
        return _set_up(decoder)

    def is_disposable(self, packet: memoryview) -> bool:
        """Whether no other frame is made from this one. Only H.264 tells."""
        record = self.settings["extradata"] or b""
        if self.name != "h264" or not record.startswith(b"\1"):
            return False
        width, at, kinds = (record[4] & 3) + 1, 0, set()
        while at + width < len(packet):  # each unit has its length, and then a byte for its kind
            kinds.add(packet[at + width])
            at += width + int.from_bytes(packet[at : at + width])
        return at == len(packet) and kinds - _H264_NOTES == {_H264_UNREFERENCED}


class VideoIndex(msgspec.Struct):
    """With no `codec`, packets do not map to frames, and a clip is decoded from the beginning."""

    height: int  # as stored
    width: int
    matrix: tuple[int, int, int, int]  # the display matrix's a, b, c and d, which turn and flip
    tick: float  # seconds in a unit of time
    time_bytes: bytes
    packet_bytes: bytes = b""
    codec: Codec | None = None

    @property
    def times(self) -> Ints:
        """(frames,): when each is shown."""
        return np.frombuffer(self.time_bytes, "<i8")

    @property
    def packets(self) -> Any:
        """(packets,) records, in the order of decoding."""
        return np.frombuffer(self.packet_bytes, _PACKET)


def _set_up(decoder: Any) -> Any:
    """Decoders paint over damage unless told to fail. H.264's marks the frame, so need not be."""
    decoder.thread_count, decoder.options = 1, {"max_pixels": str(MOST_PIXELS)}
    if decoder.name != "h264":
        decoder.options["err_detect"] = "explode"
    return decoder


@contextmanager
def naming_damage() -> Iterator[None]:
    try:
        yield
    except import_extra("av", "video").FFmpegError as error:
        raise ValueError(
            f"the video is damaged, has frames of over {MOST_PIXELS:,} pixels, or is of an "
            f"unknown kind: {error.strerror}"
        ) from None


@contextmanager
def open_video(handle: BinaryIO, **options: str) -> Iterator[Any]:
    """The first video stream that is no cover picture."""
    av = import_extra("av", "video")
    handle.seek(0)
    options = {"format_whitelist": _CONTAINERS, "max_pixels": str(MOST_PIXELS), **options}
    with naming_damage(), av.open(handle, "r", options=options) as file:
        cover = av.stream.Disposition.attached_pic
        streams = [own for own in file.streams.video if not own.disposition & cover]
        if not streams or not streams[0].codec_context:
            raise ValueError("the file is damaged, or has no video stream that PyAV can decode")
        _set_up(streams[0].codec_context)
        yield streams[0]


def scan_video(handle: BinaryIO, size: int, blank: Callable[[int, int], None]) -> VideoIndex:
    """After `blank(start, stop)`, the handle may give zeros there and spare reading them."""
    with _open_packets(handle, size) as stream:
        if _is_indexed(stream, "mov") and (index := _scan_mp4(stream, size, blank)):
            return index
        if _is_indexed(stream, "matroska") and (index := _scan_matroska(stream, handle)):
            return index
    blank(0, 0)
    with open_video(handle) as stream:
        return _scan_frames(stream)


def scan_part(
    handle: BinaryIO, size: int, steps: int, fps: float | None, pick: Callable[[int], int]
) -> tuple[VideoIndex, bytes, int] | None:
    """The part of a Matroska file around one clip: its index, its bytes and the clip's start.

    Only a pass through the whole file could count the frames. So `pick` chooses among as many
    starts as the stated duration and frame rate leave, and the choice stands for a time.
    """
    with _open_packets(handle, size) as stream:
        file, tick, rate = (
            stream.container,
            float(stream.time_base),
            float(stream.average_rate or 0),
        )
        first = next(packets := file.demux(stream))
        if not (_is_indexed(stream, "matroska") and file.duration and rate and first.size):
            return None
        moment, length = first.pts or 0, math.floor(steps * rate / fps) if fps else steps
        if (count := round((file.duration / 1e6 - moment * tick) * rate) - length) < 1:
            return None
        if number := pick(count):
            file.seek(int(moment := moment + (number + 0.5) / rate / tick), stream=stream)
        until, more = (moment + steps / fps / tick, 1) if fps else (moment, steps)
        part = []
        for packet in file.demux(stream) if number else chain([first], packets):
            part.append(packet)
            if (more := more - ((packet.pts or 0) > until)) < -_MOST_REORDERED:
                break
        if not (index := _scan_packets(stream, part, seeked=number > 0)):
            return None
    start = max(int(index.times.searchsorted(moment, "right")) - 1, 0)
    data = b"".join(bytes(packet) for packet in part if packet.size)
    return _move_packets(index, offsets_of(index.packets["size"])[:-1]), data, start


def _open_packets(handle: BinaryIO, size: int) -> AbstractContextManager[Any]:
    _refuse_cut_matroska(handle.read(2**8), size)
    # The container's own facts are enough, so FFmpeg need not probe or parse the packets.
    return open_video(handle, probesize="32", fflags="+noparse+nofillin")


def _is_indexed(stream: Any, container: str) -> bool:
    named = stream.container.format.name.startswith(container)
    return bool(named and stream.codec_context.name in _INDEXED)


def _refuse_cut_matroska(head: bytes, size: int) -> None:
    """FFmpeg would take the cut for the video's end."""
    if head.startswith(b"\x1a\x45\xdf\xa3") and (at := head.find(_SEGMENT) + 4) > 3 and head[at:]:
        width = 9 - head[at].bit_length()
        unknown = (1 << 7 * width) - 1  # as a live recording has it
        if size - at - width < int.from_bytes(head[at : at + width]) & unknown < unknown:
            raise _cut_short()


def _cut_short() -> ValueError:
    return ValueError("the video is cut short: the file ends before its last frames")


def _scan_mp4(stream: Any, size: int, blank: Callable[[int, int], None]) -> VideoIndex | None:
    """Its header lists its packets, so their bytes need not be read once a frame is decoded."""
    if not (count := len(entries := stream.index_entries)):
        return None
    if (end := entries[count - 1].pos + entries[count - 1].size) > size:
        raise _cut_short()
    return _scan_packets(stream, stream.container.demux(stream), lambda: blank(entries[0].pos, end))


def _scan_matroska(stream: Any, handle: BinaryIO) -> VideoIndex | None:
    head = bytes(first := next(packets := stream.container.demux(stream)))
    if not (head and (index := _scan_packets(stream, chain([first], packets)))):
        return None
    handle.seek(first.pos)  # of a block, which has a header and may be stored compressed
    shift = handle.read(len(head) + 16).find(head)
    return _move_packets(index, index.packets["start"] + shift) if shift >= 0 else None


def _move_packets(index: VideoIndex, starts: Ints) -> VideoIndex:
    table = index.packets.copy()
    table["start"] = starts
    return msgspec.structs.replace(index, packet_bytes=table.tobytes())


def _scan_packets(
    stream: Any,
    packets: Iterable[Any],
    blank: Callable[[], None] | None = None,
    seeked: bool = False,
) -> VideoIndex | None:
    """None if packets do not map to frames. `blank` is called once their bytes are not needed."""
    context, records, times, first = stream.codec_context, [], [], None
    for packet in packets:
        if first is None and (first := next(iter(packet.decode()), None)) is not None and blank:
            blank()
        if not packet.size:
            continue
        if packet.is_corrupt:
            raise _cut_short()
        if packet.pts is None or packet.pos is None or packet.has_sidedata("new_extradata"):
            return None
        records.append((packet.pts, packet.pos, packet.size, packet.is_keyframe))
        hidden = context.name == "vp8" and not (blank or memoryview(packet)[0] & 0x10)
        early = seeked and packet.pts < records[0][0]  # it needs the key frame before
        if not (packet.is_discard or hidden or early):  # an edit list discards those before it
            times.append(packet.pts)

    times.sort()
    if first is None or first.interlaced_frame or [first.pts] != times[:1]:
        return None  # two packets may make a frame, or the first ones none
    table = np.array(records, _PACKET)
    if len(set(times)) < len(times):
        return None
    if context.name == "mpeg4" and table["size"].min() < _LEAST_MPEG4:
        return None
    names = "extradata", "width", "height", "reorder_depth", *_COLOURS
    codec = Codec(context.name, {name: getattr(context, name) for name in names})
    return _index(first, float(stream.time_base), times, table.tobytes(), codec)


def _scan_frames(stream: Any) -> VideoIndex:
    frames = stream.container.decode(stream)
    if (first := next(frames, None)) is None:
        raise ValueError("the video has no frame")
    times = [first.pts, *(frame.pts for frame in frames)]
    if None in times or times != sorted(times):  # as in an AVI with B-frames
        return _index(first, 1 / float(stream.guessed_rate or 25), list(range(len(times))))
    return _index(first, float(stream.time_base), times)


def _index(first: Any, tick: float, times: list[int], *more: Any) -> VideoIndex:
    display = first.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (
        np.frombuffer(bytes(display), np.int32)[:5].tolist() if display else (1, 0, 0, 0, 1)
    )
    time_bytes = np.array(times, "<i8").tobytes()
    return VideoIndex(first.height, first.width, (a, b, c, d), tick, time_bytes, *more)
