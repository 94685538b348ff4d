"""Parquet and Arrow files read back equal."""

import datetime
import math
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipe as sp
from shardpipe.core.block import Columns, Dense, Objects, Ragged
from shardpipe.core.chunk import Chunk
from shardpipe.formats.tables import writer as tables
from shardpipe.formats.writing.output import OutputFile

both = pytest.mark.parametrize("suffix", ["parquet", "arrow"])


def listed(value):
    if isinstance(value, dict):
        return {key: listed(x) for key, x in value.items()}
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    return [listed(x) for x in value] if isinstance(value, list) else value


def again(rows, path, **options):
    return list(sp.read(sp.from_sequence(rows).write(path, **options)))


@both
@pytest.mark.parametrize(
    "values",
    [
        [2**53 + 1, None, 5],
        [2**64, -1, None, 10**60],
        [b"\0\xff", b"", None],
        ["é😀\0\u2028", "", None],
        [True, None, False],
        [1, 2.5, math.inf],
        [None, None],
        [[], [{"k": 1}], None, [None, {"k": None}]],
        [{"a": {"b": ["x", None]}}, {"a": None}, None],
        [[[1, 2], []], [[None]], [None]],
        [Decimal("1.50"), Decimal("100.125")],
        [datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC), None],
        [datetime.date(1, 1, 1)],
        [datetime.timedelta(1, 2, 3)],
    ],
    ids=repr,
)
def test_values_read_back_equal(tmp_path, suffix, values):
    rows = [{"v": value} for value in values]
    assert listed(again(rows, tmp_path / f"a.{suffix}")) == rows


@both
def test_nan_is_not_null(tmp_path, suffix):
    nan, null = (
        row["v"] for row in again([{"v": math.nan}, {"v": None}], tmp_path / f"a.{suffix}")
    )
    assert math.isnan(nan)
    assert null is None


@both
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.half, torch.bool, torch.double])
def test_tensors_keep_dtype_and_shape(tmp_path, suffix, dtype):
    tensors = [torch.arange(n * 6).reshape(n, 2, 3).to(dtype) for n in (2, 0, 5)]
    rows = [{"x": tensors[0]}, {"x": None}, {"x": tensors[1].numpy()}, {"x": tensors[2]}]
    found = [row["x"] for row in again(rows, tmp_path / f"a.{suffix}")]
    assert found.pop(1) is None
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)


@both
def test_typed_blocks_build_no_rows(tmp_path, suffix, monkeypatch):
    x = torch.arange(60, dtype=torch.int16).reshape(10, 2, 3)
    pipe = sp.from_arrays(x=x, y=torch.arange(10).bfloat16()).batch(5).collate()
    with monkeypatch.context() as patch:
        for kind in Columns, Dense, Ragged:
            patch.setattr(kind, "rows", None)
        files = pipe.write(tmp_path / f"a.{suffix}")
    expected = [{"x": batch["x"], "y": batch["y"].float()} for batch in pipe]
    torch.testing.assert_close(list(sp.read(files)), expected)


@pytest.mark.parametrize("shaped", [False, True])
def test_tensors_with_a_null_inside_are_written_as_they_were_read(tmp_path, shaped):
    points = [[[1, 2], [3, None]], [[5, 6], [7, 8]]]
    column = pa.array(points, pa.list_(pa.list_(pa.int16(), 2), 2))
    if shaped:
        flat = pa.FixedSizeListArray.from_arrays(column.flatten().flatten(), 4)
        column = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.int16(), (2, 2)), flat)
    files = sp.from_table(pa.table({"x": column})).write(tmp_path / "a.parquet")
    assert [listed(row["x"]) for row in sp.read(files)] == points


