"""Sorting positions into the groups of adjoining rows that hold them."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
_PERIOD = 64  # a multiple of the usual numbers of lanes
_FEWEST_GUESSED = 2**11


def number_groups(groups: Ints) -> tuple[Ints, Ints]:
    """The distinct groups in order of first use, and each entry's place among those."""
    count, low, high = len(groups), groups.min(initial=2**62), groups.max(initial=0)
    if 0 <= high - low < 4 * count:
        known, codes = np.arange(low, high + 1), groups - low
    else:  # a sort costs several times as much
        known, codes = np.unique(groups, return_inverse=True)
    firsts = np.full(len(known), count)
    np.minimum.at(firsts, codes, np.arange(count))
    used = codes[np.sort(firsts[firsts < count])]
    places = np.empty_like(known)
    places[used] = np.arange(len(used))
    return known[used], places.take(codes)


def count_rows(groups: Ints) -> dict[int, int]:
    """How often each group occurs, in order of first use."""
    distinct, which = number_groups(groups)
    return dict(zip(distinct.tolist(), np.bincount(which).tolist(), strict=True))


def find_groups(starts: Ints, positions: Ints) -> tuple[Ints, Ints, Ints]:
    """`number_groups` of the groups with these `starts`, and each position's row in its group.

    Lanes stay in a group for many turns, so the first turn's groups are tried before any search.
    """
    count = len(positions)
    if count >= _FEWEST_GUESSED:
        turns = np.append(
            positions[:_PERIOD], positions[count // _PERIOD // 2 * _PERIOD :][:_PERIOD]
        )
        first, later = (starts.searchsorted(turns, "right") - 1).reshape(2, -1)
        if (first == later).mean() > 0.5:
            return _find_by_turn(starts, positions, first)
    groups, which = number_groups(starts.searchsorted(positions, "right") - 1)
    return groups, which, positions - starts[groups].take(which)


def _find_by_turn(starts: Ints, positions: Ints, first: Ints) -> tuple[Ints, Ints, Ints]:
    def repeated(values: Ints) -> Ints:
        return np.tile(values, -(-len(positions) // _PERIOD))[: len(positions)]

    stops = np.where(first + 1 < len(starts), starts.take(first + 1, mode="clip"), 2**63 - 1)
    rows = positions - repeated(starts[first])
    # Unsigned, a row before its group's start is past its end too.
    moved = np.flatnonzero(rows.view(np.uint64) >= repeated(stops - starts[first]).view(np.uint64))
    found = starts.searchsorted(positions[moved], "right") - 1
    groups, codes = number_groups(np.append(first, found))
    which = repeated(codes[:_PERIOD])
    which[moved], rows[moved] = codes[_PERIOD:], positions[moved] - starts[found]
    return groups, which, rows
