"""The stream of several files' rows, taken in turn as the files are read."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Ints, Objects, join, offsets_of
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.errors import Where, add_context
from shardpipe.core.info import Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Traits, format_call, stage
from shardpipe.core.protocols import ENDED, Merger, Reading, StreamContext, readers_of
from shardpipe.execution.cores import COMPUTE, single_threaded
from shardpipe.execution.threads import Call, Pool, Threads, pause
from shardpipe.formats.streamed.shares import Share, Stripe
from shardpipe.index.hashing import combine, extend
from shardpipe.index.permutation import permute
from shardpipe.plan.sharding import WHOLE, FileStream, ShardSpec
from shardpipe.plan.split import Shard, WorkerShard, shares_of
from shardpipe.storage.files import File, check_local

_FILES_AHEAD = 8  # opened before their turn, and one more for each two lanes
_MOST_THREADS = 32


class Run(NamedTuple):
    """Rows that follow one another in a file."""

    block: Block
    mark: list[int]  # a row's number, at or before the first here; then how to find that row
    lines: Sequence[int] | None = None  # each row's, for errors


class Format(Protocol):
    def runs(self, file: File, number: int, mark: Sequence[int] | None) -> Iterator[Run | None]:
        """The rows of the listing's file `number`, from the row of an earlier run's `mark`.

        None says that the next run is fetched, and needs only a core.
        """


class _Piece(NamedTuple):
    """The rows of a run that are a stripe's."""

    block: Block
    stripe: Stripe  # from the first of them on
    where: Callable[[int], str]  # by a row's number in the file


class _Lane:
    """One open file. Its next piece is being read while this one is used."""

    def __init__(self, stripe: Stripe, number: int, read: Callable[[], Call[Any]]) -> None:
        self.number, self.left = number, 0
        self.piece = _Piece(Objects([]), stripe, str)
        self._read, self._coming = read, read()

    def ready(self) -> bool:
        while not self.left and (found := self._coming.result()):
            self.piece = found.get() if isinstance(found, Call) else found
            self.left, self._coming = len(self.piece.block), self._read()
        return self.left > 0

    @property
    def stripe(self) -> Stripe:
        return _advance(self.piece.stripe, len(self.piece.block) - self.left)

    def take(self, count: int) -> Block:
        start, self.left = len(self.piece.block) - self.left, self.left - count
        return self.piece.block.cut(start, start + count)


def _pull(pieces: Iterator[_Piece | None], compute: Threads) -> _Piece | Call[Any] | None:
    """Few threads decode, since each would keep memory of its own and take the loop's core."""
    for piece in pieces:
        return piece or compute.submit(next, pieces)
    return None


def _advance(stripe: Stripe, rows: int) -> Stripe:
    position, row, step, size, mark = stripe
    return Stripe(position, row + rows * step, step, size, mark)


