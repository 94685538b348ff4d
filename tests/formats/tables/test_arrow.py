"""Arrow IPC files and streams."""

import gzip
import shutil

import datasets
import numpy as np
import pyarrow as pa
import pytest

import shardpipe as sp
from shardpipe.formats.tables import arrow
from webserver import serving

WORDS = pa.array([f"w{i % 7}" for i in range(60)])
TABLE = pa.table({"id": range(60), "word": WORDS, "x": [[1] * (i % 3) for i in range(60)]})


def write(path, table=TABLE, new=pa.ipc.new_stream, compression=None):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_batch(table.to_batches()[0].slice(0, 0))
        writer.write_table(table, 8)
    return path


def plain(rows):
    return [{**row, "x": row["x"].tolist()} for row in rows]


def assert_reads(pipe, blocks):
    assert plain(pipe) == TABLE.to_pylist()
    assert sorted(plain(pipe.shuffle()), key=lambda row: row["id"]) == TABLE.to_pylist()
    full = [row["id"] for row in pipe.shuffle()] == list(sp.arange(60).shuffle())
    assert full != blocks


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("words", [WORDS, WORDS.dictionary_encode(), WORDS.cast(pa.string_view())])
def test_local_and_remote(tmp_path, monkeypatch, new, compression, words):
    if words.type == pa.string_view() and int(pa.__version__.split(".")[0]) < 25:
        pytest.skip("pyarrow crashes as it writes an empty slice of views")
    monkeypatch.setattr(arrow, "_BLOCK_BYTES", 400)
    path = write(tmp_path / "a.arrow", TABLE.set_column(1, "word", words), new, compression)
    assert_reads(sp.read_arrow(path), blocks=bool(compression))
    if not compression:
        with serving(tmp_path) as server:
            assert_reads(sp.read_arrow(f"{server.url}/a.arrow"), blocks=True)


def drawn(kind, rng):
    if pa.types.is_fixed_size_list(kind):
        return [drawn(kind.value_type, rng) for _ in range(kind.list_size)]
    if pa.types.is_nested(kind):
        return [drawn(kind.value_type, rng) for _ in range(rng.integers(5))]
    if kind in (pa.binary(), pa.large_binary()):
        return rng.bytes(rng.integers(20))
    return "aé\0字" * rng.integers(4) if "string" in str(kind) else int(rng.integers(100))


FLAT = [
    *(pa.int8(), pa.uint64(), pa.float32(), pa.list_(pa.list_(pa.int16(), 3), 2)),
    *(pa.string(), pa.large_string(), pa.binary(), pa.large_binary()),
    *(pa.list_(pa.uint16()), pa.large_list(pa.float64()), pa.list_(pa.list_(pa.int32(), 2))),
]


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_flat_columns_are_gathered_without_opening_a_batch(tmp_path, monkeypatch, new):
    rng = np.random.default_rng(0)
    table = pa.table({str(k): pa.array([drawn(k, rng) for _ in range(99)], k) for k in FLAT})
    for number, (start, stop) in enumerate([(0, 41), (41, 41), (41, 99)]):
        with new(tmp_path / f"{number}.arrow", table.schema) as writer:
            writer.write_batch(table.to_batches()[0][:0])
            writer.write_table(table[start:stop], 8)
    names, order = table.column_names[::-1], [*rng.permutation(99).tolist(), 5, 5]
    rows = sp.read_arrow(tmp_path, columns=names).batch(99)[0]  # in order, so from the batches
    monkeypatch.delattr(arrow.Arrow, "_batches")
    gathered = list(sp.read_arrow(tmp_path, columns=names).reindex(order))
    assert repr(gathered) == repr([rows[row] for row in order])
    lists = [{k: v.tolist() if hasattr(v, "tolist") else v for k, v in r.items()} for r in gathered]
    assert lists == table.take(order).to_pylist()


