"""Raising a row's failure in the consumer's thread, or counting it as skipped."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from typing import NoReturn

import numpy as np

from shardpipe.core.blocks.holes import Holed
from shardpipe.core.chunk import Chunk
from shardpipe.core.errors import add_context
from shardpipe.execution.task import Failure, Skip

_log = logging.getLogger("shardpipe")


def fail(failure: Failure, place: str) -> NoReturn:
    add_context(failure.error, f"in {failure.stage}, on {place}{failure.spent}")
    raise failure.error


class Skips:
    """One pass's count. With `keep_step`, an output that is missing would unbalance the ranks."""

    def __init__(self, keep_step: bool = False) -> None:
        self._keep_step, self._counts = keep_step, Counter[str]()

    def passed(self, chunk: Chunk, block: Holed) -> Iterator[Chunk]:
        """The rows that are there, up to the first failure that cannot be skipped."""
        start, absent = 0, (~block.present & self._keep_step).tolist()
        for stop in [
            *compress(range(len(block)), map(any, zip(block.skipped, absent, strict=True))),
            len(block),
        ]:
            part = block.cut(start, stop)
            assert isinstance(part, Holed)
            if len(part.values):
                rows = start + np.flatnonzero(part.present)
                yield replace(chunk.keep(rows), block=part.values)
            if stop < len(block) and not block.skipped[stop]:
                raise ValueError(
                    f"exclude leaves nothing of {chunk.where(stop)}, so this rank would be a step "
                    "short; pass over that step on all ranks with advance()"
                )
            for skip in block.skipped[stop] if stop < len(block) else ():
                self._count(
                    skip, skip.failure.place or chunk.where(stop), bool(block.present[stop])
                )
            start = stop

    def _count(self, skip: Skip, place: str, delivered: bool) -> None:
        budget, failure = skip
        if failure.spent:
            fail(failure, place)
        self._counts[budget.site] += 1
        if self._counts[budget.site] > budget.limit:
            fail(failure._replace(spent=budget.spent), place)
        if self._keep_step and not delivered:
            fail(failure, f"{place}; skipping it would leave this rank a whole step short")
        error = f"{type(failure.error).__name__}: {failure.error}"
        _log.warning("skipped %s, which failed in %s: %s", place, failure.stage, error)
