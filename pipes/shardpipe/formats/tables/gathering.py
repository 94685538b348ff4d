"""Taking rows from many record batches, and doing so ahead of the consumer."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardpipe.core.block import Ints, offsets_of, spans
from shardpipe.execution.read_ahead import ReadAhead
from shardpipe.formats.tables.decoding import Decoder, Schedule

_RUN_BYTES = 2**23
_RUNS_AHEAD = 3
_SCANNED_RUN = 16  # consecutive rows, on average


def is_scan(positions: Ints) -> bool:
    """Whether these rows lie in runs so long that slicing them out beats any gather."""
    return len(positions) >= _SCANNED_RUN * (1 + int(np.count_nonzero(np.diff(positions) != 1)))


class Groups:
    """Positions by the run of rows that they are in. Groups come in order of first use."""

    def __init__(self, starts: Ints, positions: Ints) -> None:
        runs = starts.searchsorted(positions, "right") - 1
        low = runs.min()
        narrow = (runs - low).astype(np.min_scalar_type(runs.max() - low))  # gets a radix sort
        self._order = narrow.argsort(kind="stable")
        cuts = np.flatnonzero(np.diff(runs[self._order], prepend=-1, append=-1))
        self._turns = self._order[cuts[:-1]].argsort()
        self._lows, self._highs = cuts[:-1][self._turns], cuts[1:][self._turns]
        self.sizes = self._highs - self._lows
        self._runs = runs[self._order[self._lows]]
        self._rows = (positions - starts[runs])[self._order]

    def counts(self) -> dict[int, int]:
        return dict(zip(self._runs.tolist(), self.sizes.tolist(), strict=True))

    def first(self, group: int) -> int:
        return int(self._order[self._lows[group]])

    def rows(self, pairs: bool = False) -> Iterator[Ints]:
        """Each group's rows, counted from the start of its run; or `pairs` of each and the next."""
        rows = np.stack([self._rows, self._rows + 1], 1) if pairs else self._rows
        return map(rows.__getitem__, map(slice, self._lows.tolist(), self._highs.tolist()))

    def spread(self, values: Ints) -> Ints:
        """Values for the groups' rows, one group after another, in the order of the positions."""
        result = np.empty_like(values)
        result[self._order[spans(self._lows, offsets_of(self.sizes))]] = values
        return result

    def restored(self, parts: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
        """The rows of the groups, in the order of the positions."""
        if len(parts) == 1:
            return parts[0]
        places = np.empty_like(self._order)
        places[self._order] = np.arange(len(places))
        return pick(pa.concat_batches([parts[i] for i in self._turns.argsort().tolist()]), places)


def pick(batch: pa.RecordBatch, rows: Ints) -> pa.RecordBatch:
    first, count = int(rows[0]), len(rows)
    if count == 1 or (rows[-1] - first == count - 1 and (rows[1:] > rows[:-1]).all()):
        return batch.slice(first, count)
    return batch.take(pa.Array.from_buffers(pa.int64(), count, [None, pa.py_buffer(rows)]))


def picked(groups: Groups, decoder: Decoder, epoch: int) -> Iterator[pa.RecordBatch]:
    pieces = decoder.get(list(groups.counts()), epoch)
    return map(pick, (piece.batch for piece in pieces), groups.rows())


class Gatherer:
    """Gathers the announced rows on threads, for as long as they are asked for in that order."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self._tables = schedule, schedule.tables
        self._lock, self._in_step = threading.Lock(), not self._tables.lends
        self._runs: dict[int, tuple[Ints, Groups, int]] = {}  # with their epochs, by number
        self._batches = ReadAhead(self._gather, self._weigh, schedule.pool, _RUNS_AHEAD)
        self._first = self._used = 0  # the current run's number, and its rows taken

    def expect(self, positions: Ints, epoch: int) -> None:
        step = max(_RUN_BYTES // self._tables.row_bytes, 1) if self._in_step else len(positions)
        for run in np.array_split(positions, -(-len(positions) // step)):
            groups = Groups(self._tables.starts, run)
            self.schedule.expect(groups.counts(), epoch)
            with self._lock:
                if self._in_step:
                    self._runs[number := self._first + len(self._runs)] = run, groups, epoch
                    self._batches.expect({number: 1})

    def take(self, positions: Ints) -> pa.RecordBatch | None:
        """None if the caller must read them itself, which also finds the place of an error."""
        parts = []
        with self._lock:
            while len(positions) and self._runs:
                run, groups, _ = self._runs[self._first]
                count = min(len(run) - self._used, len(positions))
                if (run[self._used :][:count] != positions[:count]).any():
                    break
                try:
                    parts.append(next(self._batches.get([self._first])).slice(self._used, count))
                except Exception:
                    break
                positions, self._used = positions[count:], (self._used + count) % len(run)
                if not self._used:
                    self.schedule.used(groups.counts())
                    self._batches.used({self._first: 1})
                    del self._runs[self._first]
                    self._first += 1
            if not len(positions):
                return pa.concat_batches(parts) if len(parts) > 1 else parts[0]
            if self._in_step:
                # A gather that ran later would decode again what the callers have used by then.
                self._batches.close()
                if self._used:
                    self.schedule.used(Groups(self._tables.starts, run[: self._used]).counts())
                self._in_step, self._runs = False, {}
        return None

    def close(self) -> None:
        self._batches.close(wait=False)
        self.schedule.close()
        self._batches.close()

    def _weigh(self, number: int) -> int:
        return len(self._runs[number][0]) * self._tables.row_bytes

    def _gather(self, number: int) -> pa.RecordBatch:
        _, groups, epoch = self._runs[number]
        return groups.restored(list(picked(groups, self.schedule, epoch)))
