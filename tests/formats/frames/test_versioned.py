"""Lance and Delta: tables whose log says which rows count."""

import base64
import datetime
import json
import shutil
import struct
import subprocess
import uuid
from itertools import islice

import deltalake
import lance
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs

import shardpipe as sp
from jobs.parts import drain, loader
from reference import saved
from shardpipe.formats.frames.delta import Delta
from shardpipe.formats.frames.lance import Lance
from shardpipe.storage.directories import Directory
from shardpipe.testing import check_source
from shell import COMMAND


def table(start, stop):
    ids = range(start, stop)
    return pa.table({"id": ids, "text": [f"row {n}" for n in ids]})


def write(kind, path, rows, mode="append"):
    if kind == "lance":
        lance.write_dataset(rows, path, mode=mode if path.exists() else "create")
    else:
        deltalake.write_deltalake(path, rows, mode=mode)


def ids(rows):
    rows = list(rows)
    assert all(row["text"] == f"row {row['id']}" for row in rows)
    return [row["id"] for row in rows]


KEPT = [n for n in range(100, 160) if n % 7]


@pytest.fixture(params=["lance", "delta"])
def kind(request):
    return request.param


@pytest.fixture
def path(kind, tmp_path):
    """Overwritten, appended to, and with rows deleted."""
    path = tmp_path / "table"
    write(kind, path, table(0, 10))
    write(kind, path, table(100, 130), "overwrite")
    write(kind, path, table(130, 160))
    (lance.dataset if kind == "lance" else deltalake.DeltaTable)(path).delete("id % 7 = 0")
    return path


def test_only_current_rows_come(kind, path):
    pipe = sp.read(path)
    assert sorted(ids(pipe)) == KEPT and len(pipe) == len(KEPT)
    order = ids(pipe.shuffle())
    assert order != ids(pipe) and sorted(order) == KEPT
    assert ids(drain(loader(pipe.shuffle()))) == order
    assert [pipe[n]["id"] for n in (40, 3)] == [ids(pipe)[n] for n in (40, 3)]
    assert list(sp.read(path, columns=["id"], version=int(kind == "lance"))[9].items()) == [
        ("id", 9)
    ]
    check_source({"lance": Lance, "delta": Delta}[kind](Directory(str(path)), None, None))
    with pytest.raises(ValueError, match="no column 'nope'"):
        sp.read(path, columns=["nope"])


def test_a_state_pins_the_version(kind, path):
    def job(path, ranks, **options):
        rows = sp.read(path, **options).shuffle()
        own = (rows.sharding_filter(rank=rank, world_size=ranks) for rank in range(ranks))
        return [pipe.batch(global_size=6) for pipe in own]

    old, built, version = job(path, 2), sp.read(path), 3 + (kind == "lance")
    seen = [row for pipe in old for batch in islice(pipe, 3) for row in batch]
    write(kind, path, table(200, 210))
    assert sorted(ids(built)) == KEPT
    with pytest.raises(ValueError, match=f"version={version}"):
        job(path, 1)[0].load_state_dict(saved(old[0]))
    for pipe in job(shutil.copytree(path, path.with_name("moved")), 3, version=version):
        pipe.load_state_dict(saved(old[0]))
        seen += [row for batch in pipe for row in batch]
    assert sorted(ids(seen)) == KEPT


def test_a_file_that_is_gone_is_never_skipped(kind, path):
    pipe = sp.read(path).skip_errors(1000)
    for file in [*path.glob("*.parquet"), *path.glob("data/*")]:
        file.unlink()
    with pytest.raises((OSError, ValueError), match="table/"):
        list(pipe)


def test_a_damaged_log_names_its_table(kind, path):
    newest = (
        min(path.glob("_versions/*.manifest")) if kind == "lance" else max(path.rglob("*.json"))
    )
    data = newest.read_bytes()
    for damaged in data[:-9], bytes(len(data)), b"":
        newest.write_bytes(damaged)
        with pytest.raises((OSError, ValueError), match=f"{path}, which may be cut short"):
            sp.read(path)


def test_a_delta_file_that_the_log_does_not_describe_is_refused(tmp_path):
    write("delta", tmp_path, table(0, 10))
    pq.write_table(table(0, 5), next(tmp_path.glob("*.parquet")))
    with pytest.raises(ValueError, match=r"\.parquet has \d+ bytes, and the log states"):
        sp.read(tmp_path)


def test_a_panic_in_lance_is_an_error_of_the_rows(tmp_path):
    lance.write_dataset(table(0, 10), tmp_path).delete("id = 3")
    (file,) = tmp_path.glob("_deletions/*")
    with pa.ipc.open_file(file.read_bytes()) as whole:
        stored = whole.read_all()
    with pa.ipc.new_file(file, stored.schema) as writer:
        writer.write(stored)
    data = file.read_bytes()
    # The length of the buffer that holds the one number, which Arrow's Rust code trusts.
    file.write_bytes(data.replace(struct.pack("<qq", 0, 4), struct.pack("<qq", 0, 4000)))
    with pytest.raises(ValueError, match=f"(?s)PanicException.*{tmp_path}, row 0"):
        list(sp.read_lance(tmp_path))


