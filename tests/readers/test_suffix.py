import gzip

import numpy as np
import pytest

import shardpipe as sp
from shardpipe.readers.suffix import reader_of


def touch(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return [str(folder)]


@pytest.mark.parametrize(
    ("names", "reader"),
    [
        ("year=1/a.snappy.parquet README.txt _SUCCESS stats.json", "read_parquet"),
        ("data-0.arrow state.json dataset_info.json", "read_arrow"),
        ("a.CSV b.tsv.gz", "read_csv"),
        ("a.json.gz b.jsonl.zst README.md", "read_jsonl"),
        ("a.json", "read_jsonl"),
        ("readme.txt", "read_text"),
        ("a.tar b.tgz a.idx", "read_tar"),
        ("a.npy", "read_npy"),
        ("a.bin meta.pkl", "read_tokens"),
        ("a.bin a.idx", "read_megatron"),
        ("index.json shard.00000.mds.br", "read_mds"),
        ("data_tfrecord-00000-of-00002.gz features.json", "read_tfrecord"),
        ("cat/1.jpg cat/1.txt cat/1.json", "read_files"),
    ],
)
def test_the_reader_of_a_folder(tmp_path, names, reader):
    assert reader_of(touch(tmp_path, names)) == reader


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("a.parquet a.tar", r"a\.parquet is for read_parquet and .*a\.tar is for read_tar"),
        ("a.csv b.jsonl", "differ in format"),
        ("a.pkl", r"cannot tell the format of .*a\.pkl .*read_parquet"),
    ],
)
def test_no_format_is_guessed(tmp_path, names, words):
    touch(tmp_path, names)
    with pytest.raises(ValueError, match=words):
        sp.read(tmp_path)


def test_papers_in_a_folder_are_no_rows_unless_named(tmp_path):
    for name in "a.txt", "notice-1.txt", "README.txt", "LICENSE.txt", "Thumbs.db":
        (tmp_path / name).write_text(name)
    assert [row["text"] for row in sp.read(tmp_path)] == ["a.txt", "notice-1.txt"]
    assert len(sp.read([tmp_path / "a.txt", tmp_path / "README.txt"])) == 2
    (tmp_path / "b.jpg").write_text("b.jpg")
    assert [row["data"] for row in sp.read(tmp_path)] == [b"a.txt", b"b.jpg", b"notice-1.txt"]
    assert len(sp.read_files(tmp_path)) == 6


def test_a_description_beside_json_lines_is_no_row(tmp_path):
    (tmp_path / "a.jsonl").write_text("1\n")
    (tmp_path / "b.json").write_text("2\n3\n")
    assert list(sp.read(tmp_path)) == [1, 2, 3]
    (tmp_path / "meta.json").write_text('{"rows": 3}')
    with pytest.raises(ValueError, match=r"meta\.json is one JSON value"):
        sp.read(tmp_path)
    assert list(sp.read([tmp_path / "a.jsonl", tmp_path / "meta.json"])) == [1, {"rows": 3}]


def test_a_missing_path_is_named_as_given(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing'"):
        sp.read(tmp_path / "nothing")


def test_options_reach_the_reader(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"a": 1, "b": 2}'))
    assert list(sp.read(tmp_path.glob("*.gz"), columns=["b"])) == [{"b": 2}]
    np.arange(4, dtype=np.uint16).tofile(tmp_path / "a.bin")
    np.save(tmp_path / "a.npy", np.arange(4))
    assert list(sp.read(tmp_path / "a.npy")) == [0, 1, 2, 3]
    for name in "a.bin", "a.npy":
        assert sp.read(tmp_path / name, length=2)[1]["input_ids"].tolist() == [2, 3]
    with pytest.raises(TypeError, match=r"for read_tokens.*'length'"):
        sp.read(tmp_path / "a.bin")
    with pytest.raises(TypeError, match=r"for read_npy.*'stride'"):
        sp.read(tmp_path / "a.npy", stride=2)


@pytest.mark.parametrize("paths", [{"a", "b"}, [], 3])
def test_bad_paths(paths):
    with pytest.raises((TypeError, ValueError), match=r"sorted|empty|expected a path"):
        sp.read(paths)
