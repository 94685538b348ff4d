"""One pipe gives the same rows in every kind of pass, whichever came before."""

import decimal
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch import Tensor

import shardpipe as sp

IDS = np.arange(50)
NUMBERS = {
    kind: pa.array(IDS.astype(kind), mask=place == IDS % 7 if place % 2 else None)
    for place, kind in enumerate(
        [*(f"{a}{n}" for a in "iu" for n in "8421"), "f8", "f4", "f2", "?"]
    )
}
_NESTED = [{"a": [[str(i), None], []], "m": [("k", i)]} if i % 3 else None for i in IDS.tolist()]
OTHERS = {
    "text": pa.array(IDS).cast(pa.string()),
    "bytes": pa.array([b"%03d" % i if i % 5 else None for i in IDS], pa.binary(3)),
    "time": pa.array(IDS * 1000, pa.timestamp("ns")),
    "price": pa.array([decimal.Decimal(i) / 4 for i in IDS.tolist()], pa.decimal128(25, 2)),
    "coded": pa.array(IDS % 3).dictionary_encode(),
    "list": pa.array([[i, None][: i % 3] if i % 4 else None for i in IDS], pa.list_(pa.int32())),
    "pair": pa.array([[i, None if i % 3 else i] for i in IDS], pa.list_(pa.int32(), 2)),
    "pairs": pa.array([[i, i] if i % 3 else None for i in IDS], pa.list_(pa.int8(), 2)),
    "nested": pa.array(
        _NESTED,
        pa.struct({"a": pa.list_(pa.list_(pa.string())), "m": pa.map_(pa.string(), pa.int32())}),
    ),
}
TABLES = {
    "numbers": pa.table(NUMBERS),
    "all": pa.table(NUMBERS | OTHERS),
    "empty": pa.table(NUMBERS | OTHERS)[:0],
}


def ipc(new, **options):
    def write(table, path):
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, 16)

    return write


def parquet(**options):
    return lambda table, path: pq.write_table(table, path, 16, **options)


WRITERS = {
    "plain.parquet": parquet(),
    "old.parquet": parquet(use_deprecated_int96_timestamps=True, compression="lz4"),
    "pages.parquet": parquet(data_page_version="2.0", data_page_size=1, write_batch_size=2),
    "lz4.arrow_file": ipc(pa.ipc.new_file, compression="lz4"),
    "plain.arrow": ipc(pa.ipc.new_file),
    "old.stream": ipc(
        pa.ipc.new_stream, use_legacy_format=True, metadata_version=pa.ipc.MetadataVersion.V4
    ),
}


def plain(rows):
    return [{k: v.tolist() if isinstance(v, Tensor) else v for k, v in row.items()} for row in rows]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_plain_and_shuffled_passes_follow_each_other(tmp_path, name, table):
    if "pairs" in table.column_names and int(pa.__version__.split(".")[0]) < 27:
        table = table.drop_columns("pairs")  # a null list of a fixed size, which it cannot write
    expected = table.to_pylist()
    for number, shuffles in enumerate(itertools.permutations([False, True])):
        WRITERS[name](table, path := tmp_path / f"{number}{name}")
        pipe = sp.read(path)
        assert len(pipe) == len(expected)
        for shuffled in shuffles * 2:
            rows = plain(pipe.shuffle() if shuffled else pipe)
            assert (sorted(rows, key=lambda row: row["i8"]) if shuffled else rows) == expected


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("name", ["text.parquet", "date.parquet", "date.arrow"])
def test_a_value_that_python_cannot_hold_fails_at_its_own_row(tmp_path, name, shuffled):
    if "text" in name:
        column = pa.array([b"\xff" if i == 30 else b"a" for i in IDS]).view(pa.string())
    else:
        column = pa.array(np.where(IDS == 30, 2**30, 0).astype("i4"), pa.date32())
    write = parquet() if "parquet" in name else ipc(pa.ipc.new_file)
    write(pa.table({"id": IDS, "x": column}), path := tmp_path / name)
    whole, ids = sp.read(path), sp.read(path, columns=["id"])
    whole, ids = (whole.shuffle(), ids.shuffle()) if shuffled else (whole, ids)
    order, seen = [row["id"] for row in ids], []
    with pytest.raises((ValueError, OverflowError), match=f"{name}, row 30"):
        seen.extend(row["id"] for row in whole)
    assert seen == order[: order.index(30)]
    whole.set_epoch(0)
    assert sorted(row["id"] for row in whole.skip_errors(1)) == sorted({*order} - {30})
