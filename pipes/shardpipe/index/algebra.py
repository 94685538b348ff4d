"""The arithmetic of the layout algebra, on flat tuples of (size, stride), outermost first.

`layout` adds the nesting, and names the operands in the errors raised here.
"""

from __future__ import annotations

from collections.abc import Iterable

from shardpipe.index.offsets import Mode, Modes, offsets, terms_of


def merge(modes: Iterable[Mode]) -> Modes:
    """The fewest modes, at least one, that give the same offsets."""
    merged: list[Mode] = []
    for size, stride in modes:
        if size == 0:
            return ((0, 0),)
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return tuple(merged) or ((1, 0),)


def compose(outer: Modes, inner: Modes) -> list[Modes]:
    """For each mode of `inner`, the modes that it becomes in `outer(inner(i))`."""
    merged = merge(outer)
    if merged[0][0] == 0:
        if all(size for size, _ in inner):
            raise ValueError("an empty layout has no offsets")
        return [((size, 0),) for size, _ in inner]
    cuts = [_cut(mode, merged) for mode in inner]
    runs = [run for cut in cuts for run in cut if run[0] > 1]
    # Offsets add up run by run only if no sum of runs carries from a mode of `outer` to the next.
    for border, _ in terms_of(outer):
        if sum((size - 1) * (step % border) for size, step, _ in runs) >= border:
            raise ValueError(f"the positions cross a multiple of {border} unevenly")
    for _, step, stride in runs:
        if stride != offsets(step, outer):
            raise ValueError(f"a step of {step} leaves the layout")
    return [tuple((size, stride) for size, _, stride in cut) for cut in cuts]


def _cut(mode: Mode, outer: Modes) -> list[tuple[int, int, int]]:
    """Cut a mode into runs inside one mode of `outer` each: (size, step, resulting stride)."""
    left, step = mode
    if step == 0 or left == 0:
        return [(left, 0, 0)]
    runs: list[tuple[int, int, int]] = []
    hop = step  # the step, counted in elements of the mode at hand
    for size, stride in reversed(outer[1:]):
        if hop == 0:  # only a negative step rounds up to this
            raise ValueError(f"a step of {step} leaves the layout")
        if size % hop and hop % size:
            raise ValueError(f"neither of step {hop} and mode size {size} divides the other")
        taken = min(left, size // hop)
        if taken > 1:
            if left % taken:
                raise ValueError(f"{left} positions do not split into runs of {taken}")
            runs.append((taken, step, hop * stride))
            left, step = left // taken, step * taken
        hop = -(-hop // size)
    if left > 1 or not runs:
        runs.append((left, step, hop * outer[0][1]))
    return runs[::-1]


def gaps(modes: Modes, reach: int, *, cover: bool) -> Modes:
    """Modes that place disjoint copies of `modes` in its gaps, and then onward up to `reach`.

    With `cover`, it is an error if the copies miss an offset below `reach`.
    """
    if reach < 0:
        raise ValueError(f"{reach} is negative")
    if any(size == 0 for size, _ in modes):
        raise ValueError("it is empty")
    found: list[Mode] = []
    span = 1
    for stride, size in sorted((stride, size) for size, stride in modes if stride and size > 1):
        if stride < 0:
            raise ValueError(f"stride {stride} is negative")
        if stride < span:
            raise ValueError(f"stride {stride} falls inside other modes, which span {span}")
        copies, spare = divmod(stride, span)
        if cover and spare and copies * span < reach:
            raise ValueError(
                f"offset {copies * span} is left out, as {span} does not divide stride {stride}"
            )
        found.append((copies, span))
        span = size * stride
    found.append((-(-reach // span), span))
    return tuple(reversed(found))


def invert(modes: Modes) -> Modes:
    """Modes that lead from offsets 0, 1, 2, ... back to positions, while the strides chain."""
    by_stride: list[tuple[int, int, int]] = []
    step = 1
    for size, stride in reversed(modes):
        if size == 0:
            return ((0, 0),)
        if size > 1:
            by_stride.append((stride, size, step))
        step *= size
    found: list[Mode] = []
    span = 1
    for stride, size, step in sorted(by_stride):
        if stride != span:
            break
        found.append((size, step))
        span *= size
    return merge(reversed(found))