def test_nanoseconds_survive(tmp_path):
    table = pa.table({"t": pa.array([1, None], pa.timestamp("ns", "UTC"))})
    pq.write_table(table, tmp_path / "in.parquet")
    sp.read(tmp_path / "in.parquet").write(tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet") == table


@both
def test_bare_values_tuples_and_missing_keys(tmp_path, suffix):
    assert again([1, None], tmp_path / f"a.{suffix}") == [{"value": 1}, {"value": None}]
    assert again([(1, "a")], tmp_path / f"b.{suffix}") == [{"0": 1, "1": "a"}]
    found = again([{"a": 1}, {"b": "x"}], tmp_path / f"c.{suffix}")
    assert found == [{"a": 1, "b": None}, {"a": None, "b": "x"}]
    with pytest.raises(TypeError, match="some outputs are dicts"):
        again([{"a": 1}, None], tmp_path / f"d.{suffix}")
    assert again([], tmp_path / f"d.{suffix}") == []


def write_outputs(blocks, path, **options):
    return OutputFile(path, options).write(
        (Chunk(b, int, str, None) for b in blocks), overwrite=False
    )


@both
def test_a_late_row_widens_what_is_written(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr("shardpipe.formats.writing.output._GATHERED_BYTES", 1)
    rows = [{"n": i, "t": [], "s": None, "x": torch.ones(1, 2)} for i in range(9)]
    rows.append({"n": 0.5, "t": [{"k": 1}], "s": "x", "x": torch.ones(2, 2), "new": b"y"})
    blocks = [Objects([row]) for row in rows]
    path = write_outputs(blocks, tmp_path / f"a.{suffix}", rows_per_group=2)
    assert listed(list(sp.read(path))) == listed([{"new": None, **row} for row in rows])


@both
def test_parts_go_together_or_say_why_not(tmp_path, suffix):
    rows = [{"t": [], "s": None, "n": 1}, {"t": [{"k": 1}], "s": "x", "n": 2}]
    assert again(rows, tmp_path / f"a.{suffix}", rows_per_file=1) == rows
    assert again(rows[::-1], tmp_path / f"b.{suffix}", rows_per_file=1) == rows[::-1]
    rows = [{"n": 1}, {"n": 2.5}]
    with pytest.raises(ValueError, match="types="):
        again(rows, tmp_path / f"c.{suffix}", rows_per_file=1)
    options = {"rows_per_file": 1, "types": {"n": "float64"}, "overwrite": True}
    assert again(rows, tmp_path / f"c.{suffix}", **options) == rows


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("a", b"a", "cannot hold both"),
        (1, True, "cannot hold both"),
        (0.5, 2**53 + 1, "not in range"),
        (None, object(), "cannot hold a object"),
        (None, {1: 2}, "name must be text"),
        (None, torch.ones(2, dtype=torch.cfloat), "complex"),
        (torch.ones(2, 3), torch.ones(2, 4), "only in their first axis"),
        ("a", "\ud800", "surrogates"),
    ],
)
def test_what_cannot_be_held_is_refused_by_row(tmp_path, good, bad, message):
    rows = [{"v": good}] * 5 + [{"v": bad}] + [{"v": good}] * 3
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        again(rows, tmp_path / "a.parquet")
    text = "".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert "column 'v'" in text
    assert "row 5" in text
    assert not list(tmp_path.iterdir())


def test_row_groups_are_bounded_and_follow_no_block(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_GROUP_BYTES", 3000)
    monkeypatch.setattr("shardpipe.formats.writing.output._GATHERED_BYTES", 1)
    for step in 7, 1000:
        blocks = map(Dense, torch.arange(1000).split(step))
        stored = pq.read_metadata(write_outputs(blocks, tmp_path / f"{step}.parquet"))
        assert [stored.row_group(i).num_rows for i in range(4)] == [256, 256, 256, 232]


def _columns(inner):
    lists = inner.map(lambda each: st.lists(each, max_size=3))
    pairs = st.tuples(inner, inner).map(lambda x: st.fixed_dictionaries({"a": x[0], "é": x[1]}))
    return (lists | pairs).map(lambda each: st.none() | each)


_LEAVES = st.integers(-(2**70), 2**70), st.text(), st.binary(), st.floats(allow_nan=False)
_KINDS = st.recursive(st.sampled_from([st.none() | each for each in _LEAVES]), _columns)


@settings(max_examples=80, deadline=None, database=None)
@given(_KINDS.flatmap(lambda each: st.lists(each, min_size=1, max_size=6)))
def test_any_column_of_one_type_reads_back(tmp_path_factory, values):
    rows = [{"v": value} for value in values]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardpipe.formats.writing.output._GATHERED_BYTES", 1)
        for step in 1, 6:
            blocks = [Objects(rows[i : i + step]) for i in range(0, len(rows), step)]
            path = tmp_path_factory.mktemp("any") / "a.parquet"
            assert listed(list(sp.read(write_outputs(blocks, path, rows_per_group=2)))) == rows


def test_only_columns_that_repeat_get_a_dictionary(tmp_path):
    columns = {"id": np.arange(5000), "x": np.linspace(0, 1, 5000), "kind": np.arange(5000) % 7}
    columns["half"] = np.ones(5000, np.float16)
    (path,) = sp.from_arrays(**columns).write(tmp_path / "a.parquet")
    group = pq.read_metadata(path).row_group(0)
    assert [group.column(i).has_dictionary_page for i in range(3)] == [False, False, True]
    assert pq.read_table(path) == pa.table(columns)
