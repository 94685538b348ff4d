"""Sound files to float32 samples, through soundfile and soxr."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardpipe.core.errors import import_extra

MOST_SAMPLES = 2**28  # in all channels: 1 GiB as float32
_SLACK = 0.1  # seconds by which a file may end early, since manifests round their durations
# libsndfile reads what there is of a cut file, and tells only its log.
_CUT_CHUNK = re.compile(r"^ *(?:data|SSND) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_CUT_OGG = re.compile(r"lacks an end-of-stream|ended unexpectedly|Junk after the last page")
_UNKNOWN_SIZE = 2**31 - 2**16  # or more, in the header of a WAV that was written to a pipe


@contextmanager
def _open(source: bytes | BinaryIO | int) -> Iterator[Any]:
    soundfile = import_extra("soundfile", "audio")
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with soundfile.SoundFile(file, closefd=False) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"the sound is damaged, or is not WAV, FLAC, MP3 or Ogg: {error.error_string}"
        ) from None


def read_duration(data: bytes) -> float:
    with _open(data) as sound:
        return float(sound.frames / sound.samplerate)


def decode_audio(
    source: bytes | BinaryIO | int,
    sample_rate: int | None,
    mono: bool,
    offset: float,
    duration: float | None,
) -> NDArray[np.float32]:
    """(time,), or (channels, time). `source` is a file's bytes, its handle or its descriptor."""
    with _open(source) as sound:
        rate = sound.samplerate
        _refuse_cut(sound)
        start, count = _find_part(sound, offset, duration)
        if count * sound.channels * max((sample_rate or rate) / rate, 1) > MOST_SAMPLES:
            raise ValueError(
                f"{count / rate:,.0f} s of this sound are over the limit of {MOST_SAMPLES:,} "
                "samples; read a part, with offset= and duration="
            )
        if start or sound.format == "MP3":  # as soundfile.read does; it changes an MP3's last bits
            sound.seek(start)
        samples: NDArray[np.float32] = sound.read(count, "float32", always_2d=True)
        if len(samples) < count:
            raise ValueError(f"the sound is cut short, at {(start + len(samples)) / rate:.3f} s")
    if mono:
        samples = samples.mean(1) if samples.shape[1] > 1 else samples[:, 0]
    if sample_rate not in (None, rate):
        samples = import_extra("soxr", "audio").resample(samples, rate, sample_rate)
    return np.ascontiguousarray(samples.T)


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
        raise ValueError("the sound is cut short: the file ends before its last samples")
