"""Tokens that a source lends to a pack."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardpipe as sp
from shardpipe.formats.tables.base import Tables


def test_a_streamed_pack_borrows_few_long_documents_at_a_time(tmp_path, monkeypatch):
    rows, length = 128, 2**16
    ids = pa.FixedSizeListArray.from_arrays(np.ones(rows * length, np.uint8), length)
    pq.write_table(pa.table({"input_ids": ids}), tmp_path / "a.parquet", row_group_size=4)
    lend, asked = Tables.lend, []

    def watched(self, positions, *others):
        asked.append(len(positions))
        return lend(self, positions, *others)

    monkeypatch.setattr(Tables, "lend", watched)
    documents = sp.read_parquet(tmp_path).sharding_filter(rank=0, world_size=1)
    assert sum(len(pack["input_ids"]) for pack in documents.pack(length)) == rows * length
    assert sum(asked) == rows and max(asked) <= rows // 4
