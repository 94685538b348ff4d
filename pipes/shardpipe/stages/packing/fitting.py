"""Which rows, or parts of rows, go together. The results are part of the state format.

Each rule sees only the lengths of some rows. How many outputs it makes never depends on their
order, which is what lets a shuffled plan keep one length in every epoch.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from shardpipe import kernels
from shardpipe.core.block import Ints, offsets_of, spans
from shardpipe.core.node import format_call
from shardpipe.plan.changes import Cutting

_OPEN = 2**14  # pieces fitted at a time, which keeps the list of open packs short
_BUCKET_BATCHES, _BUCKET_ROWS = 8, 64  # that a bucket of lengths should hold
_NARROWEST, _WIDEST = 0.02, 0.12  # a bucket, as a part of its longest; about half becomes padding


class Plan(NamedTuple):
    """Output i is made of the pieces from `offsets[i]` to `offsets[i + 1]`."""

    rows: Ints  # (pieces,)
    starts: Ints  # (pieces,): the first token taken from the row
    counts: Ints  # (pieces,): how many are taken
    offsets: Ints  # (outputs + 1,)

    @property
    def size(self) -> int:
        return len(self.offsets) - 1

    def cut(self, start: int, stop: int) -> Plan:
        offsets = self.offsets[start : stop + 1]
        own = slice(offsets[0], offsets[-1])
        return Plan(self.rows[own], self.starts[own], self.counts[own], offsets - offsets[0])


def _split(lengths: Ints, firsts: Ints, length: int) -> tuple[Ints, Ints, Ints]:
    """Cut rows, whose tokens are numbered from `firsts`, at the multiples of `length`."""
    low = firsts // length
    pieces = np.where(lengths > 0, (firsts + lengths - 1) // length - low + 1, 0)
    rows = np.repeat(np.arange(len(lengths)), pieces)
    file_offsets = spans(low, offsets_of(pieces)) * length - firsts[rows]
    starts = np.maximum(file_offsets, 0)
    return rows, starts, np.minimum(file_offsets + length, lengths[rows]) - starts


def end_to_end(lengths: Ints, length: int, before: int = 0) -> Plan:
    """Packs of rows that follow `before` other tokens. The first and the last may be partial."""
    firsts = offsets_of(lengths)[:-1] + before % length
    rows, starts, counts = _split(lengths, firsts, length)
    return Plan(rows, starts, counts, offsets_of(np.bincount((firsts[rows] + starts) // length)))


def best_fit(lengths: Ints, length: int, overflow: str | None) -> Plan:
    """Longest first, each row goes to the fullest pack that has room for it.

    A pack stands where its longest row stood, so that a shuffle of the rows shuffles the packs.
    """
    if overflow == "drop":
        lengths = np.where(lengths > length, 0, lengths)
    elif overflow != "split":
        lengths = np.minimum(lengths, length)
    rows, starts, counts = _split(lengths, np.zeros_like(lengths), length)
    order = _longest_first(counts)
    heads = np.empty_like(order)
    for part in range(parts := -(-len(order) // _OPEN)):
        own = order[part::parts]
        kernels.packs.fit(counts[own], own.copy(), length, found := np.empty(len(own), np.int64))
        heads[own] = found
    order, sizes = heads.argsort(kind="stable"), np.bincount(heads)
    return Plan(rows[order], starts[order], counts[order], offsets_of(sizes[sizes > 0]))


def _longest_first(lengths: NDArray[Any]) -> Ints:
    if lengths.dtype.kind == "f":
        return np.argsort(-lengths, kind="stable")
    behind = lengths.max(initial=0) - lengths
    # NumPy sorts narrow integers by radix, several times faster.
    return np.argsort(behind.astype(np.min_scalar_type(behind.max(initial=0))), kind="stable")


def _widen(lengths: NDArray[Any], budget: float) -> NDArray[Any]:
    """Each length raised to the longest of its bucket, whose rows may then trade places.

    A bucket holds rows for several batches, if that takes no more than the widest allowed.
    """
    ordered, tops = np.sort(lengths), []
    stop = len(ordered)
    while stop:
        tops.append(top := ordered.item(stop - 1))
        enough = stop - max(_BUCKET_BATCHES * int(budget // (top or 1)), _BUCKET_ROWS)
        least = np.clip(ordered[max(enough, 0)], top * (1 - _WIDEST), top * (1 - _NARROWEST))
        stop = int(ordered.searchsorted(least))
    bounds = np.array(tops[::-1], lengths.dtype)
    return bounds[bounds.searchsorted(lengths)]


def by_length(lengths: NDArray[Any], budget: float, before: int = 0, loose: bool = False) -> Plan:
    """Batches of neighbours in length, each within `budget` when padded to its longest.

    If `loose`, rows of nearly one length stay in the order given, so a shuffle picks who meets.
    Ranks take batches in turn, so they come in runs of similar ones, which start at multiples of
    a power of two if `before` batches precede. Runs stand where their middle rows stood.
    """
    bounds = _widen(lengths, budget) if loose else lengths
    order = _longest_first(bounds)
    longest, ends = bounds[order], [0]
    while ends[-1] < len(order):
        fit = int(budget // (longest.item(ends[-1]) or 1))
        ends.append(min(ends[-1] + max(fit, 1), len(order)))
    cuts, batches = np.array(ends), np.arange(len(ends) - 1)
    run = min(1 << math.isqrt(2 * len(batches)).bit_length() >> 1, 64) or 1
    head = min(-before % run, len(batches))
    runs = batches[head : head + (len(batches) - head) // run * run].reshape(-1, run)  # a view
    runs[:] = runs[order[(cuts[runs[:, 0]] + cuts[runs[:, -1] + 1]) // 2].argsort()]
    offsets = offsets_of(np.diff(cuts)[batches])
    rows = order[spans(cuts[batches], offsets)]
    if loose:  # longest first within each batch, too
        rows = rows[np.lexsort((-lengths[rows], np.arange(len(batches)).repeat(np.diff(offsets))))]
    return Plan(rows, np.zeros_like(rows), lengths[rows], offsets)


@dataclass(frozen=True)
class Rule:
    """How documents are dealt to packs, whether those are indexed or streamed."""

    length: int
    column: str
    method: str
    overflow: str | None
    eos = cast(int | None, None)

    def __str__(self) -> str:
        method = self.method != "concat" and self.method
        options = {"method": method, "overflow": self.overflow, "eos": self.eos}
        return format_call("pack", self.length, repr(self.column), **options)

    def ended(self, lengths: Ints) -> Ints:
        """The documents' lengths in a pack."""
        return lengths if self.eos is None else lengths + (lengths > 0)

    def plan(self, lengths: Ints, before: int = 0) -> Plan:
        """For `ended` lengths."""
        if self.method == "concat":
            return end_to_end(lengths, self.length, before)
        return best_fit(lengths, self.length, self.overflow)

    def summary(self, packs: int, packed: int, tokens: int) -> str:
        slots = packs * self.length
        return (
            f"pack: {packs:,} packs hold {packed:,} tokens and {slots - packed:,} of padding "
            f"({1 - packed / slots if slots else 0:.2%}); {tokens - packed:,} tokens dropped"
        )


@dataclass(frozen=True)
class EndedRule(Rule):
    """With one more token at the end of each document. A new field would rename caches."""

    eos: int = 0


class Packing(Cutting):
    """A stage that follows a rule."""

    rule: Rule

    @property
    def pack_length(self) -> int:
        return self.rule.length

    @property
    def splits(self) -> bool:
        return self.rule.method == "concat"

    def parse_length(self, fingerprint: str) -> int | None:
        rest = re.escape(str(self.fingerprint()).removeprefix(f"pack({self.rule.length}"))
        found = re.fullmatch(rf"pack\((\d+){rest}", fingerprint)
        return int(found[1]) if found else None
