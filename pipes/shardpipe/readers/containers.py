"""Readers of the formats that loaders convert data to."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from shardpipe.core.protocols import Reading
from shardpipe.formats.records.mds import mds_source
from shardpipe.formats.records.megatron import MegatronSource, megatron_files
from shardpipe.formats.records.spans import chosen, require_columns
from shardpipe.pipe import Pipe
from shardpipe.stages.widen import Widen
from shardpipe.storage.indexes.finding import Index, data_files
from shardpipe.storage.paths import Options, Paths


def read_megatron(
    prefix: Paths,
    *,
    columns: Sequence[str] | None = None,
    index: Index = None,
    storage_options: Options = None,
) -> Pipe[dict[str, Tensor]]:
    """Documents `{"input_ids": int64[n]}` of `prefix.bin` and `prefix.idx`, or of many pairs."""
    require_columns(chosen("read_megatron", columns), ["input_ids"], "Megatron's format")
    find = partial(megatron_files, options=storage_options)
    source = MegatronSource.over(data_files("read_megatron", prefix, index, storage_options, find))
    return Pipe(Widen((Reading((), source),), "input_ids"))


def read_mds(
    path: Paths, *, columns: Sequence[str] | None = None, storage_options: Options = None
) -> Pipe[dict[str, Any]]:
    """The samples of Mosaic's MDS folders. Images stay bytes until `decode`; no pickles."""
    return Pipe(Reading((), mds_source(path, columns, storage_options)))


def read_tfrecord(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    raw: bool = False,
    index: Index = None,
    storage_options: Options = None,
) -> Pipe[dict[str, Any]]:
    """The features of each Example or SequenceExample; with `raw`, `{"data": bytes}`."""
    from shardpipe.formats.records.tfrecord import tfrecord_source

    return Pipe(Reading((), tfrecord_source(path, columns, raw, storage_options, index)))


def read_cache(
    path: str | os.PathLike[str], key: str | None = None, *, storage_options: Options = None
) -> Pipe[Any]:
    """The rows that `cache(path, key)` stored, without the files and functions that made them."""
    from shardpipe.formats.cache.manifest import find_manifest
    from shardpipe.formats.cache.source import open_cache
    from shardpipe.storage.destinations import find_destination

    found = find_manifest(find_destination(path, storage_options).absolute(), key)
    return Pipe(Reading((), open_cache(*found)))
