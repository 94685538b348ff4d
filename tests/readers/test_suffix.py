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
        ("a.txt readme.txt", "read_text"),
        ("a.bin vocab.txt md5sums.txt _logs/a.csv", "read_tokens"),
        ("license_plate_0.jpg license_plate_1.jpg", "read_files"),
        ("license_plates_0.txt notices.txt", "read_text"),
        ("a.parquet README_zh.txt", "read_parquet"),
        ("a.parquet.gzip b.parquet.snappy c.pqt d.parquet.zst", "read_parquet"),
        ("a.jl b.jsonlines c.json.zip", "read_jsonl"),
        ("a.tab b.psv", "read_csv"),
        ("a.record-00000-of-00001 b.tfr", "read_tfrecord"),
        ("00000.tar 00000.parquet 00000_stats.json", "read_tar"),
        ("00000/0.jpg 00000/0.json 00000.parquet 00000_stats.json", "read_files"),
        ("00000.parquet 00000_stats.json", "read_parquet"),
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
    for spelled in [tmp_path / "a.txt", tmp_path / "README.txt"], tmp_path / "{a,README}.txt":
        assert len(sp.read(spelled)) == 2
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


@pytest.mark.parametrize("name", ["a-{:05}-of-00004-f{}.jsonl", "a.tfrecord-{:05}-of-00004"])
@pytest.mark.parametrize("first", [0, 1])
def test_a_folder_that_lacks_a_shard_is_refused(tmp_path, name, first):
    touch(tmp_path, " ".join(name.format(n, n) for n in range(first, first + 4)))
    assert list(sp.read(tmp_path)) == []
    (tmp_path / name.format(2, 2)).unlink()
    with pytest.raises(FileNotFoundError, match=r"-00002-of-00004 is missing.* 3 of those 4"):
        sp.read(tmp_path)
    for way in tmp_path / "a*", tmp_path / name.format(1, 1):
        assert list(sp.read(way)) == []


def test_a_tfrecord_beside_its_compressed_copy_is_refused(tmp_path):
    touch(tmp_path, "a.tfrecord a.tfrecord.gz")
    with pytest.raises(ValueError, match="may hold the same rows"):
        sp.read(tmp_path)


@pytest.mark.parametrize("suffix", ["bin", "npy", "txt", "jsonl", "csv", "parquet", "tfrecord"])
def test_a_pointer_of_git_lfs_is_named_as_such(tmp_path, suffix):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
    (tmp_path / f"a.{suffix}").write_text(pointer)
    with pytest.raises(ValueError, match=f"a.{suffix} is a Git LFS pointer"):
        sp.read(tmp_path, **{"length": 4} if suffix == "bin" else {})
