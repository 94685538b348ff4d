"""Stages that change how a plan runs, and never what it gives. The runtime acts on them."""

from __future__ import annotations

import multiprocessing
from collections.abc import Mapping
from typing import Any

from shardpipe.core.errors import integer
from shardpipe.core.node import RowStage, format_call, stage


@stage
class Prefetch(RowStage):
    buffer_size: int | None
    threads: int | None
    processes: int | None
    start_method: str | None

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

    def __repr__(self) -> str:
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
class Progress(RowStage):
    options: Mapping[str, Any]
