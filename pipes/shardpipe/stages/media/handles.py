"""Sound and video files, as bytes in a row or at a path, for decoders that read parts of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, BinaryIO, TypeVar, cast

from shardpipe.core.errors import add_context
from shardpipe.core.node import Node, format_call, stage
from shardpipe.core.transform import Transform
from shardpipe.execution.cores import ThreadPool, for_each
from shardpipe.stages.apply import Apply, build_apply
from shardpipe.storage.fetch import Fetcher
from shardpipe.storage.files import File
from shardpipe.storage.remote import redacted
from shardpipe.storage.streams import Ranges

T = TypeVar("T")
_FIRST_READ, _LARGEST_READ = 2**16, 2**23  # bytes
_REMOTE_SLICE = 2**27


@dataclass(frozen=True, repr=False)
class Loader(Transform):
    """A transform of files. A subclass's fields are its options."""

    fetcher: Fetcher
    pool: ThreadPool = field(default_factory=partial(ThreadPool, None), init=False, compare=False)

    cost, random = "nogil", False

    def __repr__(self) -> str:
        options = {own.name: getattr(self, own.name) for own in fields(self)[2:]}
        return format_call("", root=self.fetcher, **options)[1:-1]

    def for_each_file(self, fn: Callable[[int], T], files: Sequence[Any]) -> list[T | None]:
        """`fn(row)` for the rows that are not None, side by side. An error names its file."""
        paths = {
            row: self.fetcher.resolve(file)
            for row, file in enumerate(files)
            if not isinstance(file, bytes | None)
        }

        def call(row: int) -> T | None:
            try:
                return None if files[row] is None else fn(row)
            except ValueError as error:
                if row in paths:
                    add_context(error, f"in {redacted(paths[row])}")
                raise

        remote = any("://" in path for path in paths.values())
        return (for_each if remote else self.pool.map)(call, range(len(files)))


@stage
class Loading(Apply):
    fn: Loader

    @property
    def slice_bytes(self) -> int:
        # A store gets requests for one slice's files at a time.
        return _REMOTE_SLICE if "://" in self.fn.fetcher.root else super().slice_bytes

    def finish(self) -> None:
        self.fn.pool.close()


def build_loader(
    node: Node,
    name: str,
    load: Loader,
    files: Any,
    others: Sequence[str],
    output_col: Any,
    seed: int = 0,
) -> Node:
    """The results replace the column `files` by default. The `others` are only read."""
    if isinstance(files, list | tuple) or (files is None and others):
        raise TypeError(f"{name}(input_col) must be one column, got {files!r}")
    if node.traits.kind == "batch" or node.info.batch_axes:
        raise TypeError(f"{name} takes single rows; put it before the batches are made")
    inputs, output = (
        [files, *others] if others else files,
        files if output_col is None else output_col,
    )
    return build_apply(node, [load], inputs, output, seed, name, lambda _: Loading)


def bytes_or_path(value: Any) -> Any:
    """A Hugging Face struct has either."""
    if isinstance(value, Mapping) and {"bytes", "path"} & value.keys():
        value = value.get("path") if value.get("bytes") is None else value["bytes"]
    return bytes(value) if isinstance(value, bytearray | memoryview) else value


class Handle:
    """A file of which `head` is in memory. With no `file`, that is all of it."""

    def __init__(self, file: File | None, head: bytes = b"") -> None:
        self._file, self._head, self.size = file, head, file.size if file else len(head)
        self._start, self._data, self._blank = 0, b"", range(0)
        self._error: BaseException | None = None

    def read(self, start: int, stop: int) -> bytes:
        rest = self._file.read(max(start, len(self._head)), stop) if self._file else b""
        return self._head[start:stop] + rest

    def blank(self, start: int, stop: int) -> None:
        """Let a decoder have zeros for these bytes from now on."""
        self._blank = range(start, stop)

    @contextmanager
    def lend(self) -> Iterator[BinaryIO]:
        """A file for a decoder. A failure to fetch is raised afterwards, before any other."""
        try:
            yield cast(BinaryIO, Ranges(self._read_buffered, self.size))
        finally:
            if self._error:
                raise self._error from None

    def _read_buffered(self, at: int, stop: int) -> bytes:
        """It fetches more at a time while reads go forward."""
        if at < 0 or self._error:
            return b""
        if at in self._blank:
            return bytes(min(stop, self._blank.stop) - at)
        end = self._start + len(self._data)
        if at < self._start or stop > end:
            held = self._data[at - self._start :] if self._start <= at <= end else b""
            onward = self._start <= at <= end + _FIRST_READ
            ahead = min(max(2 * len(self._data) * onward, _FIRST_READ), _LARGEST_READ)
            try:
                self._data = held + self.read(at + len(held), max(stop, at + ahead))
            except BaseException as error:  # a C library would lose it, and blame the file
                self._error = error
                return b""
            self._start = at
        return self._data[at - self._start : stop - self._start]
