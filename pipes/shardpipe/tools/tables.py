"""Reports as aligned columns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from shardpipe.pretty import Doc, vcat


def table(header: Sequence[str], rows: Iterable[Sequence[str]], align: str = "") -> Doc:
    """`align` has "<" or ">" for each column; the default is left."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = align.ljust(len(header), "<")
    return vcat("  ".join(map("{:{}{}}".format, line, sides, widths)).rstrip() for line in lines)


def shortened(call: str, width: int) -> str:
    return call if len(call) <= width else f"{call[: width - 4]}...)"
