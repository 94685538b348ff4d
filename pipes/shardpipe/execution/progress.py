"""The bar that `progress()` asks for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node
from shardpipe.plan.directives import Progress


def progress_bar(plan: Node) -> Any:
    """A tqdm bar or None. Only the first rank's first worker shows one, unless told otherwise."""
    asked = [node for node in plan.walk() if isinstance(node, Progress)]
    if not asked:
        return None
    from tqdm.auto import tqdm

    done = plan.info.behind
    total = None if plan.info.size in (None, ENDLESS) else done + (plan.info.size or 0)
    return tqdm(
        **{"initial": done, "total": total, "disable": plan.info.shard_id > 0, **asked[-1].options}
    )


def counted(rows: Iterable[Any], bar: Any) -> Iterator[Any]:
    for row in rows:
        bar.update()
        yield row
