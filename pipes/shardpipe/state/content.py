"""Telling a state's data from other files of the same names and sizes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node
from shardpipe.core.protocols import Choice, Reading


class Content:
    """A sample of each source's files, by the inputs that lead to it. It is read once."""

    def __init__(self, plan: Node, read_sample: Callable[[Any], str]) -> None:
        self._plan, self._read_sample = plan, read_sample
        self._samples: dict[str, str] = {}
        self._absent: dict[str, str] = {}  # those of sources that have left a mix

    @cached_property
    def _sources(self) -> list[tuple[str, Reading]]:
        return list(_find_sources(self._plan, ""))

    def _sample(self, route: str, source: Reading) -> str:
        if route not in self._samples:
            files = self._read_sample(source.files) if source.files else ""
            self._samples[route] = files + (source.source.sample() if source.source.sampled else "")
        return self._samples[route]

    def save(self) -> dict[str, str]:
        try:
            return self._absent | {
                route: self._sample(route, node) for route, node in self._sources
            }
        except OSError as error:  # a job saves its state precisely when its store fails
            logging.getLogger("shardpipe").info("the state has no sample of the data: %s", error)
            return self._absent | self._samples

    def check(self, saved: Mapping[str, str]) -> None:
        present = dict(self._sources)
        absent = {route: own for route, own in saved.items() if route and route not in present}
        renamed = {sample: route for route, sample in absent.items()}
        for route, source in self._sources:
            new = route not in saved and renamed
            if new and (old := renamed.get(self._sample(route, source))):
                raise ValueError(
                    f"mix's source {route[1:]!r} at {source.site} has the data of {old[1:]!r}, and "
                    f"would start it again from its first row. Name it {old[1:]!r} to go on where "
                    "it was; or, if its rows are other ones, keep that source with the weight 0"
                )
            if route in saved and saved[route] != self._sample(route, source):
                by_rows = source.source.sampled
                what, same = ("rows", "number") if by_rows else ("files", "names and sizes")
                raise ValueError(
                    f"the state is from other data: the {what} of {source!r} at {source.site} have "
                    f"the same {same}, but other contents. Read the {what} that it was "
                    "saved on, or start afresh with set_epoch()"
                )
        self._absent = absent


def _find_sources(node: Node, route: str) -> Iterator[tuple[str, Reading]]:
    if isinstance(node, Reading) and (node.files or node.source.sampled):
        yield route, node
    for number, source in enumerate(node.inputs):
        label = node.labels[number] if isinstance(node, Choice) else ""
        named = label or len(node.inputs) > 1
        yield from _find_sources(source, f"{route}/{label or number}" if named else route)
