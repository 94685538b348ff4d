"""Parquet files, and the forms that Arrow's types take in a row."""

import datetime
import decimal
import json
import shutil

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

import shardpipe as sp
from reference import assert_resumes, saved
from shardpipe.tools.cli.main import main


def write(path, group=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=group)
    return path


def ids(pipe):
    return [row["id"] for row in pipe]


def spelled(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, dict):
        return {key: spelled(item) for key, item in value.items()}
    return list(map(spelled, value)) if isinstance(value, list) else value


DAY, CENT = datetime.date(2020, 1, 2), decimal.Decimal("0.01")
COLUMNS = [
    (pa.array([2**53 + 1, None, 5]), None),
    (pa.array([2**64 - 1, 0, None], pa.uint64()), None),
    (pa.array([True, None, False]), None),
    (pa.array([0.5, None, 1.0], pa.float16()), None),
    (pa.array(["é", None, ""]), None),
    (pa.array(["a", "b", "a"]).dictionary_encode(), None),
    (pa.array([b"\0", None, b""]), None),
    (pa.array([DAY, None, DAY]), None),
    (pa.array([CENT, None, CENT]), None),
    (pa.array([["a"], None, []]), None),
    (pa.array([{"x": 1, "y": None}, None, {"x": None, "y": "b"}]), None),
    (pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int8())), None),
    (
        pa.array([[1, 2], None, []], pa.list_(pa.uint16())),
        [(torch.uint16, [1, 2]), None, (torch.uint16, [])],
    ),
    (pa.array([[1, None], [2], None]), [[1, None], (torch.int64, [2]), None]),
    (pa.array([[[1], []], [], None]), [[(torch.int64, [1]), (torch.int64, [])], [], None]),
    (
        pa.array([[1, 2], [3, None], [5, 6]], pa.list_(pa.float32(), 2)),
        [(torch.float32, [1, 2]), [3, None], (torch.float32, [5, 6])],
    ),
    (
        pa.FixedShapeTensorArray.from_numpy_ndarray(torch.arange(6).view(3, 2, 1).numpy()),
        [(torch.int64, [[i], [i + 1]]) for i in (0, 2, 4)],
    ),
]


@pytest.mark.parametrize("group", [1, 3])
def test_types_do_not_depend_on_the_neighbours(tmp_path, group):
    columns = {f"c{i}": array for i, (array, _) in enumerate(COLUMNS)}
    pipe = sp.read_parquet(write(tmp_path / "a.parquet", group, **columns))
    for rows in list(pipe), [pipe[i] for i in range(3)], list(pipe[::-1])[::-1]:
        for name, (array, expected) in zip(columns, COLUMNS, strict=True):
            assert [spelled(row[name]) for row in rows] == (expected or array.to_pylist())


def test_nulls_in_a_wide_table(tmp_path):
    columns = {
        f"c{i}": pa.array([None if i == j else j for j in range(40)], "i1") for i in range(40)
    }
    pipe = sp.read_parquet(write(tmp_path / "a.parquet", 7, **columns))
    assert list(pipe) == pa.table(columns).to_pylist()
    batches = list(pipe.batch(8).collate(fill_null=-1))
    assert {column.dtype for batch in batches for column in batch.values()} == {torch.int8}
    assert batches[4]["c33"].tolist() == [32, -1, 34, 35, 36, 37, 38, 39]


def test_a_long_integer_survives_a_dump(tmp_path, capfd):
    path = write(tmp_path / "a.parquet", id=[2**53 + 1, None, 5])
    main(["dump", str(path)], standalone_mode=False)
    assert ids(map(json.loads, capfd.readouterr().out.splitlines())) == [2**53 + 1, None, 5]


def test_writing_to_a_batch_leaves_the_source_alone(tmp_path):
    pipe = sp.read_parquet(write(tmp_path / "a.parquet", id=[1, 2], x=[[3], [4]]))
    for batch in pipe.batch(2).collate():
        batch["id"].zero_(), batch["x"].zero_()
    assert spelled(pipe[1]) == {"id": 2, "x": (torch.int64, [4])}


