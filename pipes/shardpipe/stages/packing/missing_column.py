"""Telling a file that lacks the packed column from one that has some empty documents."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import cast

import numpy as np

from shardpipe.core.block import Ints
from shardpipe.core.errors import Interrupted
from shardpipe.core.node import Node
from shardpipe.core.protocols import Context, positions
from shardpipe.formats.records.spans import ReadSpans


@dataclass(eq=False)
class Presence:
    """A reader with `columns=` gives None for a missing key, which `pack` takes for empty."""

    name: str
    _passed: set[str] = field(default_factory=set)  # paths

    def doubts(self, source: Node) -> bool:
        return isinstance(source, ReadSpans) and self.name in (source.columns or ())

    def check(self, source: Node, empty: Ints) -> None:
        """Raise if one of these rows is in a file in which no row has the column."""
        if isinstance(source, ReadSpans) and self.doubts(source):
            for number in np.unique(source.spans.place(empty)[0]).tolist():
                if (path := source.spans.files[number].path) not in self._passed:
                    self._search(source, path, *source.file_offsets[number : number + 2].tolist())
                    self._passed.add(path)

    def _search(self, source: ReadSpans, path: str, start: int, stop: int) -> None:
        whole, step = replace(source, columns=None), 1
        seen: set[str] = set()
        while start < stop and self.name not in seen:
            at = positions(start, min(start + step, stop), 0)
            try:
                rows = whole.apply((), cast(Context, SimpleNamespace(at=at, offsets=()))).rows()
            except Interrupted as bad:  # that row fails in its own turn
                rows = [*bad.done.rows(), None]
            seen.update(*(row for row in rows if isinstance(row, dict)))
            start, step = start + len(rows), min(2 * step, 256)
        if seen and self.name not in seen:
            raise ValueError(
                f"{path} has no column {self.name!r} to pack; it has {sorted(seen)[:20]}. "
                "Leave that file out, or read it apart and rename its column with map()"
            )