@pytest.mark.parametrize("last", [[], [None], None])
def test_empty_and_null_lists_in_one_batch_of_many(tmp_path, last):
    lists = [[1, 2]] * 16 + [last] * 4
    table = pa.table({"x": pa.array(lists, pa.list_(pa.int8())), "s": [""] * 20})
    rows = sp.read_arrow(write(tmp_path / "a.arrow", table)).reindex([19, 0, 17])
    found = [row["x"].tolist() if hasattr(row["x"], "tolist") else row["x"] for row in rows]
    assert found == [last, [1, 2], last] and rows[0]["s"] == ""


def test_a_gzipped_stream(tmp_path):
    (tmp_path / "a.arrow.gz").write_bytes(gzip.compress(write(tmp_path / ".x").read_bytes()))
    assert_reads(sp.read_arrow(tmp_path), blocks=True)


def test_lengths_come_from_the_offsets(tmp_path):
    source = sp.read_arrow(write(tmp_path / "a.arrow"))._node.source
    assert source.lengths("x").tolist() == [0, 1, 2] * 20 and source.lengths("id") is None


@pytest.mark.parametrize("cached", [False, True])
def test_a_null_inner_list_of_fixed_size_is_filled(tmp_path, cached):
    lists = pa.array(
        [[[1, 2], None], [[3, None]], [None], [[5, 6]]], pa.list_(pa.list_(pa.int8(), 2))
    )
    rows = sp.read_arrow(write(tmp_path / "a.arrow", pa.table({"x": lists})))
    rows = rows.cache(tmp_path / "c", "v1") if cached else rows
    assert [row["x"] for row in rows[:3]] == lists.to_pylist()[:3]
    padded = rows.batch(4).collate(ragged="pad", fill_null=9)[0]["x"]
    assert padded.flatten(1).tolist() == [[1, 2, 9, 9], [3, 9, 0, 0], [9, 9, 0, 0], [5, 6, 0, 0]]
    assert rows.batch(1).collate(fill_null=9)[2]["x"].tolist() == [[[9, 9]]]


def test_save_to_disk(tmp_path):
    rows = datasets.Dataset(TABLE)
    datasets.DatasetDict(train=rows, test=rows).save_to_disk(tmp_path, num_shards={"train": 3})
    first = next((tmp_path / "train").glob("*.arrow"))
    shutil.copy(first, tmp_path / "train/cache-0.arrow")
    assert_reads(sp.read_arrow(tmp_path / "train"), blocks=False)
    assert sp.read_arrow(tmp_path / "test", columns=["word"])[1] == {"word": "w1"}
    with pytest.raises(ValueError, match=r"splits \['train', 'test'\]"):
        sp.read_arrow(tmp_path)
    first.unlink()
    with pytest.raises(FileNotFoundError, match=first.stem):
        sp.read_arrow(tmp_path / "train")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-8], "stops after 60 rows"),
        (lambda data: data[:-30], "cut short"),
        (lambda data: data * 2, "more bytes"),
        (
            lambda data: data.replace(b"\x04\0\0\0\x06\0\0\0\x08", b"\x04\0\0\0\x06\0\0\x70\x08"),
            "damaged",
        ),
        (lambda data: b"", "cut short"),
    ],
)
def test_damage(tmp_path, damage, cause):
    path = write(tmp_path / "a.arrow")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises((ValueError, OSError), match=rf"a\.arrow.*{cause}"):
        sp.read_arrow(path)


class Unhashable(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.int32(), "tests.unhashable")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, data):
        return cls()


def test_a_users_extension_type_reads_as_its_storage(tmp_path):
    column = pa.ExtensionArray.from_storage(Unhashable(), pa.array([3, 4], pa.int32()))
    batch = pa.record_batch({"a": [1, 2], "t": column})
    for name in "01":
        with pa.ipc.new_file(tmp_path / f"{name}.arrow", batch.schema) as file:
            file.write_batch(batch)
    pa.register_extension_type(Unhashable())
    try:
        assert list(sp.read_arrow(tmp_path)) == [{"a": 1, "t": 3}, {"a": 2, "t": 4}] * 2
    finally:
        pa.unregister_extension_type("tests.unhashable")
