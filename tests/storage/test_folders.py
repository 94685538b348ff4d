"""Which of a folder's files are its data."""

import gzip
import io
import re
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipe as sp
from shardpipe.readers.suffix import suffixes
from shardpipe.storage.paths import find_files

LINES = b'{"i": 0}\n{"i": 1}\n'
ROWS = [{"i": 0}, {"i": 1}]


def contents(name):
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(ROWS), data := io.BytesIO())
        return data.getvalue()
    return gzip.compress(LINES) if name.endswith(".gz") else LINES


@pytest.fixture(params=["", "memory://"], ids=["local", "remote"])
def make(request, tmp_path):
    root = f"{request.param}{tmp_path}/d"

    def make(names, other=None):
        for name, data in ({n: contents(n) for n in names.split()} | (other or {})).items():
            with fsspec.open(f"{root}/{name}", "wb") as file:
                file.write(data)
        return root

    yield make
    if request.param:
        fsspec.filesystem("memory").rm(str(tmp_path), recursive=True)


def taken(paths, reader):
    return [file.path.rpartition("/d/")[2] for file in find_files(paths, suffixes(reader))]


@pytest.mark.parametrize(
    ("log", "kind", "inner"),
    [
        ("_delta_log/00000000000000000000.json", "Delta", "year=1"),
        ("metadata/00001-9c.metadata.json", "Iceberg", "data"),
        ("metadata/v1.gz.metadata.json", "Iceberg", "data/year=1"),
        (".hoodie/hoodie.properties", "Hudi", None),
        ("2020/.hoodie_partition_metadata", "Hudi", "2020"),
    ],
)
def test_a_table_with_a_log_is_refused(make, log, kind, inner):
    root = make(f"t/{log} t/{inner}/a.parquet")
    for path in root, f"{root}/t", f"{root}/t/{inner or ''}":
        readable = kind == "Delta" and path == f"{root}/t"  # by read_delta
        for reader in [sp.read_parquet] if readable else [sp.read, sp.read_parquet]:
            with pytest.raises(ValueError, match=f"/d/t(/2020)? is an? {kind} table"):
                reader(path)
    assert [row["i"] for row in sp.read(f"{root}/t/{inner}/*.parquet")] == [0, 1]


def test_a_folder_named_data_is_no_table(make):
    assert list(sp.read(make("data/a.parquet metadata/a.json") + "/data")) == ROWS


@pytest.mark.parametrize("shard", ["a.jsonl", "web.00000.json.gz", "part-0.json", "a.parquet"])
def test_side_files_are_no_rows(make, shard):
    papers = "README.md README.txt LICENSE LICENSE-MIT SHA256SUMS md5sum.txt get.sh prepare.py"
    other = {"stats.json": b'{"n": 2}', "dataset_info.json": b'{\n "n": 2\n}\n', "DONE": b""}
    root = make(f"{shard} {shard}.md5 {papers} _metadata _logs/0.jsonl _logs/1.parquet", other)
    named = sp.read_parquet if shard.endswith(".parquet") else sp.read_jsonl
    assert list(sp.read(root)) == list(named(root)) == ROWS
    assert list(sp.read(f"{root}/stats.json")) == [{"n": 2}]
    assert list(sp.read(f"{root}/_logs/*.jsonl")) == ROWS


@pytest.mark.parametrize(
    ("reader", "data", "side"),
    [
        ("read_text", "a.txt notice-1.txt", "README.txt checksums.txt"),
        ("read_arrow", "ds-train.arrow", "cache-1f2e.arrow cache-1f2e_00000_of_00002.arrow"),
        ("read_csv", "a.csv", "a.csv.zip img/1.jpg"),
        ("read_jsonl", "metadata.json reviews.json", "run.log"),
        ("read_parquet", "_col=1/a.parquet", "_tmp/a.parquet"),
        ("read_tfrecord", "data-0 data-1", "run.py features.json"),
        ("read_tfrecord", "citations-0 license_plates-0", "LICENSE-APACHE license.rtf"),
        ("read_parquet", "0.parquet 1.parquet.gzip", "0.tar 0_stats.json"),
        ("read_files", "0/0.jpg 0/0.json license_plate.dcm", "0.parquet 0_stats.json"),
        ("read_files", "_x/1.jpg _x/1.txt _y.jpg z.dcm", "get.sh _logs/a.txt"),
    ],
)
def test_what_a_reader_takes(make, reader, data, side):
    assert taken(make(f"{data} {side}"), reader) == data.split()


