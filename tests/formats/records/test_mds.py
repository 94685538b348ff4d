import gzip
import hashlib
import io
import json
import pickle
import struct
from decimal import Decimal

import fsspec
import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import shardpipe as sp
from reference import assert_resumes
from shell import run
from webserver import serving

COLUMNS = {"id": ("int16", 2), "text": ("str", None)}


def write(folder, shards, columns=COLUMNS, packed=False):
    """Each sample is a list of its columns' bytes."""
    folder.mkdir(exist_ok=True)
    encodings, sizes = zip(*columns.values(), strict=True)
    settings = {"column_names": list(columns), "column_encodings": encodings, "column_sizes": sizes}
    listed = []
    for number, samples in enumerate(shards):
        parts = [json.dumps(settings).encode()]
        for fields in samples:
            stated = [len(field) for field, size in zip(fields, sizes, strict=True) if not size]
            parts.append(b"".join([np.array(stated, "<u4"), *fields]))
        offsets = np.cumsum(list(map(len, parts))) + 4 * len(samples) + 8
        data = b"".join([np.array([len(samples), *offsets], "<u4"), *parts])
        name, hashes = f"shard.{number:05}.mds", {"sha1": hashlib.sha1(data).hexdigest()}
        facts = {"raw_data": {"basename": name, "bytes": len(data), "hashes": hashes}}
        if packed:
            name, data = f"{name}.gz", gzip.compress(data, 0)
            facts["zip_data"] = {"basename": name, "bytes": len(data)}
        (folder / name).write_bytes(data)
        listed.append({"format": "mds", "version": 2, "samples": len(samples)} | settings | facts)
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": listed}))
    return folder


def samples(*ids):
    return [[struct.pack("<h", i), b"row %d" % i] for i in ids]


def rows(*ids):
    return [{"id": i, "text": f"row {i}"} for i in ids]


@pytest.mark.parametrize("packed", [False, True])
def test_shards_read_shuffle_and_resume(tmp_path, packed):
    write(tmp_path, [samples(0, 1, 2), [], samples(3, 4)], packed=packed)
    fsspec.filesystem("memory").put(f"{tmp_path}/", f"/{tmp_path.name}", recursive=True)
    for path in tmp_path, tmp_path / "index.json", f"memory://{tmp_path.name}":
        assert list(sp.read_mds(path)) == list(sp.read(path)) == rows(0, 1, 2, 3, 4)
    pipe = pickle.loads(pickle.dumps(sp.read_mds(tmp_path, columns=["id"])))
    assert_close(pipe.batch(5).collate()[0], {"id": torch.arange(5, dtype=torch.int16)})
    assert sorted(assert_resumes(pipe.shuffle, lambda row: row["id"])[0]) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", ["", "/index.json"])
def test_a_portable_index_spares_every_request(tmp_path, name):
    write(tmp_path / "data", [samples(0, 1), samples(2)], packed=True)
    assert run(f"index {tmp_path}/data{name} --to {tmp_path}/index").code == 0
    with serving(tmp_path) as server:
        pipe = sp.read(f"{server.url}/data{name}", index=tmp_path / "index")
        assert len(pipe) == 3 and not server.requests
        assert_close([row["id"] for row in pipe], [row["id"] for row in rows(0, 1, 2)])


def test_a_download_that_was_decompressed(tmp_path):
    packed = write(tmp_path, [samples(0)], packed=True) / "shard.00000.mds.gz"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    assert list(sp.read_mds(tmp_path)) == rows(0)


def test_folders_within_are_read_once(tmp_path):
    shards = []
    for i in 2, 10:
        (shard,) = json.loads((write(tmp_path / f"{i}", [samples(i)]) / "index.json").read_text())[
            "shards"
        ]
        shard["raw_data"]["basename"] = f"{i}/shard.00000.mds"
        shards.append(shard)
    assert list(sp.read_mds(tmp_path)) == list(sp.read_mds(tmp_path / "*")) == rows(2, 10)
    (tmp_path / "index.json").write_text(json.dumps({"shards": shards[::-1]}))
    assert list(sp.read_mds(tmp_path)) == rows(10, 2)


def one(folder, encoding, data, size=None):
    return sp.read_mds(write(folder, [[[data]]], {"x": (encoding, size)}))


@pytest.mark.parametrize(
    ("encoding", "data", "value"),
    [
        ("int", struct.pack("<q", -(2**53) - 1), -(2**53) - 1),
        ("uint64", b"\xff" * 8, 2**64 - 1),
        ("float16", struct.pack("<e", 0.5), 0.5),
        ("json", b'{"a": [null]}', {"a": [None]}),
        ("str_int", b"%d" % 10**30, 10**30),
        ("str_decimal", b"0.10", Decimal("0.10")),
        ("bytes", b"", b""),
    ],
)
def test_plain_encodings(tmp_path, encoding, data, value):
    assert one(tmp_path, encoding, data)[0] == {"x": value}