@stage
class Interleave(FileStream):
    """A row from each of `lanes` open files in turn. Where a file ends, the next joins at the back.

    Its input is the list of files under the splits, of which it needs only the shares.
    """

    format: Format
    lanes: int = 1
    seed: int | None = None  # of the files' order
    pinned: bool = False  # that order is the same in every epoch

    @cached_property
    def traits(self) -> Traits:
        random = self.seed is not None and not self.pinned
        return Traits("expand", streams=True, divisible=True, random=random)

    def fingerprint(self) -> str:
        return format_call("interleave", lanes=self.lanes, seed=self.seed)

    def length(self, *sizes: Size) -> Size:
        return None

    @cached_property
    def _reader(self) -> Reading:
        return readers_of(self)[0]

    @cached_property
    def _count(self) -> int:
        return len(self._reader.source)

    @cached_property
    def _rank(self) -> ShardSpec:
        return next(iter(shares_of(self)), WHOLE)

    def _share(self, cursor: Cursor, splits: Sequence[ShardSpec]) -> Share:
        if cursor is not None:
            return Share.load(cursor, self._count)
        return reduce(Share.split, splits, Share((), range(self._count)))

    def input_cursors(self, cursor: Cursor) -> Sequence[Cursor]:
        return [None]

    def merge_cursors(self, cursors: Sequence[Cursor], merger: Merger) -> Cursor:
        shares = []
        for rank, cursor in enumerate(cursors):
            if cursor is ENDED:
                shares.append(Share((), range(0)))
                continue
            if cursor and cursor[0] != [len(cursors), rank]:
                raise ValueError(
                    f"state {rank} of the {len(cursors)} given is from rank {cursor[0][1]} of "
                    f"{cursor[0][0]}; load the list of every rank's state, in the order of ranks"
                )
            shares.append(self._share(cursor, [ShardSpec(len(cursors), rank)]))
        return Share.merge(shares, self._count).split(self._rank).dump(self._rank)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        splits = [node.share for node in self.walk() if isinstance(node, Shard | WorkerShard)]
        rest, order = self._share(cursor, splits), self._order(context.epoch)
        # These wait for downloads, which would queue behind them in `IO`.
        pool = Pool("shardpipe-files", lambda: _MOST_THREADS, around=single_threaded)
        with Threads(COMPUTE) as compute, Threads(pool) as threads:

            def begin(stripe: Stripe) -> _Lane:
                number = int(order[stripe.position])
                pieces = self._pieces(stripe, number)
                return _Lane(stripe, number, partial(threads.submit, _pull, pieces, compute))

            lanes, unopened = deque[_Lane](), map(begin, rest.in_order())
            opened = deque(islice(unopened, self.lanes * 3 // 2 + _FILES_AHEAD))
            while lanes or opened:
                if opened and len(lanes) < self.lanes:
                    lanes.append(opened.popleft())
                    opened.extend(islice(unopened, 1))
                    rest = rest.without_first()
                elif lanes[0].ready():
                    yield self._chunk(lanes, rest, context.epoch)
                else:
                    lanes.popleft()

    def _order(self, epoch: int) -> Ints:
        if self.seed is None:
            return np.arange(self._count)
        key = combine(self.seed, 0 if self.pinned else epoch)
        return permute(torch.arange(self._count, device="cpu"), self._count, key).numpy()

    def _pieces(self, stripe: Stripe, number: int) -> Iterator[_Piece | None]:
        try:
            file = self._reader.files[number]
            if stripe.size not in (None, file.size):
                raise ValueError(
                    f"the state is from other data: {file.path} had {stripe.size} bytes, and now "
                    f"has {file.size}. Start afresh with set_epoch()"
                )
            first = stripe.mark[0] if stripe.mark else 0
            for run in self.format.runs(file, number, stripe.mark):
                if not run:
                    yield None
                    continue
                block, mark, lines = run
                pause()
                check_local([file])
                rows = np.arange(stripe.row - first, len(block), stripe.step)
                where = partial(_where, self._reader.name, file.path, first, lines)
                first += len(block)
                own = block if len(rows) == len(block) else block.take(rows)
                yield _Piece(own, stripe._replace(size=file.size, mark=mark), where)
                stripe = _advance(stripe, len(rows))
        except Exception as error:
            add_context(error, f"in {self._reader!r} at {self._reader.site}")
            raise

    def _chunk(self, lanes: deque[_Lane], rest: Share, epoch: int) -> Chunk:
        """As many turns as the pieces in hand allow, so that an error waits for its own."""
        width = len(lanes)
        count = min(turn + lane.left * width for turn, lane in enumerate(lanes))
        stripes = [lane.stripe for lane in lanes]
        numbers, wheres = [lane.number for lane in lanes], [lane.piece.where for lane in lanes]
        taken = [len(range(turn, count, width)) for turn in range(min(width, count))]
        block = join(list(map(_Lane.take, lanes, taken)))
        rounds, turns = np.divmod(np.arange(count), width)
        if 1 < width < count:
            block = block.take(offsets_of(np.array(taken))[turns] + rounds)
        lanes.rotate(-count)

        def cursor(used: int) -> Cursor:
            own = deque(_advance(s, len(range(t, used, width))) for t, s in enumerate(stripes))
            own.rotate(-used)
            return Share([*own, *rest.stripes], rest.files).dump(self._rank)

        def where(row: int) -> str:
            return wheres[row % width](_advance(stripes[row % width], row // width).row)

        def keys() -> Tensor:
            firsts, steps = np.array([(stripe.row, stripe.step) for stripe in stripes]).T[:, turns]
            by_file = extend(combine(epoch), torch.from_numpy(np.array(numbers)[turns]))
            return extend(by_file, torch.from_numpy(firsts + rounds * steps))

        return Chunk(block, cursor, where, keys)


def _where(reader: str, path: str, first: int, lines: Sequence[int] | None, row: int) -> str:
    place = f"row {row}" if lines is None else f"line {lines[row - first]}"
    return Where.of(f"{path}, {place}", reader, path, row)
