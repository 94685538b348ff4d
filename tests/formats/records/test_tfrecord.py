import gzip
import pickle
import struct
import zlib

import fsspec
import google_crc32c
import pytest
import torch
from torch.testing import assert_close

import shardpipe as sp
from reference import assert_resumes


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + varint(value >> 7)


def field(number, *parts):
    return bytes([number * 8 + 2]) + varint(sum(map(len, parts))) + b"".join(parts)


def feature(values):
    if values is None:
        return b""
    if values and isinstance(values[0], bytes):
        return field(1, *(field(1, value) for value in values))
    if values and isinstance(values[0], float):
        return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
    return field(3, field(1, *map(varint, values)))


def entries(values):
    return [field(1, field(1, name.encode()), field(2, data)) for name, data in values.items()]


def example(**features):
    return field(1, *entries({name: feature(values) for name, values in features.items()}))


def checked(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", (crc // 2**15 + crc * 2**17 + 0xA282EAD8) % 2**32)


def records(*payloads):
    return b"".join(checked(struct.pack("<Q", len(data))) + checked(data) for data in payloads)


def numbered(*ids):
    return records(*(example(id=[i]) for i in ids))


def ids(pipe):
    return [row["id"].item() for row in pipe]


def read(folder, data, **options):
    (folder / "a.tfrecord").write_bytes(data)
    return sp.read_tfrecord(folder, **options)


def test_an_examples_features(tmp_path):
    data = records(example(n=[-1, 2**53 + 1], f=[0.5], e=[], b=[b"x", b""], none=None))
    (row,) = read(tmp_path, data)
    assert list(row) == ["b", "e", "f", "n", "none"]
    assert (row.pop("b"), row.pop("none")) == ([b"x", b""], None)
    numbers = {"n": torch.tensor([-1, 2**53 + 1]), "f": torch.tensor([0.5])}
    assert_close(row, numbers | {"e": torch.zeros(0, dtype=torch.int64)})


def test_a_sequence_example_has_a_list_of_steps(tmp_path):
    steps = b"".join(field(1, feature(values)) for values in ([1, 2], [3]))
    (row,) = read(tmp_path, records(example(id=[7]) + field(2, *entries({"steps": steps}))))
    assert_close(row, {"id": torch.tensor([7]), "steps": [torch.tensor([1, 2]), torch.tensor([3])]})


def test_columns(tmp_path):
    data = records(example(a=[b"1"], b=[b"2"], c=[1]), example(a=[b"3"]))
    rows = [{"b": [b"2"], "a": [b"1"]}, {"b": None, "a": [b"3"]}]
    assert list(read(tmp_path, data, columns=["b", "a"])) == rows
    with pytest.raises(ValueError, match=r"no column 'z'; it has \['a', 'b', 'c'\]"):
        list(read(tmp_path, data, columns=["z"]))


@pytest.mark.parametrize("payload", [b"plain text", field(5, b"another message")])
def test_other_payloads_need_raw(tmp_path, payload):
    with pytest.raises(ValueError, match="raw=True"):
        list(read(tmp_path, records(payload)))
    assert list(read(tmp_path, records(payload), raw=True)) == [{"data": payload}]


def test_a_folder_of_shards_shuffles_and_resumes(tmp_path):
    files = [numbered(0, 1, 2), b"", gzip.compress(numbered(3, 4))]
    for i, data in enumerate(files):
        (tmp_path / f"x.tfrecord-{i}-of-3").write_bytes(data)
    (tmp_path / "features.json").write_text("{}")
    fsspec.filesystem("memory").put(f"{tmp_path}/", f"/{tmp_path.name}", recursive=True)
    pipe = pickle.loads(pickle.dumps(sp.read_tfrecord(tmp_path)))
    assert (
        ids(pipe)
        == ids(sp.read(f"memory://{tmp_path.name}/x.tfrecord-{{0..2}}-of-3"))
        == [0, 1, 2, 3, 4]
    )
    assert sorted(assert_resumes(pipe.shuffle, lambda row: row["id"].item())[0]) == ids(pipe)


def test_a_length_that_looks_like_gzip(tmp_path):
    assert read(tmp_path, records(bytes(0x8B1F)), raw=True)[0] == {"data": bytes(0x8B1F)}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_cut_inside_a_record_is_refused(tmp_path, pack):
    whole, first = numbered(0, 1), len(numbered(0))
    for size in range(first + 1, len(whole)):
        with pytest.raises(ValueError, match=rf"a\.tfrecord, row 1 at byte {first}: .*cut short"):
            read(tmp_path, pack(whole[:size]))
    with pytest.raises(ValueError, match=r"a\.tfrecord is cut short"):
        read(tmp_path, gzip.compress(whole)[:-9])


def test_every_flipped_byte_is_noticed(tmp_path):
    whole, first = numbered(0, 1, 2), len(numbered(0, 1))
    for at in range(first, len(whole)):
        data, seen = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], []
        with pytest.raises(ValueError, match=r"(?s)(?=.*checksum).*a\.tfrecord, row 2"):
            seen.extend(read(tmp_path, data))
        assert ids(seen) == ([] if at < first + 12 else [0, 1])


def test_a_huge_length_and_zlib_are_named(tmp_path):
    with pytest.raises(ValueError, match="past the limit"):
        read(tmp_path, checked(struct.pack("<Q", 2**63)))
    with pytest.raises(ValueError, match="zlib"):
        read(tmp_path, zlib.compress(numbered(0)))