def test_empty_shards_and_markers(tmp_path):
    for name, rows in ("1", [0, 1, 2]), ("2", []), ("10", [3, 4]):
        write(tmp_path / f"{name}.parquet", id=rows)
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".1.parquet.crc").write_text("x")
    pipe = sp.read_parquet(tmp_path)
    assert ids(pipe) == sorted(ids(pipe.shuffle())) == [0, 1, 2, 3, 4]
    assert pipe._node.origin(4) == (str(tmp_path / "10.parquet"), 1)
    assert list(sp.read_parquet(tmp_path / "2.parquet").shuffle()) == []
    with pytest.raises(FileNotFoundError):
        sp.read_parquet(tmp_path / "x*.parquet")


def test_columns_are_matched_by_name(tmp_path):
    write(tmp_path / "1.parquet", a=[1], b=[None])
    write(tmp_path / "2.parquet", b=pa.array(["x"], pa.large_string()), a=[2])
    assert list(sp.read_parquet(tmp_path)) == [{"a": 1, "b": None}, {"a": 2, "b": "x"}]
    write(tmp_path / "3.parquet", a=[3])
    for columns in None, ["b"]:
        with pytest.raises(ValueError, match=r"3\.parquet has no column 'b'"):
            sp.read_parquet(tmp_path, columns=columns)
    assert list(sp.read_parquet(tmp_path, columns=["a"])) == [{"a": 1}, {"a": 2}, {"a": 3}]
    write(tmp_path / "4.parquet", a=["x"])
    with pytest.raises(ValueError, match=r"'a' is .*string in .*4\.parquet"):
        sp.read_parquet(tmp_path, columns=["a"])


@pytest.fixture
def hive(tmp_path):
    root = tmp_path / "run=1"
    write(root / "year=2020/city=a%2Fb/0.parquet", 2, id=[0, 1, 2], x=[5, 6, None])
    write(root / "year=2021/city=007/0.parquet", 2, id=[3, 4, 5], x=[7, 1, 9])
    write(root / "year=__HIVE_DEFAULT_PARTITION__/city=1/0.parquet", id=[6], x=[8])
    return root


def test_hive_folders(hive):
    rows = [(row["year"], row["city"]) for row in sp.read_parquet(hive, columns=["year", "city"])]
    assert rows == [(2020, "a/b")] * 3 + [(2021, "007")] * 3 + [(None, "1")]
    assert list(sp.read_parquet(hive)[0]) == ["id", "x", "year", "city"]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ([("year", "=", 2021)], [3, 4, 5]),
        ([("x", ">", 5), ("year", "in", {2020, 2021})], [1, 3, 5]),
        ([[("x", "<", 2)], [("city", "=", "1")]], [4, 6]),
        (pc.field("x").is_null(), [2]),
        ([("x", ">", 99)], []),
    ],
)
def test_filters(hive, filters, expected):
    pipe = sp.read_parquet(hive, columns=["id"], filters=filters)
    assert len(pipe) == len(expected) and list(pipe) == [{"id": i} for i in expected]
    assert sorted(ids(pipe.shuffle())) == expected


def test_long_filters_are_told_apart(tmp_path):
    path = write(tmp_path / "a.parquet", id=range(200))
    lists = [[*range(50), odd, *range(150, 200)] for odd in (60, 70)]
    first, second = (sp.read_parquet(path, filters=[("id", "in", each)]) for each in lists)
    assert [ids(first), ids(second)] == lists


@pytest.mark.parametrize(
    "filters",
    [[("nope", "=", 1)], [("x", "=", "a")], "x > 1", [], {"x": 1}, [[("x", "!=", None)]]],
)
def test_bad_filters(hive, filters):
    with pytest.raises(ValueError, match=r"cannot use filters=.*'x': 'int64'"):
        sp.read_parquet(hive, filters=filters)


