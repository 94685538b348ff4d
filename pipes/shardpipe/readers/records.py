"""Readers of arrays, lines, archives, and the formats that loaders convert data to."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from numpy.typing import DTypeLike
from torch import Tensor

from shardpipe.core.errors import integer
from shardpipe.core.protocols import Reading
from shardpipe.formats.arrays.fixed import NpySource, TokenSource, npy_records, token_windows
from shardpipe.formats.memory import by_name
from shardpipe.formats.records.mds import mds_source
from shardpipe.formats.records.megatron import MegatronSource, megatron_files
from shardpipe.formats.records.spans import chosen, require_columns
from shardpipe.formats.records.tar import TarSource
from shardpipe.pipe import Pipe
from shardpipe.readers.streamed import stream_files
from shardpipe.stages.widen import Widen
from shardpipe.storage.indexes.finding import Index, data_files
from shardpipe.storage.paths import Options, Paths, entries

Rows = Pipe[dict[str, Any]]
Names = Sequence[str] | None


def read_npy(
    path: Paths | None = None, *, storage_options: Options = None, **columns: Paths
) -> Pipe[Any]:
    """Slices of the first axis of .npy files, read in place; or dicts of them, by column.

    Beside `path`, `index=` names a portable index. Without it, that is a column like any other.
    """
    index: Any = None if path is None else columns.pop("index", None)
    paths = by_name("read_npy", path, columns)
    records = {name: npy_records(each, storage_options, index) for name, each in paths.items()}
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
    return Pipe(Widen((Reading((), TokenSource({"input_ids": windows})),), "input_ids"))


def read_jsonl(
    path: Paths,
    *,
    columns: Names = None,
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
    columns: Names = None,
    encoding: str = "utf-8",
    index: Index = None,
    storage_options: Options = None,
) -> Pipe[Any]:
    """The items of each file's array, or of the array under the key or keys in `field`.

    Any other file gives a row for each whole value in it. With `orient="index"`, an object gives
    a row for each key, which is put in `__key__`.
    """
    from shardpipe.formats.records.json_rows import JsonSource

    if index is False and field is None and orient is None:
        return Pipe(stream_files("read_jsonl", path, columns, storage_options, encoding))
    files = data_files("read_jsonl", given := entries(path), index, storage_options, None, encoding)
    return Pipe(Reading((), JsonSource.under(files, columns, field, orient).checked(given)))


def read_text(
    path: Paths,
    *,
    columns: Names = None,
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
    path: Paths, *, columns: Names = None, index: Index = None, storage_options: Options = None
) -> Rows:
    """WebDataset samples, `{"__key__": str, extension: bytes}`: a shard's members with one key.

    With `columns`, a row has just those keys, and None for a member that it lacks.
    """
    if index is False:
        return Pipe(stream_files("read_tar", path, columns, storage_options))
    files = data_files("read_tar", path, index, storage_options)
    return Pipe(Reading((), TarSource.over(files, columns)))


def read_megatron(
    prefix: Paths, *, columns: Names = None, index: Index = None, storage_options: Options = None
) -> Pipe[dict[str, Tensor]]:
    """Documents `{"input_ids": int64[n]}` of `prefix.bin` and `prefix.idx`, or of many pairs."""
    require_columns(chosen("read_megatron", columns), ["input_ids"], "Megatron's format")
    find = partial(megatron_files, options=storage_options)
    source = MegatronSource.over(data_files("read_megatron", prefix, index, storage_options, find))
    return Pipe(Widen((Reading((), source),), "input_ids"))


def read_mds(
    path: Paths, *, columns: Names = None, index: Index = None, storage_options: Options = None
) -> Rows:
    """The samples of Mosaic's MDS folders. Images stay bytes until `decode`; no pickles."""
    return Pipe(Reading((), mds_source(path, columns, index, storage_options)))


def read_tfrecord(
    path: Paths,
    *,
    columns: Names = None,
    raw: bool = False,
    index: Index = None,
    storage_options: Options = None,
) -> Rows:
    """The features of each Example or SequenceExample; with `raw`, `{"data": bytes}`."""
    from shardpipe.formats.records.tfrecord import TfrecordSource, tfrecord_files

    if raw and columns is not None:
        raise ValueError("read_tfrecord takes columns= or raw=True, but not both")
    find = partial(tfrecord_files, options=storage_options)
    files = data_files("read_tfrecord", path, index, storage_options, find)
    return Pipe(Reading((), TfrecordSource.over(files, columns, raw=raw)))


def read_cache(
    path: str | os.PathLike[str], key: str | None = None, *, storage_options: Options = None
) -> Pipe[Any]:
    """The rows that `cache(path, key)` stored, without the files and functions that made them."""
    from shardpipe.formats.cache.manifest import find_manifest
    from shardpipe.formats.cache.source import open_cache
    from shardpipe.storage.destinations import find_destination

    found = find_manifest(find_destination(path, storage_options).absolute(), key)
    return Pipe(Reading((), open_cache(*found)))
