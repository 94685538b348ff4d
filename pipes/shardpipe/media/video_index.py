"""Where each frame of a video lies in its file, so that a clip needs no pass through the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import msgspec
import numpy as np

from shardpipe.core.block import Ints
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
_SEGMENT = b"\x18\x53\x80\x67"  # Matroska's outer element


class Codec(msgspec.Struct):
    name: str
    settings: dict[str, Any]  # attributes of PyAV's codec context

    def create_decoder(self, strict: bool) -> Any:
        decoder = import_extra("av", "video").CodecContext.create(self.name, "r")
        for name, value in self.settings.items():
            setattr(decoder, name, value)
        return _set_up(decoder, strict)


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


def _set_up(decoder: Any, strict: bool = False) -> Any:
    """Decoders paint over damage unless told to fail. H.264's marks the frame, so need not be."""
    decoder.thread_count, decoder.options = 1, {"max_pixels": str(MOST_PIXELS)}
    if strict or decoder.name != "h264":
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
    _refuse_cut_matroska(handle.read(2**8), size)
    # The container's own facts are enough, so FFmpeg need not probe or parse the packets.
    with open_video(handle, probesize="32", fflags="+noparse+nofillin") as stream:
        indexed = stream.container.format.name.startswith(("mov", "matroska"))
        indexed = indexed and stream.codec_context.name in _INDEXED
        if indexed and (index := _scan_packets(stream, handle, size, blank)):
            return index
    blank(0, 0)
    with open_video(handle) as stream:
        return _scan_frames(stream)


def _refuse_cut_matroska(head: bytes, size: int) -> None:
    """FFmpeg would take the cut for the video's end."""
    if head.startswith(b"\x1a\x45\xdf\xa3") and (at := head.find(_SEGMENT) + 4) > 3 and head[at:]:
        width = 9 - head[at].bit_length()
        unknown = (1 << 7 * width) - 1  # as a live recording has it
        if size - at - width < int.from_bytes(head[at : at + width]) & unknown < unknown:
            raise _cut_short()


def _cut_short() -> ValueError:
    return ValueError("the video is cut short: the file ends before its last frames")


def _scan_packets(
    stream: Any, handle: BinaryIO, size: int, blank: Callable[[int, int], None]
) -> VideoIndex | None:
    context, entries = stream.codec_context, stream.index_entries
    # An MP4's header lists its packets, so their bytes need not be read.
    listed = len(entries) if stream.container.format.name.startswith("mov") else 0
    if listed and (end := entries[listed - 1].pos + entries[listed - 1].size) > size:
        raise _cut_short()
    packets, times, first, head = [], [], None, None
    for packet in stream.container.demux(stream):
        if first is None and (first := next(iter(packet.decode()), None)) is not None and listed:
            blank(entries[0].pos, end)
        if not packet.size:
            continue
        if packet.is_corrupt:
            raise _cut_short()
        if packet.pts is None or packet.pos is None or packet.has_sidedata("new_extradata"):
            return None
        head = head or bytes(packet)
        packets.append((packet.pts, packet.pos, packet.size, packet.is_keyframe))
        hidden = context.name == "vp8" and not (listed or memoryview(packet)[0] & 0x10)
        if not (packet.is_discard or hidden):  # an edit list discards those before its start
            times.append(packet.pts)

    times.sort()
    if first is None or first.interlaced_frame or [first.pts] != times[:1]:
        return None  # two packets may make a frame, or the first ones none
    table = np.array(packets, _PACKET)
    if not listed:  # a Matroska block has a header, and may be stored compressed
        handle.seek(packets[0][1])
        if (shift := handle.read(len(head or b"") + 16).find(head or b"")) < 0:
            return None
        table["start"] += shift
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
