"""Going on with packs of another length.

A state stands for some packs, and so for some spans of an epoch's tokens. The other tokens are put
end to end and cut at the new length. The stages that followed the old packs follow those.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from shardpipe.core.info import ENDLESS, PlanInfo
from shardpipe.core.node import Node, copy_plan, skip_maps, stage
from shardpipe.plan.changes import Cutting, Lengths
from shardpipe.plan.resume import Remainder
from shardpipe.stages.combine import Concat, Cycle
from shardpipe.stages.packing.spans import Spans, trace_spans


class Recutting(Cutting):
    """An indexed pack."""

    def at_length(self, length: int) -> Node:
        raise NotImplementedError

    def cut_rest(self, used: Spans, epoch: int, length: int) -> Node:
        """Packs of `length`, of the tokens in this epoch that its outputs `used` do not hold."""
        raise NotImplementedError

    def recut(self, order: Node, lengths: Lengths, epoch: int) -> Node:
        starts = [0, *(until for until, _ in lengths)]
        used = [Spans.between(0, count) for count in np.diff(starts).tolist()]
        *past, now = make_versions(order, [length for _, length in lengths], used, epoch)
        parts = (Remainder((own,), 0, stop=n.size) for own, n in zip(past, used, strict=True))
        size, shift = find_rounds(now)
        return Rest((*parts, now), size, shift + starts[-1], site=order.site)


@stage
class Rest(Concat):
    """What is left of a pipe of packs. After n outputs, `(n - shift) / round` epochs are used."""

    round: int
    shift: int

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(lanes=max(node.info.lanes for node in self.inputs))


def find_rounds(node: Node) -> tuple[int, int]:
    """The outputs in one round through the data, or 0 if unknown; and `Rest.shift`."""
    if isinstance(node := skip_maps(node), Rest):
        return node.round, node.shift
    size = (node.input if isinstance(node, Cycle) else node).info.size
    return 0 if size in (None, ENDLESS) else size or 0, 0


def make_versions(node: Node, lengths: list[int], used: list[Spans], epoch: int) -> list[Node]:
    """A pipe of packs at each of its earlier `lengths`, of which it `used` some, and at its own."""
    own = next(n for n in node.walk() if isinstance(n, Recutting)).pack_length
    versions = [_at_length(node, lengths[0])]
    for length, spans in zip([*lengths[1:], own], used, strict=True):
        parts = list(map(copy_plan, _rest(versions[-1], spans, epoch, length)))
        whole = _at_length(node, length)
        shift = sum(part.info.size or 0 for part in parts) - (whole.info.size or 0)
        if whole.info.size == ENDLESS:
            later = skip_maps(parts[-1])
            assert isinstance(later, Remainder)
            shift = sum(part.info.size or 0 for part in parts[:-1]) - later.count
        versions.append(Rest(tuple(parts), find_rounds(whole)[0], shift, site=node.site))
    return versions


def _at_length(node: Node, length: int) -> Node:
    if isinstance(node, Recutting):
        return node.at_length(length)
    return node.on(_at_length(node.input, length))


def _rest(node: Node, used: Spans, epoch: int, length: int) -> Iterator[Node]:
    """Plans that together give the tokens of all its other outputs."""
    if isinstance(node, Recutting):
        yield node.cut_rest(used, epoch, length)
    elif isinstance(node, Cycle) and (size := node.input.info.size or 1) != ENDLESS:
        first = int(used.stops[0]) // size if len(used.starts) and not used.starts[0] else 0
        last = -(-int(used.stops.max(initial=0)) // size)
        for turn in range(first, last):
            own = used.within(turn * size, (turn + 1) * size)
            yield from _rest(node.input, own, int(node.inner_epoch(epoch, turn)), length)
        cycle = _at_length(node, length)
        yield Remainder((cycle,), last * (cycle.input.info.size or 0), site=node.site)
    elif isinstance(node, Remainder):
        ends = (
            np.append(a, own + node.count) for a, own in zip((0, node.count), used, strict=True)
        )
        yield from _rest(node.input, Spans.of(*ends), epoch, length)
    elif traced := list(trace_spans(node, used, epoch)):
        for source, own in traced:
            parts = _rest(source, own, epoch, length)
            yield from parts if isinstance(node, Concat) else map(node.on, parts)
    else:
        old = next(n for n in node.walk() if isinstance(n, Recutting)).pack_length
        raise ValueError(
            f"the state has packs of {old} tokens, and those of {length} cannot go on at the next "
            f"token, because {node!r} at {node.site} follows them. Resume with the length {old}"
        )
