"""Readers of arrays, lines, archives and plain files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike
from torch import Tensor

from shardpipe.core.errors import integer
from shardpipe.core.protocols import Reading
from shardpipe.formats.arrays.fixed import NpySource, TokenSource, npy_records, token_windows
from shardpipe.formats.files import FileSource, Listing
from shardpipe.formats.memory import by_name
from shardpipe.formats.records.spans import chosen
from shardpipe.formats.records.tar import TarSource
from shardpipe.pipe import Pipe
from shardpipe.readers.streamed import stream_files
from shardpipe.stages.widen import Widen
from shardpipe.storage.indexes.finding import Index, data_files
from shardpipe.storage.paths import Options, Paths, entries, find_files


def read_npy(
    path: Paths | None = None, *, storage_options: Options = None, **columns: Paths
) -> Pipe[Any]:
    """Slices of the first axis of .npy files, read in place; or dicts of them, by column."""
    paths = by_name("read_npy", path, columns)
    records = {name: npy_records(each, storage_options) for name, each in paths.items()}
    return Pipe(Reading((), NpySource(records)))


def read_tokens(
    path: Paths,
    length: int,
    dtype: DTypeLike | None = None,
    stride: int | None = None,
    *,
    index: Index = None,
    storage_options: Options = None,
) -> Pipe[dict[str, Tensor]]:
    """Windows `{"input_ids": int64[length]}`, `stride` tokens apart, each within one file.

    `dtype` is that of bare files; without it they are uint16, and refused if they look wider.
    One with an llm.c or .npy header states its own.
    """
    length = integer(length, "read_tokens(length)", 1)
    stride = length if stride is None else integer(stride, "read_tokens(stride)", 1)
    windows = token_windows(path, length, dtype, stride, storage_options, index)
    return Pipe(Widen((Reading((), TokenSource(windows)),), "input_ids"))


def read_jsonl(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    encoding: str = "utf-8",
    index: Index = None,
    storage_options: Options = None,
) -> Pipe[Any]:
    """The JSON value on each line that is not blank, as parsed.

    With `columns`, a row has just those keys, and None for one that its line lacks.
    """
    from shardpipe.formats.records.json_rows import JsonSource

    if index is False:
        return Pipe(stream_files("read_jsonl", path, columns, storage_options, encoding))
    files = data_files("read_jsonl", given := entries(path), index, storage_options, None, encoding)
    return Pipe(Reading((), JsonSource.over(files, columns).check_lines().checked(given)))


def read_json(
    path: Paths,
    field: str | Sequence[str] | None = None,
    *,
    orient: str | None = None,
    columns: Sequence[str] | None = None,
    encoding: str = "utf-8",
    index: Index = None,
    storage_options: Options = None,
) -> Pipe[Any]:
    """The items of each file's array, or of the array under the key or keys in `field`.

    Any other file gives a row for each whole value in it. With `orient="index"`, an object gives
    a row for each key, which is put in `__key__`.
    """
    from shardpipe.formats.records.json_rows import json_source

    if index is False and field is None and orient is None:
        return Pipe(stream_files("read_jsonl", path, columns, storage_options, encoding))
    files = data_files("read_jsonl", given := entries(path), index, storage_options, None, encoding)
    return Pipe(Reading((), json_source(files, given, field, orient, columns)))


def read_text(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    encoding: str = "utf-8",
    index: Index = None,
    storage_options: Options = None,
) -> Pipe[dict[str, str]]:
    """`{"text": line}` for each line, blank or not, without its end."""
    from shardpipe.formats.records.lines import TextSource

    if index is False:
        return Pipe(stream_files("read_text", path, columns, storage_options, encoding))
    files = data_files("read_text", path, index, storage_options, None, encoding)
    return Pipe(Reading((), TextSource.over(files, columns)))


def read_tar(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    index: Index = None,
    storage_options: Options = None,
) -> Pipe[dict[str, Any]]:
    """WebDataset samples, `{"__key__": str, extension: bytes}`: a shard's members with one key.

    With `columns`, a row has just those keys, and None for a member that it lacks.
    """
    if index is False:
        return Pipe(stream_files("read_tar", path, columns, storage_options))
    files = data_files("read_tar", path, index, storage_options)
    return Pipe(Reading((), TarSource.over(files, columns)))


def read_files(
    path: Paths, *, columns: Sequence[str] | None = None, storage_options: Options = None
) -> Pipe[dict[str, Any]]:
    """`{"path": str, "data": bytes}` for each file, as stored. A folder gives all below it."""
    names = chosen("read_files", columns) or ("path", "data")
    return Pipe(Reading((), FileSource(Listing(find_files(path, ("",), storage_options)), names)))
