"""The index that `write` leaves with its parts, which spares their readers the scan."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from shardpipe.formats.records.json_rows import JsonSource
from shardpipe.formats.records.megatron import MegatronSource, megatron_files
from shardpipe.formats.records.tar import TarSource
from shardpipe.storage.destinations import find_destination
from shardpipe.storage.indexes.building import Build
from shardpipe.storage.indexes.portable import Location
from shardpipe.storage.names import reader_for
from shardpipe.storage.paths import Options, find_files
from shardpipe.storage.progress import index_beside

_SPANS = {kind.reader: kind for kind in (JsonSource, TarSource, MegatronSource)}


def index_parts(paths: Sequence[str], options: Options, whole: bool) -> None:
    """Scan those of these parts that no rank has. If they are the `whole`, finish the index."""
    reader = reader_for(paths[0]) if paths else None
    if reader not in (*_SPANS, "read_parquet"):
        return
    try:
        megatron = reader == "read_megatron"
        files = megatron_files(paths, options) if megatron else find_files(paths, (), options)
        root = Location.above(files[0])
        location = root.below(index_beside(files[0].path) or "")
        build = Build(files, root, location, {"reader": reader, "patterns": ["*"]})
        if reader in _SPANS:
            _SPANS[reader].over(build)
        else:
            from shardpipe.formats.tables.parquet import Parquet

            Parquet(build, paths, None, None)
        if whole:
            build.save()
            find_destination(location.path, options).remove_drafts()  # of a run that was killed
            (folder := find_destination(f"{location.path}entries", options)).remove_drafts()
            for name in {*folder.list()} - build.entry_names:  # those of parts that were replaced
                if not name.startswith("."):
                    folder.remove(name)
    except (OSError, ValueError) as error:
        logging.getLogger("shardpipe").warning("write: the parts have no index: %s", error)
