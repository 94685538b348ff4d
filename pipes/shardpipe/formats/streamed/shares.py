"""Which rows of which files a rank or a worker has yet to read. This is the stream's cursor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from shardpipe.core.chunk import Cursor
from shardpipe.plan.sharding import ShardSpec


class Stripe(NamedTuple):
    """Every `step`th row of a file, from `row` on."""

    position: int  # the file's, in the epoch's order
    row: int = 0
    step: int = 1
    size: int | None = None  # the file's, once it has been opened
    mark: Sequence[int] | None = None  # where reading can begin, at or before `row`


class Share(NamedTuple):
    """Some stripes, and after them whole files."""

    stripes: Sequence[Stripe]
    files: range  # positions in the epoch's order

    def in_order(self) -> Iterator[Stripe]:
        return chain(self.stripes, map(Stripe, self.files))

    def without_first(self) -> Share:
        if self.stripes:
            return Share(self.stripes[1:], self.files)
        return Share((), self.files[1:])

    def split(self, part: ShardSpec) -> Share:
        """One of several parts. If there is too little to go round, parts share a file's rows."""
        count = len(self.stripes) + len(self.files)
        if not 0 < count < part.total:
            # The last parts get the fewest files, and so the most stripes.
            stripes = self.stripes[part.total - 1 - part.id :: part.total]
            return Share(stripes, self.files[part.id :: part.total])
        turn, number = divmod(part.id, count)
        stripe, sharers = list(self.in_order())[number], len(range(number, part.total, count))
        own = stripe._replace(row=stripe.row + turn * stripe.step, step=stripe.step * sharers)
        return Share([own], self.files[len(self.files) :])

    def dump(self, rank: ShardSpec) -> Cursor:
        start = self.files.start if self.files else None
        return [list(rank), start, self.files.step, list(map(list, self.stripes))]

    @staticmethod
    def load(cursor: Cursor, count: int) -> Share:
        _, start, step, stripes = cursor
        files = range(count if start is None else start, count, step)
        return Share([Stripe(*stripe) for stripe in stripes], files)

    @staticmethod
    def merge(shares: Sequence[Share], count: int) -> Share:
        """All that these have left. The files that some share has passed become stripes."""
        frontier = max(share.files.start if share.files else count for share in shares)
        begun = [stripe for share in shares for stripe in share.stripes]
        behind = (
            range(share.files.start, frontier, share.files.step) for share in shares if share.files
        )
        return Share([*begun, *map(Stripe, sorted(chain(*behind)))], range(frontier, count))
