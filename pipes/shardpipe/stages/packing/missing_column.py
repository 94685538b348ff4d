"""Telling a file that lacks the packed column from one that has some empty documents."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from shardpipe.core.block import Ints
from shardpipe.core.protocols import Reading, positions
from shardpipe.execution.locate import locate
from shardpipe.formats.records.spans import SpanSource


@dataclass(eq=False)
class Presence:
    """A reader with `columns=` gives None for a missing key, which `pack` takes for empty."""

    name: str
    _passed: set[str] = field(default_factory=set)  # paths

    def doubts(self, node: Reading) -> bool:
        return isinstance(node.source, SpanSource) and self.name in (node.source.columns or ())

    def check(self, node: Reading, empty: Ints) -> None:
        """Raise if one of these rows is in a file in which no row has the column."""
        if isinstance(node.source, SpanSource) and self.doubts(node):
            spans = node.source.spans
            for number in np.unique(spans.place(empty)[0]).tolist():
                if (path := spans.files[number].path) not in self._passed:
                    whole = replace(node, source=replace(node.source, columns=None))
                    self._search(whole, path, *spans.firsts[number : number + 2].tolist())
                    self._passed.add(path)

    def _search(self, whole: Reading, path: str, start: int, stop: int) -> None:
        step = 1
        seen: set[str] = set()
        while start < stop and self.name not in seen:
            block, _, failure, _ = locate(whole, positions(start, min(start + step, stop), 0)).run()
            rows = block.rows() + [None] * bool(failure)  # a bad row fails in its own turn
            seen.update(*(row for row in rows if isinstance(row, dict)))
            start, step = start + len(rows), min(2 * step, 256)
        if seen and self.name not in seen:
            raise ValueError(
                f"{path} has no column {self.name!r} to pack; it has {sorted(seen)[:20]}. "
                "Leave that file out, or read it apart and rename its column with map()"
            )
