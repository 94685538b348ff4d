"""From a public `Source` to the form that the runner reads."""

from __future__ import annotations

from shardpipe.core.source import Source
from shardpipe.formats.custom.calls import Caller
from shardpipe.formats.custom.regions import RegionSource
from shardpipe.formats.custom.source import CustomSource, Description


def adapt(source: Source, reader: str | None = None) -> CustomSource:
    """`reader` is the function that made it, if it is built in."""
    caller = Caller(source)
    kind = RegionSource if caller.has("read_region") else CustomSource
    return kind(caller, Description(caller, reader))
