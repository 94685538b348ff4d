"""Taking rows from many record batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardpipe.core.block import Ints, offsets_of
from shardpipe.core.lazy import cached_property
from shardpipe.index.groups import find_groups

_SCANNED_RUN = 16  # consecutive rows, on average


def is_scan(positions: Ints) -> bool:
    """Whether these rows lie in runs so long that slicing them out beats any gather."""
    return len(positions) >= _SCANNED_RUN * (1 + int(np.count_nonzero(np.diff(positions) != 1)))


class Groups:
    """Positions by the run of rows that they are in. Groups come in order of first use."""

    def __init__(self, starts: Ints, positions: Ints) -> None:
        self._runs, self.which, self.within = find_groups(starts, positions)
        self.sizes = np.bincount(self.which)

    def counts(self) -> dict[int, int]:
        return dict(zip(self._runs.tolist(), self.sizes.tolist(), strict=True))

    def first(self, group: int) -> int:
        return int((self.which == group).argmax())

    @cached_property
    def _order(self) -> Ints:
        narrow = self.which.astype(np.min_scalar_type(len(self.sizes)))  # gets a radix sort
        return narrow.argsort(kind="stable")

    def rows(self) -> Iterator[Ints]:
        """Each group's rows, counted from the start of its run."""
        rows, cuts = self.within[self._order], offsets_of(self.sizes).tolist()
        return map(rows.__getitem__, map(slice, cuts, cuts[1:]))

    def spread(self, values: Ints) -> Ints:
        """Values for the groups' rows, one group after another, in the order of the positions."""
        result = np.empty_like(values)
        result[self._order] = values
        return result

    def restored(self, parts: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
        """The rows of the groups, in the order of the positions."""
        if len(parts) == 1:
            return parts[0]
        return pick(pa.concat_batches(parts), self.spread(np.arange(len(self.which))))


def pick(batch: pa.RecordBatch, rows: Ints) -> pa.RecordBatch:
    first, count = int(rows[0]), len(rows)
    if count == 1 or (rows[-1] - first == count - 1 and (rows[1:] > rows[:-1]).all()):
        return batch.slice(first, count)
    return batch.take(pa.Array.from_buffers(pa.int64(), count, [None, pa.py_buffer(rows)]))