@pytest.mark.parametrize(
    ("encoding", "head"),
    [("ndarray", [17, 8, 2, 3]), ("ndarray:int16", [9, 2, 0, 3, 0]), ("ndarray:int16:2,3", [])],
)
def test_arrays(tmp_path, encoding, head):
    array = torch.arange(6, dtype=torch.int16).view(2, 3)
    assert_close(one(tmp_path, encoding, bytes(head) + array.numpy().tobytes())[0]["x"], array)


def test_images_are_bytes_that_decode_knows(tmp_path):
    Image.new("L", (2, 1), 9).save(buffer := io.BytesIO(), "PNG")
    png, pixels = buffer.getvalue(), struct.pack("<3I", 2, 1, 1) + b"L\x09\x09"
    image = torch.full((1, 2, 3), 9, dtype=torch.uint8)
    for encoding, data, expected in [
        ("png", png, image),
        ("pil", pixels, image),
        ("list[png]", struct.pack("<3I", 0, 1, len(png)) + png, [image]),
        ("jpeg_array", struct.pack("<2I", 1, len(png)) + png, [image]),
    ]:
        assert_close(one(tmp_path / encoding, encoding, data).decode()[0]["x"], expected)
    assert sp.read_mds(tmp_path / "png")[0] == {"x": png}


def test_columns_that_cannot_be_read_can_be_left_out(tmp_path):
    plain = write(tmp_path / "a", [samples(0)])
    pickled = write(tmp_path / "b", [samples(1)], COLUMNS | {"text": ("pkl", None)})
    renamed = write(tmp_path / "c", [samples(2)], {"id": COLUMNS["id"], "other": ("str", None)})
    for paths, words in [
        (pickled, "could run code"),
        ([plain, pickled], "encoding pkl in .* but str in"),
        ([plain, renamed], "no column 'other'"),
    ]:
        with pytest.raises(ValueError, match=words):
            sp.read_mds(paths)
    assert [row["id"] for row in sp.read_mds(tmp_path, columns=["id"])] == [0, 1, 2]


@pytest.mark.parametrize("packed", [False, True])
def test_a_cut_or_missing_file_is_refused(tmp_path, packed):
    for file in sorted(write(tmp_path, [samples(0, 1)], packed=packed).iterdir(), reverse=True):
        file.write_bytes((whole := file.read_bytes())[:-11])
        with pytest.raises(ValueError, match=rf"(?s)(?=.*{file.name}).*(cut short|damaged)"):
            sp.read_mds(tmp_path)
        file.unlink()
        with pytest.raises(FileNotFoundError, match=file.name.removesuffix(".gz")):
            sp.read_mds(tmp_path)
        file.write_bytes(whole)


def flip(file, at, packed=False):
    data = bytearray(gzip.decompress(file.read_bytes()) if packed else file.read_bytes())
    data[at] ^= 0x80
    file.write_bytes(gzip.compress(data, 0) if packed else data)


@pytest.mark.parametrize(
    ("at", "packed", "words"),
    [(0, False, "2 samples"), (11, False, "offset"), (12, False, "offset"), (-1, True, "sha1")],
)
def test_a_damaged_shard_is_refused(tmp_path, at, packed, words):
    flip(next(write(tmp_path, [samples(0, 1)], packed=packed).glob("shard*")), at, packed)
    with pytest.raises(ValueError, match=rf"shard\.00000.*damaged.*{words}"):
        sp.read_mds(tmp_path)


@pytest.mark.parametrize("at", [-1, -8], ids=["text", "size"])
def test_a_damaged_sample_raises_after_those_before_it(tmp_path, at):
    flip(write(tmp_path, [samples(0, 1, 2, 3)]) / "shard.00000.mds", at)
    outputs = iter(sp.read_mds(tmp_path))
    assert [next(outputs) for _ in range(3)] == rows(0, 1, 2)
    with pytest.raises(ValueError, match=r"(?s)damaged.*shard\.00000\.mds, row 3"):
        next(outputs)


def test_an_index_cannot_lead_out_of_its_folder(tmp_path):
    write(tmp_path, [samples(0)])
    index = write(tmp_path / "a", [samples(1)]) / "index.json"
    index.write_text(index.read_text().replace("shard.0", "../shard.0"))
    with pytest.raises(ValueError, match="outside"):
        sp.read_mds(index)


@pytest.mark.parametrize("pattern", ["", "*"])
def test_shards_without_their_index_are_not_passed_over(tmp_path, pattern):
    for i in range(2):
        write(tmp_path / f"{i}", [samples(i)])
    (tmp_path / "1/index.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"1/shard\.00000\.mds has no index\.json"):
        sp.read_mds(tmp_path / pattern)
