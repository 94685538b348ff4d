"""Columns from `key=value` folders, in each format that has them."""

import pyarrow as pa
import pytest
from pyarrow import feather

import shardpipe as sp

pytestmark = pytest.mark.parametrize("suffix", ["parquet", "arrow", "feather", "csv", "jsonl.gz"])


def write(folder, suffix, rows):
    folder.mkdir(parents=True)
    if suffix == "feather":  # with compressed buffers
        feather.write_feather(pa.Table.from_pylist(rows), folder / "a.feather")
    else:
        sp.from_sequence(rows).write(folder / f"a.{suffix}")


@pytest.mark.parametrize("count", [1, 40])
def test_folders_are_columns(tmp_path, suffix, count):
    folders = {"y=1/c=a%2Fb": (1, "a/b"), "y=2/c=007": (2, "007")}
    folders["y=__HIVE_DEFAULT_PARTITION__/c=1"] = None, "1"
    rows = []
    for folder, (y, c) in folders.items():
        ids = range(len(rows), len(rows) + count)
        write(tmp_path / folder, suffix, [{"id": i} for i in ids])
        rows += [{"id": i, "y": y, "c": c} for i in ids]
    assert repr(list(sp.read(tmp_path))) == repr(rows)
    assert sorted(sp.read(tmp_path).shuffle(), key=lambda row: row["id"]) == rows
    for names in ["c"], ["id"], ["y", "id"]:
        pipe, expected = sp.read(tmp_path, columns=names), [{k: r[k] for k in names} for r in rows]
        assert repr(list(pipe)) == repr(expected)
        assert sorted(map(repr, pipe.shuffle())) == sorted(map(repr, expected))
    assert sp.read(tmp_path / "y=1")[0] == {"id": 0, "c": "a/b"}


def test_a_column_in_the_file_wins(tmp_path, suffix):
    write(tmp_path / "y=1", suffix, [{"id": 0, "y": 7}])
    write(tmp_path / "y=2", suffix, [{"id": 1}])
    assert list(sp.read(tmp_path)) == [{"id": 0, "y": 7}, {"id": 1, "y": 2}]


def test_a_cache_tells_the_columns_of_one_file_apart(tmp_path, suffix):
    write(tmp_path / "y=1", suffix, [{"id": 0}])
    assert sp.read(tmp_path)._node.version != sp.read(tmp_path / "y=1")._node.version
