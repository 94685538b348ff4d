"""The readers with `index=False`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from shardpipe.core.node import Node
from shardpipe.core.protocols import Reading
from shardpipe.formats.records.spans import chosen, require_columns, search_columns
from shardpipe.formats.streamed.interleave import Format, Interleave
from shardpipe.formats.streamed.listing import FileNames, LazyFiles
from shardpipe.storage.names import suffixes
from shardpipe.storage.paths import Options, Paths

_SEARCHED_ROWS = 10_000


def stream_files(
    reader: str,
    path: Paths,
    columns: Sequence[str] | None,
    storage_options: Options,
    encoding: str = "utf-8",
    filters: Any = None,
) -> Node:
    """The plan that `reader` gives with `index=False` and these arguments."""
    names = chosen(reader, columns)
    files = LazyFiles(path, suffixes(reader), storage_options, encoding)

    def interleave(format: Format, selection: str = "") -> Node:
        return Interleave((Reading((), FileNames(reader, files, selection)),), format)

    if reader == "read_parquet":
        from shardpipe.formats.streamed.parquet import DecodeText, Groups

        groups = Groups(files[0], files.folders(path), names, filters)
        test = re.sub(r"\s+", " ", str(groups.filter))
        return DecodeText((interleave(groups, "" if filters is None else f"; rows where {test}"),))

    from shardpipe.formats.records.json_rows import parse_json
    from shardpipe.formats.streamed.records import Lines, ParseLines, Samples

    if reader == "read_tar":
        search_columns(names or (), _read_rows(Samples(None), files), dict, _SEARCHED_ROWS)
        return interleave(Samples(names))
    if reader == "read_text":
        require_columns(names, ["text"], reader)
        return ParseLines((interleave(Lines(False)),), False, names)
    folders = files.folders(path)[0]
    stored = [name for name in names or () if not any(name in own for own in folders)]
    search_columns(stored, _read_rows(Lines(True), files), parse_json, _SEARCHED_ROWS)
    return ParseLines((interleave(Lines(True, folders)),), True, names)


def _read_rows(format: Format, files: LazyFiles) -> Iterator[Any]:
    for number, file in enumerate(files):
        for run in format.runs(file, number, None):
            yield from run.block.rows() if run else ()