def test_labels_of_images_stay_whatever_their_names(make):
    root = make("stats.jpg", {"stats.json": b"{}", "dataset_info.json": b"{}"})
    assert [Path(row["path"]).name for row in sp.read(root)] == ["stats.jpg", "stats.json"]


@pytest.mark.parametrize("shard", ["a.jsonl", "a.json.gz", "part-0.json", "train.json"])
def test_one_json_value_beside_lines_is_refused(make, shard):
    with pytest.raises(ValueError, match=r"report\.json is one JSON value"):
        sp.read(make(shard, {"report.json": b'{\n "n": 2\n}'}))


def test_a_json_value_in_each_file_is_a_row(make):
    root = make("", {"a.json": b"1", "b.json": b"2", "c3.json": b"3"})
    assert list(sp.read(root)) == [1, 2, 3]


def test_a_cache_is_no_data(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES)
    for _ in range(2):
        assert list(sp.read(tmp_path).cache(tmp_path / "cache", "key")) == ROWS
    for reader in sp.read, sp.read_jsonl:
        with pytest.raises(ValueError, match="holds a pipe's cache"):
            reader(tmp_path / "cache")


@pytest.mark.parametrize("odd", ["1.jsonl.br", "1.jsonl.lz4", "part-00001", "x/1.dat"])
def test_a_shard_that_is_not_read_is_refused(make, odd):
    root = make(f"0.jsonl {odd}")
    for reader in sp.read, sp.read_jsonl:
        with pytest.raises(ValueError, match=rf"/d/{odd} may be data.*/d/\*\*/\*\.jsonl$"):
            reader(root)
    assert list(sp.read(f"{root}/**/*.jsonl")) == ROWS


def test_a_description_does_not_stand_in_for_unknown_shards(make):
    with pytest.raises(ValueError, match=r"a\.avro may be data"):
        sp.read(make("a.avro", {"stats.json": b"{}"}))


@pytest.mark.parametrize(
    ("reader", "train", "rest"),
    [
        ("read_jsonl", "train-00000-of-00001.jsonl", "test-00000-of-00001.jsonl"),
        ("read_jsonl", "de/c4-train.0.json.gz en/c4-train.0.json.gz", "en/c4-validation.0.json.gz"),
        ("read_jsonl", "train/0.jsonl train/test_1.jsonl", "dev/0.jsonl"),
        ("read_tokens", "pretrain_train_1.bin", "pretrain_val_0.bin"),
        ("read_tfrecord", "train-0", "validation-0"),
        ("read_tar", "split=train/0.tar", "split=test/0.tar"),
        ("read_files", "Train2017/cat/1.jpg", "Val2017/cat/1.jpg"),
    ],
)
def test_splits_are_refused_with_a_pattern_that_reads_one(make, reader, train, rest):
    root = make(f"{train} {rest}")
    with pytest.raises(ValueError, match=r"holds the splits \['[Tt]rain', '\w+'\]") as caught:
        getattr(sp, reader)(root, *[8] * (reader == "read_tokens"))
    assert taken(re.search(r"such as (\S+),", str(caught.value))[1], reader) == train.split()
    both = f"{train} {rest}".split()
    assert taken([f"{root}/{name}" for name in both], reader) == both


@pytest.mark.parametrize(
    "names",
    [
        "train-0.parquet train-1.parquet",
        "latest.parquet pretrain.parquet value.parquet",
        "split=test/0.parquet split=train/0.parquet",
    ],
)
def test_other_names_are_no_splits(make, names):
    assert taken(make(names), "read_parquet") == names.split()