def test_filters_that_would_mislead(tmp_path):
    path = write(tmp_path / "a.parquet", id=[1, 2**60 + 1], text=["e", "en"])
    with pytest.raises(ValueError, match="letters of 'en'"):
        sp.read_parquet(path, filters=[("text", "in", "en")])
    with pytest.raises(ValueError, match=r"cannot test .*a\.parquet for \(id > 1\.5\)"):
        sp.read_parquet(path, filters=[("id", ">", 1.5)])


@pytest.mark.parametrize("labels", [range(100, 150), range(7, -143, -3)])
def test_a_named_index_of_pandas_is_a_column_however_it_is_stored(tmp_path, labels):
    frame = pd.DataFrame({"x": range(50)}, pd.RangeIndex(labels, name="id"))
    frame.to_parquet(path := tmp_path / "a.parquet", row_group_size=8)
    assert pq.read_schema(path).names == ["x"]
    rows = [{"x": x, "id": label} for x, label in enumerate(labels)]
    assert list(sp.read_parquet(path)) == rows
    assert sorted(sp.read_parquet(path).shuffle(), key=lambda row: row["x"]) == rows
    assert ids(sp.read_parquet(path, columns=["id"])) == list(labels)
    assert list(sp.read_parquet(path, filters=[("id", "=", labels[20])])) == [rows[20]]
    pq.write_table(pq.read_table(path)[:3], tmp_path / "cut.parquet")  # with the note on 50 rows
    frame.rename_axis(None).to_parquet(tmp_path / "unnamed.parquet")
    for name in "cut", "unnamed":
        assert sp.read_parquet(tmp_path / f"{name}.parquet")[1] == {"x": 1}
    assert sp.read_parquet(tmp_path)[1] == {"x": 1}  # the others lack it
    (tmp_path / "hive/id=7").mkdir(parents=True)
    shutil.copy(path, tmp_path / "hive/id=7")
    assert ids(sp.read_parquet(tmp_path / "hive")) == [7] * 50


def test_state_follows_moved_data_and_not_other_filters(hive, tmp_path):
    assert_resumes(lambda: sp.read_parquet(hive).shuffle().batch(3))
    pipe = sp.read_parquet(hive, filters=[("year", "=", 2020)])
    next(iter(pipe))
    moved = sp.read_parquet(shutil.copytree(hive, tmp_path / "m"), filters=[("year", "=", 2020)])
    moved.load_state_dict(saved(pipe))
    assert ids(moved) == [1, 2]
    with pytest.raises(ValueError, match="2021"):
        sp.read_parquet(hive, filters=[("year", "=", 2021)]).load_state_dict(saved(pipe))


def test_token_counts_come_from_the_footer_when_exact(tmp_path):
    path = write(tmp_path / "a.parquet", 2, x=[[1, 2], [3], [4]], y=[[1], [], [2]], z=[1, 2, 3])
    source = sp.read_parquet(path)._node.source
    assert source.block_totals("x").tolist() == [3, 1]
    assert source.block_totals("y") is None and source.block_totals("z") is None


def test_damage_is_named_after_the_rows_before_it(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"id": range(30)}), path, 10, write_page_checksum=True)
    pipe, data = sp.read_parquet(path), bytearray(path.read_bytes())
    data[pq.read_metadata(path).row_group(2).column(0).data_page_offset - 3] ^= 1
    path.write_bytes(data[:-1])
    with pytest.raises(OSError, match="has changed"):
        list(pipe)
    with pytest.raises(ValueError, match=r"a\.parquet, which is cut short"):
        sp.read_parquet(path)
    path.write_bytes(data)
    seen = []
    with pytest.raises(OSError, match=r"(?s)CRC.*a\.parquet, row 20"):
        seen.extend(sp.read_parquet(path))
    assert ids(seen) == list(range(20))


