"""Sound files to float32 samples, through soundfile and soxr."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardpipe.core import buffers
from shardpipe.core.errors import import_extra
from shardpipe.core.memory_file import open_memory

MOST_SAMPLES = 2**28  # in all channels: 1 GiB as float32
_SLACK = 0.1  # seconds by which a file may end early, since manifests round their durations
# libsndfile reads what there is of a cut file, and tells only its log.
_CUT_CHUNK = re.compile(r"^ *(?:data|SSND) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_CUT_OGG = re.compile(r"lacks an end-of-stream|ended unexpectedly|reports a hole")
_UNKNOWN_SIZE = 2**31 - 2**16  # or more, in the header of a WAV that was written to a pipe
_UNKNOWN_LENGTH = 2**63 - 1
_TAG_BYTES = 2**12  # that may follow an MP3's last frame


@contextmanager
def _open(file: BinaryIO) -> Iterator[Any]:
    soundfile, source = import_extra("soundfile", "audio"), file
    with suppress(io.UnsupportedOperation):
        source = file.fileno()  # type: ignore[assignment]  # which is read without the GIL
    try:
        with soundfile.SoundFile(source, closefd=False) as sound:
            if sound.frames == _UNKNOWN_LENGTH:
                raise _no_length()
            yield sound
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"the sound is damaged, or is not WAV, FLAC, MP3 or Ogg: {error.error_string}"
        ) from None


def _no_length() -> ValueError:
    return ValueError(
        "the sound is cut short, or does not state its length, as when it is encoded to a pipe; "
        "encode it to a file"
    )


def as_file(data: bytes) -> BinaryIO:
    """With a descriptor. libsndfile takes the GIL for each small read of an object."""
    file = open(open_memory(), "r+b")  # noqa: SIM115
    file.write(data)
    file.seek(0)
    return file


def read_duration(data: bytes) -> float:
    with _open(io.BytesIO(data)) as sound:
        return float(sound.frames / sound.samplerate)


def decode_audio(
    file: BinaryIO, sample_rate: int | None, mono: bool, offset: float, duration: float | None
) -> NDArray[np.float32]:
    """(time,), or (channels, time)."""
    with _open(file) as sound:
        rate = sound.samplerate
        start, count = _find_part(sound, offset, duration)
        if count * sound.channels * max((sample_rate or rate) / rate, 1) > MOST_SAMPLES:
            raise ValueError(
                f"{count / rate:,.0f} s of this sound are over the limit of {MOST_SAMPLES:,} "
                "samples; read a part, with offset= and duration="
            )
        if start or sound.format == "MP3":  # as soundfile.read does; it changes an MP3's last bits
            sound.seek(start)
        out = buffers.empty((count, sound.channels), np.float32)
        samples: NDArray[np.float32] = sound.read(out=out)
        _refuse_cut(sound)
        missing = count - len(samples)
        if sound.format == "MP3" and start + count == sound.frames:
            # With no header that states the length, libsndfile guesses it from the first frame.
            unread = -file.tell() + file.seek(0, io.SEEK_END)
            if (missing or unread > _TAG_BYTES) and not _states_length(file):
                if unread > _TAG_BYTES:
                    raise _no_length()
                missing = 0 if duration is None else missing - _SLACK * rate
        if missing > 0:
            raise ValueError(
                f"the sound is damaged or cut short, at {(start + len(samples)) / rate:.3f} s"
            )
    if mono:
        samples = samples.mean(1) if samples.shape[1] > 1 else samples[:, 0]
    if sample_rate not in (None, rate):
        samples = import_extra("soxr", "audio").resample(samples, rate, sample_rate)
    return np.ascontiguousarray(samples.T)


def _states_length(mp3: BinaryIO) -> bool:
    """Whether its first frame is a Xing header. An ID3 tag before it has a size in 7-bit digits."""
    mp3.seek(0)
    if (tag := mp3.read(10)).startswith(b"ID3"):
        mp3.seek(10 + sum(digit << 7 * place for place, digit in enumerate(tag[:5:-1])))
    return bool(re.search(rb"Xing|Info", mp3.read(64)))


def _find_part(sound: Any, offset: float, duration: float | None) -> tuple[int, int]:
    """The first sample and the number of samples."""
    rate, total = sound.samplerate, sound.frames
    start = round(offset * rate)
    stop = total if duration is None else start + round(duration * rate)
    if start >= total or stop > total + _SLACK * rate:
        part = f"offset={offset:g}" + ("" if duration is None else f" and duration={duration:g}")
        raise ValueError(f"the sound is too short: it lasts {total / rate:.3f} s, with {part}")
    return start, min(stop, total) - start


def _refuse_cut(sound: Any) -> None:
    if sound.format in ("FLAC", "MP3"):  # these fail as they are read
        return
    log = sound.extra_info
    sizes = (map(int, found) for found in _CUT_CHUNK.findall(log))
    if _CUT_OGG.search(log) or any(found + 1 < size < _UNKNOWN_SIZE for size, found in sizes):
        raise ValueError("the sound is damaged or cut short: some of its samples are missing")
