"""Choosing a format by a path's suffix, and writing one file of it."""

from __future__ import annotations

import gzip
import inspect
import io
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, BinaryIO

from shardpipe.core.chunk import Chunk
from shardpipe.execution.sections import converted
from shardpipe.formats.writing.sink import Sink
from shardpipe.storage.atomic import atomic_write, remove_stale_temps, synced
from shardpipe.storage.streams import COMPRESSIONS, codec

_SINKS = {
    ".jsonl": "records.jsonl_writer:JsonLines",
    ".ndjson": "records.jsonl_writer:JsonLines",
    ".csv": "tables.csv_writer:Csv",
    ".tsv": "tables.csv_writer:Tsv",
    ".parquet": "tables.writer:Parquet",
    ".arrow": "tables.writer:Arrow",
    ".feather": "tables.writer:Arrow",
    ".npy": "arrays.writer:Npy",
    ".bin": "arrays.writer:Tokens",
    ".tar": "records.tar_writer:Tar",
    ".png": "writing.sheet:Sheet",
}
_GATHERED_BYTES = 2**20


class OutputFile:
    """A path and its format's options, checked."""

    def __init__(self, path: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        if "://" in (text := os.fspath(path).removeprefix("file://")):
            scheme = text.partition("://")[0]
            raise ValueError(f"write takes a local path, got a {scheme} URL; copy the files after")
        self.path, self.options = Path(text).expanduser(), options
        name = self.path.name.lower()
        self._compression = COMPRESSIONS.get(last := os.path.splitext(name)[1])
        stem, suffix = os.path.splitext(name.removesuffix(last) if self._compression else name)
        if suffix not in _SINKS:
            raise ValueError(
                f"cannot tell a format by the name {text!r}; end it in one of {', '.join(_SINKS)}"
            )
        self.stem, self.suffix = self.path.name[: len(stem)], self.path.name[len(stem) :]
        self._kind: type[Sink] = resolve_name(f"shardpipe.formats.{_SINKS[suffix]}")
        if self._compression and not self._kind.compressible:
            raise ValueError(f"a {suffix} file is read in place; leave out the {last}")
        known = list(inspect.signature(self._kind).parameters)[1:]
        if odd := [name for name in options if name not in known]:
            raise TypeError(f"a {suffix} file has no option {odd[0]!r}; it has {known or 'none'}")
        self._kind(io.BytesIO(), **options).close()

    def fill(self, handle: BinaryIO, chunks: Iterable[Chunk], known: bytes = b"") -> Sink:
        """Write a whole file. `known` is what the data set's other parts agree on."""
        with ExitStack() as stack:
            out: Any = handle
            if self._compression == "gzip":  # with no name or time, so that reruns are equal
                out = stack.enter_context(gzip.GzipFile("", "wb", 6, handle, mtime=0))
            elif self._compression:
                out = stack.enter_context(codec(self._compression).open(handle, "wb"))
            sink = stack.enter_context(closing(self._kind(out, **self.options)))
            if known:
                sink.adopt(known)
            for encoded in converted(chunks, sink.encode, _GATHERED_BYTES, f"writing {self.path}"):
                sink.put(encoded)
            sink.finish()
        synced(handle)
        return sink

    def write(self, chunks: Iterable[Chunk], overwrite: bool) -> str:
        """Write the one file, which appears whole or not at all."""
        path = self.path
        if path.exists() and not path.is_file():
            raise FileExistsError(f"{path} is there, and is no plain file; choose another name")
        self._check_free(overwrite)
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_stale_temps(path.parent, path.name)
        with atomic_write(path) as handle:
            self.fill(handle, chunks)
            self._check_free(overwrite)
        return str(path)

    def _check_free(self, overwrite: bool) -> None:
        if not overwrite and os.path.lexists(self.path):
            raise FileExistsError(f"{self.path} exists; choose another name, or ask to overwrite")
