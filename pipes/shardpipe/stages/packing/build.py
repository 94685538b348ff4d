"""Checking the arguments of `pack`, and choosing its stages."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from numbers import Real
from typing import Any

from shardpipe.core.columns import IGNORED
from shardpipe.core.errors import integer
from shardpipe.core.node import Node
from shardpipe.stages.exclude import EXCLUDED, Exclude
from shardpipe.stages.filter import Predicate
from shardpipe.stages.packing.builder import LabelledPackBuilder, PackBuilder
from shardpipe.stages.packing.documents import Documents, compacting, lent
from shardpipe.stages.packing.excerpts import Excerpts, Parsed
from shardpipe.stages.packing.fitting import EndedRule, Rule
from shardpipe.stages.packing.groups import GroupCache, arranged
from shardpipe.stages.packing.lengths import Lengths, Presence
from shardpipe.stages.packing.pack import Pack
from shardpipe.stages.packing.streamed_pack import StreamedPack
from shardpipe.stages.scanning import keeps

_FULL_SHUFFLE = 2**18  # documents whose order is worked out anew in each epoch


def _pads(columns: tuple[str, ...], pad: Any) -> dict[str, float]:
    """One number pads the tokens alone: in labels or a mask, it would be trained on."""
    given = pad if isinstance(pad, Mapping) else {} if pad is None else {columns[0]: pad}
    if unknown := [name for name in given if name not in columns]:
        raise ValueError(f"pack(pad) names {unknown}, which are not among the columns {columns}")
    if not all(isinstance(value, Real) for value in given.values()):
        raise TypeError(f"pack(pad) must be a number, or one for each column; got {pad!r}")
    return {name: given.get(name, IGNORED if name == "labels" else 0) for name in columns}


def mark_excluded(node: Node, stage: str) -> Node:
    """The plan with flags in place of the holes that `exclude` leaves, for `stage` to act on."""
    found = next((own for own in node.walk() if own.traits.leaves_holes), None)
    if not found:
        return node
    inputs = tuple(mark_excluded(source, stage) for source in node.inputs)
    if isinstance(node, Exclude):
        return replace(node, inputs=inputs, marks=True)
    if not (node.traits.kind == "select" or isinstance(node, Predicate) or keeps(node, EXCLUDED)):
        raise ValueError(
            f"{stage} cannot tell through {node!r} which rows {found!r} at {found.site} leaves "
            f"out. Put exclude right before {stage}, and keep its column in the rows until then"
        )
    return node.on(*inputs)


def build_pack(
    node: Node,
    length: int,
    columns: Any,
    method: str,
    pad: Any,
    overflow: str | None,
    shift: bool,
    eos: int | None = None,
    keep: Any = (),
) -> Node:
    length = integer(length, "pack(length)", 1)
    names = tuple(columns) if isinstance(columns, list | tuple) else (columns,)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"pack(columns) must be one name or several, got {columns!r}")
    if len({*names, "position_ids", "segment_ids"}) < len(names) + 2:
        raise ValueError(
            f"pack(columns) must name each once, and not position_ids or segment_ids, "
            f"which it makes; got {names}"
        )
    if method not in ("concat", "best_fit"):
        raise ValueError(f'pack(method) must be "concat" or "best_fit", got {method!r}')
    if overflow not in (None, "split", "truncate", "drop"):
        raise ValueError(f'pack(overflow) must be "split", "truncate" or "drop", got {overflow!r}')
    if method == "concat" and overflow in ("truncate", "drop"):
        raise ValueError(f'overflow={overflow!r} needs method="best_fit"; "concat" always splits')

    keep = tuple(keep) if isinstance(keep, list | tuple) else (keep,)
    made = {*names, "position_ids", "segment_ids", *["labels"] * bool(shift)}
    if not all(isinstance(name, str) and name not in made for name in keep):
        raise ValueError(
            f"pack(keep) must name scalar columns other than {sorted(made)}; got {keep}"
        )

    concat = method == "concat"
    rule = Rule(length, names[0], method, None if concat else overflow)
    if eos is not None:
        rule = EndedRule(**asdict(rule), eos=integer(eos, "pack(eos)", 0))
    marked = mark_excluded(node, "pack")
    node, keep = marked, tuple(dict.fromkeys(keep)) + (EXCLUDED,) * (marked is not node)
    cut_at = length if overflow == "truncate" and "labels" in names else None
    options: dict[str, Any] = {"keep": keep, "eos": rule.eos, "cut_at": cut_at}
    kind = LabelledPackBuilder if "labels" in names and not shift else PackBuilder
    form = kind(length, _pads(names, pad), bool(shift))
    # Best fit leaves about half a pack empty in each group, so longer packs need more documents.
    rows, least = (2048, 1) if concat else (max(2 * length, 4096), max(length // 4, 512))
    found = arranged(node, names[0], rows, least, _FULL_SHUFFLE if concat else rows)
    if not found:
        longest = None if concat or overflow else length - (eos is not None)
        documents = Documents((compacting(lent(node, names, keep)),), names, longest, **options)
        return StreamedPack((documents,), rule, form)
    node = lent(found[0], names, keep, lambda own: Parsed(own, names, length, keep))
    lengths = Lengths(names[0], Presence(names[0]))
    pack = Pack(
        (Excerpts((node,), names, None, length, **options),),
        GroupCache(lengths),
        rows,
        least,
        rule,
        form,
    )
    return found[1].on(pack) if found[1] else pack
