"""How much of each source a run has used, from its position alone."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardpipe.core.fingerprint import order_of
from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node, skip_maps
from shardpipe.core.protocols import readers_of
from shardpipe.stages.mixing.meter import Meter, varies
from shardpipe.stages.mixing.mix import Mix
from shardpipe.stages.order import Slice
from shardpipe.stages.packing.recut import find_rounds
from shardpipe.stages.packing.spans import Spans


def _find_mix(node: Node) -> tuple[Mix | None, int]:
    """The mix of which these outputs are one run, and where that starts."""
    if isinstance(node := skip_maps(node), Slice):
        kept, (mix, start) = node.kept(node.input.info.size or 0), _find_mix(node.input)
        return (mix, start + kept.start) if kept.step == 1 else (None, 0)
    return node if isinstance(node, Mix) else None, 0


class Usage:
    """For one epoch of a mix, or of another indexed order, which then counts as one source."""

    def __init__(self, order: Node, epoch: int, before: Usage | None = None) -> None:
        """What `before`, of an earlier pass, has added up is not added up again."""
        if not order.info.indexed or order.info.ranks > 1:
            raise TypeError(f"a source of {order!r} at {order.site} is streamed or sharded")
        self.order, self._epoch = order, epoch
        self._mix, self._start = _find_mix(order)
        sources, column = (self._mix.inputs, self._mix.column) if self._mix else ([order], None)
        self._meters = [Meter(node, column, epoch) for node in sources]
        same = before and order_of(before.order) == order_of(order)
        self._totals: dict[int, int] = before._totals if before and same else {}  # by epoch
        self._earlier: int | None = None  # the tokens of all earlier epochs

    def count(self, position: int) -> dict[str, dict[str, Any]]:
        if not (mix := self._mix):
            mixed = any(isinstance(node, Mix) for node in self.order.walk())
            return {"mix" if mixed else readers_of(self.order)[0].name: self._count_alone(position)}
        drawn, meters = (
            mix.schedule.drawn(self._start + position),
            dict(zip(mix.versions, self._meters, strict=True)),
        )
        found: dict[str, dict[str, Any]] = {name: {"rows": 0} for name in mix.memo.sources}
        latest = dict.fromkeys(found, 0)  # the rows since its pack length last changed
        for (name, _), meter in meters.items():
            found[name] |= {"tokens": 0} if meter.known else {}
        for (name, number), counts in drawn.items():
            found[name]["rows"] += (rows := int(counts.sum()))
            latest[name] = rows if number == len(mix.memo.lengths.get(name, ())) else latest[name]
            if "tokens" in found[name]:
                found[name]["tokens"] += meters[name, number].count_drawn(counts)
        for name, own in found.items():
            size, shift = mix.memo.rounds.get(name, (0, 0))
            own["epochs"] = (latest[name] - shift) / size if size else None
        return found

    def _count_alone(self, position: int) -> dict[str, Any]:
        (meter,), (size, shift) = self._meters, find_rounds(self.order)
        whole = self.order.info.size or 0
        earlier = self._epoch * (whole != ENDLESS)  # an endless pass is the whole run
        rows = earlier * (whole - shift) + position
        found = {"rows": rows, "epochs": (rows - shift) / size if size else None}
        if not meter.known:
            return found
        if self._earlier is None and varies(self.order):
            for epoch in range(earlier):
                if epoch not in self._totals:
                    self._totals[epoch] = meter.count(Spans.between(0, whole), epoch)
            self._earlier = sum(map(self._totals.__getitem__, range(earlier)))
        elif self._earlier is None:
            self._earlier = earlier and earlier * meter.count(Spans.between(0, whole))
        return found | {"tokens": self._earlier + meter.count_drawn(np.array([position]))}
