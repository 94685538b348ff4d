"""Orders that have changed since a release. A run keeps the revision that it began with."""

from __future__ import annotations

from shardpipe.core.node import Node, rewrite

FIRST, LATEST = 0, 1  # a state that names no revision has the first


class Revised(Node):
    """Its order may depend on the revision."""

    def at_revision(self, revision: int) -> Node:
        raise NotImplementedError


def at_revision(plan: Node, revision: int | None) -> Node:
    """The plan with the orders of that revision. It is built with the latest."""
    revised = (isinstance(n, Revised) and n.at_revision(FIRST) is not n for n in plan.walk())
    if revision is None or revision == LATEST or not any(revised):
        return plan
    return rewrite(plan, lambda n: n.at_revision(revision) if isinstance(n, Revised) else n)
