"""Immutable blocks of text that stack, attach and indent.

>>> print(text("mix(") >> vcat(["web,", "code"]) >> ")")
mix(web,
    code)
>>> print("batch" + text("shuffle").indent(2))
batch
  shuffle
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import final

__all__ = ["Doc", "hcat", "text", "vcat"]


@final
@dataclass(frozen=True, slots=True)
class Doc:
    """A block of lines. `Doc()` has none, and changes nothing under `+` or `>>`."""

    lines: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.lines, tuple) or any("\n" in line for line in self.lines):
            raise ValueError(f"Doc takes a tuple of single lines, got {self.lines!r}; use text()")

    def indent(self, n: int) -> Doc:
        """Move every line `n` columns to the right."""
        if n < 0:
            raise ValueError(f"cannot indent by a negative amount, got {n}")
        return Doc(tuple(" " * n + line for line in self.lines))

    def __add__(self, other: Doc | str) -> Doc:
        return vcat((self, other)) if isinstance(other, Doc | str) else NotImplemented

    def __radd__(self, other: str) -> Doc:
        return vcat((other, self)) if isinstance(other, str) else NotImplemented

    def __rshift__(self, other: Doc | str) -> Doc:
        return hcat((self, other)) if isinstance(other, Doc | str) else NotImplemented

    def __rrshift__(self, other: str) -> Doc:
        return hcat((other, self)) if isinstance(other, str) else NotImplemented

    def __str__(self) -> str:
        # A blank line keeps its indentation until now, because `>>` may still attach to it.
        return "\n".join(line if line.strip(" ") else "" for line in self.lines)


def text(string: str) -> Doc:
    """The block with the lines of `string`."""
    if not isinstance(string, str):
        raise TypeError(f"expected text, got {string!r}; convert it with str()")
    return Doc(tuple(string.split("\n")))


def vcat(docs: Iterable[Doc | str]) -> Doc:
    """Stack blocks from top to bottom."""
    return Doc(tuple(line for doc in _blocks(docs) for line in doc.lines))


def hcat(docs: Iterable[Doc | str]) -> Doc:
    """Start each block where the one before ends, with its other lines under that point."""
    lines: list[str] = []
    for doc in _blocks(docs):
        if doc.lines:
            start = lines.pop() if lines else ""
            lines.append(start + doc.lines[0])
            lines.extend(" " * len(start) + line for line in doc.lines[1:])
    return Doc(tuple(lines))


def _blocks(docs: Iterable[Doc | str]) -> list[Doc]:
    if isinstance(docs, str):
        raise TypeError(f"expected several blocks, got the string {docs!r}; use text()")
    return [doc if isinstance(doc, Doc) else text(doc) for doc in docs]
