"""Choosing a format by a path's suffix, and writing one file of it."""

from __future__ import annotations

import gzip
import inspect
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from shardpipe.core.chunk import Chunk
from shardpipe.execution.sections import converted
from shardpipe.formats.writing.sink import Sink
from shardpipe.storage.destinations import find_destination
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
    ".idx": "arrays.writer:Megatron",
    ".tar": "records.tar_writer:Tar",
    ".png": "writing.sheet:Sheet",
}
_GATHERED_BYTES = 2**20


class OutputFile:
    """A path and its format's options, checked."""

    def __init__(self, path: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        self.options = dict(options)
        target = find_destination(path, self.options.pop("storage_options", None))
        self.folder, self.name, self.path = target.parent, target.name, str(target)
        name = self.name.lower()
        self._compression = COMPRESSIONS.get(last := os.path.splitext(name)[1])
        stem, suffix = os.path.splitext(name.removesuffix(last) if self._compression else name)
        if suffix not in _SINKS:
            raise ValueError(
                f"cannot tell a format by the name {self.path!r}; end it in one of "
                f"{', '.join(_SINKS)}"
            )
        self.stem, self.suffix = self.name[: len(stem)], self.name[len(stem) :]
        self._kind: type[Sink] = resolve_name(f"shardpipe.formats.{_SINKS[suffix]}")
        if self._compression and not self._kind.compressible:
            raise ValueError(f"a {suffix} file is read in place; leave out the {last}")
        files = len(self.name_files(self.stem))
        known = list(inspect.signature(self._kind).parameters)[files:]
        if odd := [name for name in self.options if name not in known]:
            raise TypeError(f"a {suffix} file has no option {odd[0]!r}; it has {known or 'none'}")
        self._kind(*(io.BytesIO() for _ in range(files)), **self.options).close()

    def name_files(self, stem: str) -> list[str]:
        """The file of this stem, and any that its format keeps beside it."""
        return [stem + suffix for suffix in (self.suffix, *self._kind.companions)]

    def locate(self, name: str) -> str:
        return str(self.folder / name) if self.folder.remote else str(Path(self.folder.path, name))

    @contextmanager
    def writing(self, stem: str, chunks: Iterable[Chunk], known: bytes = b"") -> Iterator[Sink]:
        """Write a file, which appears when the block ends. `known` is what other parts agree on."""
        names = self.name_files(stem)
        with ExitStack() as files:
            handles: list[Any] = [files.enter_context(self.folder.writing(name)) for name in names]
            with ExitStack() as stack:
                if self._compression == "gzip":  # with no name or time, so that reruns are equal
                    handles[0] = stack.enter_context(gzip.GzipFile("", "wb", 6, handles[0], 0))
                elif self._compression:
                    handles[0] = stack.enter_context(
                        codec(self._compression).open(handles[0], "wb")
                    )
                sink = stack.enter_context(closing(self._kind(*handles, **self.options)))
                if known:
                    sink.adopt(known)
                doing = f"writing {self.path}"
                for encoded in converted(chunks, sink.encode, _GATHERED_BYTES, doing):
                    sink.put(encoded)
                sink.finish()
            yield sink
            if names[1:]:  # they come first, and a kill must not leave them beside an old file
                self.folder.remove(names[0])

    def write(self, chunks: Iterable[Chunk], overwrite: bool) -> str:
        """Write the one file, which appears whole or not at all."""
        self._check_free(overwrite)
        self.folder.remove_drafts(self.stem)
        with self.writing(self.stem, chunks):
            self._check_free(overwrite)
        return self.path

    def _check_free(self, overwrite: bool) -> None:
        for name in self.name_files(self.stem):
            path, remote = self.locate(name), self.folder.remote
            if not remote and os.path.exists(path) and not os.path.isfile(path):
                raise FileExistsError(f"{path} is there, and is no plain file; choose another name")
            if not overwrite and (self.folder.find(name) if remote else os.path.lexists(path)):
                raise FileExistsError(f"{path} exists; choose another name, or ask to overwrite")
