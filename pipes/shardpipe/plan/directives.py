"""Stages that say how a plan is to run. The runner acts on them."""

from __future__ import annotations

import multiprocessing
from collections.abc import Mapping
from dataclasses import field
from typing import Any, NamedTuple

from shardpipe.core.errors import integer
from shardpipe.core.node import INCIDENTAL, TRANSPARENT, Node, format_call, stage


@stage
class Prefetch(Node):
    buffer_size: int | None
    threads: int | None
    processes: int | None
    start_method: str | None

    traits = TRANSPARENT

    def __post_init__(self) -> None:
        for name, least in ("buffer_size", 1), ("threads", 0), ("processes", 0):
            if getattr(self, name) is not None:
                integer(getattr(self, name), f"prefetch({name})", least)
        if self.threads and self.processes:
            raise ValueError(
                f"prefetch takes threads or processes, got {self.threads} and {self.processes}; "
                "call it twice to use both"
            )
        methods = multiprocessing.get_all_start_methods()
        if self.start_method not in (None, *methods):
            raise ValueError(f"start_method must be one of {methods}, got {self.start_method!r}")

    def describe(self) -> str:
        return format_call(
            "prefetch", buffer_size=self.buffer_size, threads=self.threads, processes=self.processes
        )

    @property
    def workers(self) -> int:
        """0 leaves the work to the caller."""
        if self.threads is None and self.processes is None:
            return 1
        return self.threads or self.processes or 0


@stage
class Progress(Node):
    options: Mapping[str, Any]

    traits = TRANSPARENT


class ErrorBudget(NamedTuple):
    """What a task needs of a `skip_errors`. Unlike the node, it can go to a pool before it."""

    site: str
    limit: int

    @property
    def spent(self) -> str:
        return f"; skip_errors at {self.site} has already skipped its {self.limit}"


@stage
class SkipErrors(Node):
    limit: int = field(metadata=INCIDENTAL)

    @property
    def budget(self) -> ErrorBudget:
        return ErrorBudget(self.site, self.limit)

    def describe(self) -> str:
        return f"skip_errors({self.limit})"
