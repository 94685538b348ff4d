"""Shards that differ in their types, their pandas index or their byte order."""

import struct
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pyarrow import feather

import shardpipe as sp


@pytest.fixture(params=["parquet", "arrow"])
def shards(request, tmp_path):
    def shards(*tables):
        for number, table in enumerate(tables):
            path = tmp_path / f"{number}.{request.param}"
            if request.param == "parquet":
                pq.write_table(table, path)
            else:
                feather.write_feather(table, path, "uncompressed")
        return sp.read(tmp_path)

    return shards


def column(values, kind=None):
    return pa.table({"c": pa.array(values, kind)})


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (column([1], pa.int32()), column([2**40]), torch.int64),
        (column([255], pa.uint8()), column([-1], pa.int8()), torch.int16),
        (column([0.5], pa.float32()), column([0.1]), torch.float64),
        (column([1]), column([0.5]), torch.float64),
        (column([[1]], pa.list_(pa.int16())), column([[2**20]], pa.list_(pa.int32())), torch.int32),
    ],
)
def test_types_promote(shards, first, second, dtype):
    pipe, values = shards(first, second), first["c"].to_pylist() + second["c"].to_pylist()
    for order, expected in (pipe, values), (pipe[::-1], values[::-1]):
        (batch,) = order.batch(2).collate()
        assert batch["c"].dtype == dtype and batch["c"].tolist() == expected
    assert pipe.batch(1).collate()[0]["c"].dtype == dtype


def test_lists_of_two_widths_pack(shards):
    pipe = shards(column([[1, 2]], pa.list_(pa.int8())), column([[300]], pa.list_(pa.int32())))
    assert pipe.pack(3, ["c"])[0]["c"].tolist() == [1, 2, 300]


@pytest.mark.parametrize(
    ("one", "other"),
    [("a", b"a"), (Decimal("0.1"), 0.1), (1, "a"), ({"k": ["a"]}, {"k": [b"a"]}), (True, 2)],
)
def test_types_that_would_change_values_are_refused(shards, one, other):
    with pytest.raises(ValueError, match=r"column 'c' is .* in .* but .* read them apart"):
        shards(column([one]), column([other]))


def test_an_integer_is_never_rounded(shards):
    with pytest.raises(ValueError, match=rf"(?s){2**53 + 1}.*/0\.\w+, row 0"):
        list(shards(column([2**53 + 1]), column([0.5])))


@pytest.mark.parametrize("step", [1, -1])
def test_an_unnamed_index_in_some_shards_is_left_out(shards, step):
    frames = [pd.DataFrame({"a": [0, 1, 2]}), pd.DataFrame({"a": [0, 1, 2]}, index=[9, 4, 5])]
    assert list(shards(*map(pa.table, frames[::step]))) == [{"a": a} for a in range(3)] * 2


def test_a_big_endian_stream(tmp_path):
    values = np.array([1, 258, -3], np.int32)
    batch = pa.record_batch({"c": values.byteswap()})
    head = bytearray(batch.schema.serialize().to_pybytes())

    def slots(table):  # where a flatbuffer lists the offsets of a table's fields
        return table - struct.unpack_from("<i", head, table)[0] + 4

    message = 8 + struct.unpack_from("<I", head, 8)[0]
    pointer = message + struct.unpack_from("<H", head, slots(message) + 4)[0]
    schema = slots(pointer + struct.unpack_from("<I", head, pointer)[0])
    # No writer here states another byte order. Any field that is not zero reads as big-endian.
    head[schema : schema + 2] = head[schema + 2 : schema + 4]
    data = bytes(head) + batch.serialize().to_pybytes() + b"\xff" * 4 + bytes(4)
    assert pa.ipc.open_stream(data).read_all()["c"].to_pylist() == values.tolist()
    (tmp_path / "a.arrows").write_bytes(data)
    assert [row["c"] for row in sp.read(tmp_path)] == values.tolist()


_TURN = pa.struct({"n": pa.int8(), "tools": pa.large_list(pa.null())})


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ([None] * 3, pa.large_list(pa.null())),
        ([{"n": 1, "name": None}] * 3, None),
        ([{"n": 1, "tools": [None] * 2}] * 3, pa.list_(_TURN)),
        ([[{"n": 1, "tools": [None] * 2}]] * 3, pa.list_(pa.list_(_TURN), 3)),
    ],
)
def test_a_nested_field_that_is_always_null(shards, value, kind):
    table = column([value] * 4, kind).append_column("text", pa.array("abcd"))
    rows = table.to_pylist()
    assert list(shards(table).reindex([3, 1, 2])) == [rows[3], rows[1], rows[2]]
    assert list(shards(table)) == list(sp.from_table(table)) == rows