def test_a_table_in_s3(path, s3_endpoint):
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": s3_endpoint}
    options["client_kwargs"] = {"region_name": "eu-west-1"}
    store, bucket = s3fs.S3FileSystem(**options), uuid.uuid4().hex
    store.mkdir(bucket)
    store.put(str(path), f"{bucket}/table", recursive=True)
    assert sorted(ids(sp.read(f"s3://{bucket}/table", storage_options=options).shuffle())) == KEPT


def test_wide_rows_are_gathered_whole_in_workers_too(kind, tmp_path):
    id = np.arange(120_000)
    for part in np.split(id, [50_000]):
        columns = {f"c{n}": pa.array(part + n, mask=part % 1000 == n) for n in range(1, 40)}
        write(kind, tmp_path / "wide", pa.table({"id": part, **columns}))
    pipe = sp.read(tmp_path / "wide").shuffle().batch(40_000).collate(fill_null=-1)
    for batches in list(pipe), drain(loader(pipe)):
        got, last = (np.concatenate([batch[k] for batch in batches]) for k in ("id", "c39"))
        assert np.array_equal(np.sort(got), id)
        assert np.array_equal(last, np.where(got % 1000 == 39, -1, got + 39))


def test_long_lance_rows_get_a_full_shuffle(tmp_path):
    blobs = [np.random.default_rng(n).bytes(2**15) for n in range(20)]
    lance.write_dataset(pa.table({"blob": blobs}), tmp_path / "a.lance")
    rows = sp.read_lance(tmp_path).shuffle()
    assert [row["blob"] for row in rows] == [blobs[n] for n in sp.arange(20).shuffle()]


def test_delta_partitions_and_added_columns(tmp_path):
    day = datetime.date(2020, 1, 2)
    rows = [{"id": n, "key": key, "day": day} for n, key in enumerate(["x y/%", None, "007"])]
    options = {"mode": "append", "partition_by": ["key", "day"], "schema_mode": "merge"}
    deltalake.write_deltalake(tmp_path, pa.Table.from_pylist(rows), **options)
    newer = {"id": 3, "key": "b", "day": day, "score": 0.5}
    deltalake.write_deltalake(tmp_path, pa.Table.from_pylist([newer]), **options)
    expected = [*(row | {"score": None} for row in rows), newer]
    assert sorted(sp.read_delta(tmp_path), key=lambda row: row["id"]) == expected
    assert [*sp.read_delta(tmp_path, columns=["day"])] == [{"day": day}] * 4
    deltalake.DeltaTable(tmp_path).delete()
    assert list(sp.read_delta(tmp_path).shuffle()) == []


def deletion_vector(rows):
    """Inline, as the Delta protocol has it: a Roaring bitmap of one container, in Z85."""
    head = 1681511377, 1, 0, 12346, 1, 0, len(rows) - 1, 16
    data = struct.pack(f"<IQIIIHHI{len(rows)}H", *head, *rows)
    digits, lower, upper = "0123456789", "abcdefghijklmnopqrstuvwxyz", "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    z85 = str.maketrans(
        f"{digits}{upper}{lower}!#$%&()*+-;<=>?@^_`{{|}}~",
        f"{digits}{lower}{upper}.-:+=^!/*?&<>()[]{{}}@%$#",
    )
    text = base64.b85encode(data, pad=True).decode().translate(z85)
    sizes = {"sizeInBytes": len(data), "cardinality": len(rows)}
    return {"storageType": "i", "pathOrInlineDv": text, **sizes}


def field(name, kind, number):
    mapping = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": f"c{number}"}
    return {"name": name, "type": kind, "nullable": True, "metadata": mapping}


def test_delta_deletion_vectors_and_renamed_columns(tmp_path):
    path, gone = tmp_path / "a b%20", [0, 3, *range(10, 20), 21, 33]
    (path / "_delta_log").mkdir(parents=True)
    stored = pa.table({"c1": range(40), "c2": [{"c3": -n} for n in range(40)]})
    pq.write_table(stored, file := path / "x y.parquet", row_group_size=10)
    user = {"type": "struct", "fields": [field("age", "long", 3), field("new", "long", 4)]}
    fields = [field("id", "long", 1), field("user", user, 2), field("part", "integer", 5)]
    features = ["deletionVectors", "columnMapping"]
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    about = {
        "id": "t",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": ["part"],
        "configuration": {"delta.columnMapping.mode": "name"},
    }
    add = {"path": "x%20y.parquet", "size": file.stat().st_size, "partitionValues": {"c5": "6"}}
    add |= {"modificationTime": 0, "dataChange": True, "stats": '{"numRecords": 40}'}
    actions = [
        {"protocol": versions | {"readerFeatures": features, "writerFeatures": features}},
        {"metaData": about},
        {"add": add | {"deletionVector": deletion_vector(gone)}},
    ]
    (path / "_delta_log" / f"{0:020}.json").write_text("\n".join(map(json.dumps, actions)))
    kept = [n for n in range(40) if n not in gone]
    expected = [{"id": n, "user": {"age": -n, "new": None}, "part": 6} for n in kept]
    assert list(pipe := sp.read(path)) == expected
    assert sorted(pipe.shuffle(), key=lambda row: row["id"]) == expected
    # deltalake cannot run in a fork of this process.
    dumped = subprocess.run([COMMAND, "dump", path], capture_output=True, check=True).stdout
    assert list(map(json.loads, dumped.splitlines())) == expected