def test_lists_in_pieces_of_a_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr("shardpipe.formats.tables.base.PIECE_BYTES", 200)
    lists = [None if i % 11 == 0 else [i] * (i % 4) for i in range(90)] + [[]] * 30
    path = write(tmp_path / "a.parquet", 30, id=range(120), x=pa.array(lists, pa.list_(pa.int16())))
    for row in sp.read_parquet(path, filters=[("id", "!=", 40)]).shuffle():
        assert (None if row["x"] is None else row["x"].tolist()) == lists[row["id"]]


def write_int96(path, **columns):
    pq.write_table(pa.table(columns), path, use_deprecated_int96_timestamps=True)


@pytest.mark.parametrize("year", [1, 1600, 9999])
def test_int96_times_do_not_wrap(tmp_path, year):
    far, near = datetime.datetime(year, 12, 31, microsecond=7), datetime.datetime(2020, 1, 1)
    write_int96(tmp_path / "1.parquet", t=[near, None], n=[[{"t": near}]] * 2)
    write_int96(tmp_path / "2.parquet", t=[far], n=[[{"t": far}]])
    assert [row["t"] for row in sp.read(tmp_path)] == [near, None, far]
    assert sp.read(tmp_path, columns=["n"])[2] == {"n": [{"t": far}]}
    assert len(sp.read(tmp_path, columns=["n"], filters=[("t", "=", far)])) == 1


def test_int96_nanoseconds_are_not_lost(tmp_path):
    fine, far = pd.Timestamp("2020-01-01 00:00:00.000000001"), datetime.datetime(9999, 1, 1)
    write_int96(tmp_path / "a.parquet", a=pa.array([fine], pa.timestamp("ns")), b=[far])
    assert [sp.read(tmp_path, columns=[k])[0][k] for k in "ab"] == [fine, far]
    with pytest.raises(ValueError, match=r"'b' of .* INT96 .* 'a' of .* nanoseconds"):
        sp.read(tmp_path)


@pytest.mark.parametrize("form", ["text", "skewed", "list", "map", "fixed", "stored"])
def test_repeated_strings_are_decoded_in_small_pieces(tmp_path, form):
    """Each file takes a few KB, and 64 MB once decoded."""
    indices = pa.array([0] * 2**10 + [1] * 2**14 * (form == "skewed"), pa.int32())
    column = pa.DictionaryArray.from_arrays(indices, ["x" * 2**16, "y"])
    offsets = pa.array(range(len(column) + 1), pa.int32())
    if form == "list":
        column = pa.ListArray.from_arrays(offsets, column)
    elif form == "map":
        column = pa.MapArray.from_arrays(offsets, offsets[1:], column)
    elif form == "fixed":
        column = column.cast(pa.string()).cast(pa.binary(2**16))
    table = pa.table({"id": range(len(column)), "s": column})
    pq.write_table(table, tmp_path / "a.parquet", store_schema=form == "stored")
    for filters in None, [("id", ">", 0)]:
        pipe = sp.read(tmp_path, filters=filters)
        tables = pipe._node.source.tables
        assert max(piece.nbytes for piece in tables.pieces(0)) <= 2**25
        assert tables.blocks.nbytes < 2**20  # the footer's, from which the lanes follow
        assert pipe[-1] == table[-1:].to_pylist()[0]


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_a_file_replaced_during_a_pass_is_not_read(tmp_path, suffix):
    sp.from_sequence([{"v": [True]}] * 4).write(tmp_path / f"a.{suffix}")
    node = sp.read(tmp_path)._node.source
    sp.from_sequence([{"v": [False]}] * 40).write(tmp_path / f"b.{suffix}")
    (tmp_path / f"b.{suffix}").replace(tmp_path / f"a.{suffix}")
    with pytest.raises(OSError, match=rf"a\.{suffix} has changed"):
        node.lengths("v") if suffix == "arrow" else next(node.whole_blocks([0]))
