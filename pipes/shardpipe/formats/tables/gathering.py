"""Taking rows from many record batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardpipe.core.block import Ints, offsets_of, spans

_SCANNED_RUN = 16  # consecutive rows, on average


def is_scan(positions: Ints) -> bool:
    """Whether these rows lie in runs so long that slicing them out beats any gather."""
    return len(positions) >= _SCANNED_RUN * (1 + int(np.count_nonzero(np.diff(positions) != 1)))


def count_pieces(starts: Ints, positions: Ints) -> dict[int, int]:
    return Groups(starts, positions).counts()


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
        self.within = positions - starts[runs]  # each position's row in its run

    def counts(self) -> dict[int, int]:
        return dict(zip(self._runs.tolist(), self.sizes.tolist(), strict=True))

    def first(self, group: int) -> int:
        return int(self._order[self._lows[group]])

    def rows(self, pairs: bool = False) -> Iterator[Ints]:
        """Each group's rows, counted from the start of its run; or `pairs` of each and the next."""
        rows = self.within[self._order]
        rows = np.stack([rows, rows + 1], 1) if pairs else rows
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
