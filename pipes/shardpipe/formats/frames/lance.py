"""One version of a Lance data set, through pylance."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import lance
import numpy as np
import pyarrow as pa

from shardpipe.core.block import Ints, offsets_of
from shardpipe.core.faults import store_fault
from shardpipe.core.fingerprint import digest
from shardpipe.formats.custom.builtin import BuiltIn
from shardpipe.formats.records.spans import require_columns
from shardpipe.storage.directories import Directory

# These decide the row groups, and so the order of a shuffle. Sizes are as stored.
_GROUP_BYTES, _GROUP_ROWS = 2**22, 2**15
_LONG_ROW_BYTES = 2**14  # such rows cost little more one by one than in runs


class Lance(BuiltIn):
    """Its row numbers count the rows that are not deleted."""

    kind = "Lance data set"

    def __init__(
        self, place: Directory, columns: Sequence[str] | None, version: int | str | None
    ) -> None:
        self.place = place
        with self.blaming(place):
            dataset = self._open(version)
            fragments = [fragment.metadata for fragment in dataset.get_fragments()]
            counts = [own.num_rows for own in fragments]
        self.number, self.names = dataset.version, list(columns or dataset.schema.names)
        require_columns(self.names, dataset.schema.names, place.path)
        self._starts = offsets_of(np.array(counts, np.int64))
        files = [file for fragment in fragments for file in fragment.files]
        self._key = digest([file.path for file in files])[:12]  # their names are random
        # The oldest writers left out the sizes.
        stored = sum(file.file_size_bytes or _GROUP_BYTES for file in files)
        self._row_bytes = stored // max(sum(own.physical_rows for own in fragments), 1) + 1
        self._group_rows = max(min(_GROUP_BYTES // self._row_bytes, _GROUP_ROWS), 1)
        self.row_group_bytes = 4 * self._group_rows * self._row_bytes  # once decompressed

    def _open(self, version: int | str | None) -> Any:
        options = self.place.library_options()
        return lance.dataset(self.place.url, version, storage_options=options)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def fingerprint(self) -> str:
        return f"version={self.number}, files {self._key}"

    def files(self) -> list[str]:
        return [self.place.path]

    def row_groups(self) -> Ints | None:
        if self._row_bytes >= _LONG_ROW_BYTES:
            return None
        cuts = (np.arange(*span, self._group_rows) for span in pairwise(self._starts))
        return np.concatenate([*cuts, self._starts[-1:]])

    def open(self) -> None:
        self._dataset = self._open(self.number)

    def read(self, rows: Ints) -> pa.Table:
        try:
            with self.blaming(self.place):
                if len(rows) > 1 and (np.diff(rows) == 1).all():
                    return self._dataset.to_table(self.names, offset=int(rows[0]), limit=len(rows))
                return self._dataset.take(pa.array(rows), self.names)
        except (OSError, ValueError) as error:
            if "LanceError(IO)" in str(error) or "not found" in str(error).lower():
                store_fault(error)  # a file is gone or out of reach, and no row is bad
            raise
