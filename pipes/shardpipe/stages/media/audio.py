"""`load_audio`: the samples of the sound files that a column holds or names."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from numbers import Real
from typing import Any, BinaryIO

import torch
from torch import Tensor

from shardpipe.core.errors import import_extra, integer
from shardpipe.core.node import Node
from shardpipe.media.audio import as_file, decode_audio
from shardpipe.stages.media.handles import Handle, Loader, build_loader, bytes_or_path
from shardpipe.storage.fetch import Fetcher


@dataclass(frozen=True, repr=False)
class LoadAudio(Loader):
    """Where `offset` or `duration` is a name, that column follows the files."""

    sample_rate: int | None
    mono: bool
    offset: float | str | None
    duration: float | str | None

    def __call__(self, files: Any, *columns: Any, seeds: Any) -> list[Tensor | None]:
        files, given = list(map(bytes_or_path, files)), list(columns)
        durations = given[-1] if isinstance(self.duration, str) else [self.duration] * len(files)
        offsets = given[0] if isinstance(self.offset, str) else [self.offset] * len(files)

        def load(row: int) -> Tensor:
            offset = _seconds(offsets[row], "offset") or 0.0
            return self._load(files[row], offset, _seconds(durations[row], "duration"))

        return self.for_each_file(load, files)

    def _load(self, file: Any, offset: float, duration: float | None) -> Tensor:
        with self._open(file, whole=not offset and duration is None) as handle:
            options = self.sample_rate, self.mono, offset, duration
            return torch.from_numpy(decode_audio(handle, *options))

    def _open(self, file: Any, whole: bool) -> AbstractContextManager[BinaryIO]:
        if isinstance(file, bytes):
            return as_file(file)
        if whole and self.fetcher.any_remote([file]):
            return as_file(self.fetcher.read(file))
        found = self.fetcher.find(file)
        return Handle(found).lend() if found.remote else found.open()


def _seconds(value: Any, option: str) -> float | None:
    value = value.item() if isinstance(value, Tensor) and not value.ndim else value
    if value is None:
        return None
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"load_audio({option}) must be seconds, 0 or more; got {value!r:.60}")
    return float(value)


def build_load_audio(
    node: Node,
    input_col: Any,
    output_col: Any,
    fetcher: Fetcher,
    sample_rate: int | None,
    mono: bool,
    offset: Any,
    duration: Any,
) -> Node:
    import_extra("soundfile", "audio")
    if sample_rate is not None:
        sample_rate = integer(sample_rate, "load_audio(sample_rate)", 1)
    parts = {"offset": offset, "duration": duration}
    names = [own for own in parts.values() if isinstance(own, str)]
    offset, duration = (v if isinstance(v, str) else _seconds(v, k) for k, v in parts.items())
    load = LoadAudio(fetcher, sample_rate, bool(mono), offset, duration)
    return build_loader(node, "load_audio", load, input_col, names, output_col)
