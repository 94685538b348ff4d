"""read_files."""

import gzip

import pytest

import shardpipe as sp
from reference import assert_resumes

FILES = {"a/2.gz": gzip.compress(b"x"), "a/10": b"", "b.txt": b"b\n"}


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "a").mkdir()
    for name, data in {**FILES, ".DS_Store": b"x"}.items():
        (tmp_path / name).write_bytes(data)
    return [{"path": str(tmp_path / name), "data": data} for name, data in FILES.items()]


def test_each_file_is_a_row_as_stored(tmp_path, rows):
    assert list(sp.read_files(tmp_path)) == rows
    assert list(sp.read_files(tmp_path / "**/*.txt")) == rows[2:]
    assert_resumes(lambda: sp.read_files(tmp_path).shuffle())


def test_a_lost_file_is_named_after_the_rows_before_it(tmp_path, rows):
    pipe, paths, got = sp.read_files(tmp_path), sp.read_files(tmp_path, columns=["path"]), []
    (tmp_path / "b.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"b\.txt"):
        got.extend(pipe)
    assert got == rows[:2]
    assert list(paths) == [{"path": row["path"]} for row in rows]


def test_an_unknown_column_is_refused(tmp_path, rows):
    with pytest.raises(ValueError, match="no column 'bytes'"):
        sp.read_files(tmp_path, columns=["bytes"])
