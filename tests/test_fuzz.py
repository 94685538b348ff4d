"""Damaged input gives a clear error or a right answer, quickly and in little memory.

SHARDPIPE_FUZZ_ROUNDS sets the rounds of each test, and SHARDPIPE_FUZZ_SEED draws other ones.
"""

import copy
import os
import random
import resource
import shutil
import struct
import tarfile
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import save_file

import shardpipe as sp
from formats.records import test_mds, test_megatron, test_tar, test_tfrecord
from reference import saved

ROUNDS = int(os.environ.get("SHARDPIPE_FUZZ_ROUNDS", "200"))
pytestmark = [pytest.mark.usefixtures("cache_folder"), pytest.mark.timeout(30 + ROUNDS // 10)]
TENSOR = torch.arange(1, 13).view(3, 4)
LENGTHS = [
    b"\xff" * 4,
    b"\xff\xff\xff\x7f",
    b"\xff" * 7 + b"\x7f",
    b"\xff" * 8,
    bytes(4),
    b"7" * 11,
]


@pytest.fixture
def rng():
    """With 2 GB more address space at most, which turns a trusted length into a MemoryError."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    room = psutil.Process().memory_info().vms + 2**31
    resource.setrlimit(resource.RLIMIT_AS, (room, limits[1]))
    yield random.Random(os.environ.get("SHARDPIPE_FUZZ_SEED", "0"))
    resource.setrlimit(resource.RLIMIT_AS, limits)


def damaged(data, rng):
    """Cut, or with a bit or a length changed; mostly near bytes that say something."""
    at = rng.choice([i for i, byte in enumerate(data) if byte or rng.random() < 0.02])
    patch = rng.choice(
        [None, rng.choice(LENGTHS), *[bytes([data[at] ^ 1 << rng.randrange(8)])] * 2]
    )
    return (
        data[:at] if patch is None else (data[:at] + patch + data[at + len(patch) :])[: len(data)]
    )


def plain(pipe):
    return [{k: v.tolist() if torch.is_tensor(v) else v for k, v in row.items()} for row in pipe]


@contextmanager
def refusal(words, given):
    """Lets an error pass if it is of a kind that we raise on purpose, and has these words."""
    try:
        yield
    except Exception as error:
        text = "\n".join([str(error), *getattr(error, "__notes__", [])])
        if not (isinstance(error, ValueError | FileNotFoundError) and words in text):
            error.add_note(f"given {given!r:.300}")
            raise


def tar(folder, style=tarfile.PAX_FORMAT, name="a.tar"):
    test_tar.write(folder / name, "0.jpg", "0.txt", "long." + "é" * 70, "2.txt", format=style)


def llmc(folder):
    header = struct.pack("<3i", 20240520, 1, 12).ljust(1024, b"\0")
    (folder / "a.bin").write_bytes(header + np.arange(12, dtype="<u2").tobytes())


def mds(folder, packed=False):
    columns = {**test_mds.COLUMNS, "array": ("ndarray", None), "images": ("list[png]", None)}
    more = [bytes([8, 4, 2, 7, 7]), struct.pack("<3I", 0, 1, 1) + b"x"]
    test_mds.write(folder, [[row + more for row in test_mds.samples(1, 2, 3)]], columns, packed)


def tfrecord(folder):
    (folder / "a.tfrecord").write_bytes(test_tfrecord.numbered(1, 2, 3))


def same(rows, clean):
    return rows == clean


def as_many(rows, clean):
    """For formats with no checksum over their values."""
    return len(rows) == len(clean)


def same_tokens(rows, clean):
    """Megatron's border between documents may move to another sequence unseen."""
    own, expected = ([t for row in each for t in row["input_ids"]] for each in (rows, clean))
    return as_many(rows, clean) and own == expected


def bare_or_as_many(rows, clean):
    """A file that has lost its magic number is one of bare tokens, header and all."""
    return as_many(rows, clean) or not rows or rows[0] != clean[0]


def tokens(folder):
    return sp.read_tokens(folder, 1)


FORMATS = {
    "pax": (tar, "*", sp.read_tar, as_many),
    "gnu": (lambda f: tar(f, tarfile.GNU_FORMAT), "*", sp.read_tar, as_many),
    "tgz": (lambda f: tar(f, name="a.tar.gz"), "*", sp.read_tar, same),
    "llm.c": (llmc, "*", tokens, bare_or_as_many),
    "npy": (lambda f: np.save(f / "a", np.arange(1, 13, dtype="u2")), "*", tokens, bare_or_as_many),
    "megatron": (lambda f: test_megatron.write(f / "a"), "*.idx", sp.read_megatron, same_tokens),
    "mds": (mds, "*.mds", sp.read_mds, as_many),
    "mds.gz": (lambda f: mds(f, packed=True), "*.gz", sp.read_mds, same),
    "mds index": (mds, "*.json", sp.read_mds, as_many),
    "npz": (lambda f: np.savez_compressed(f / "a", x=TENSOR), "*", sp.read_npz, same),
    "safetensors": (lambda f: save_file({"x": TENSOR}, f / "a.safetensors"), "*", sp.read, as_many),
    # It records no total, so a cut between records cannot be seen.
    "tfrecord": (tfrecord, "*", sp.read_tfrecord, lambda rows, clean: rows == clean[: len(rows)]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_data_files(tmp_path, rng, name):
    write, pattern, read, right = FORMATS[name]
    (first := tmp_path / "clean").mkdir()
    write(first)
    clean, (file,) = plain(read(first)), first.glob(pattern)
    for number in range(ROUNDS):
        data = damaged(whole := file.read_bytes(), rng)
        if len(data) == len(whole) and data.count(b"long.") < whole.count(b"long."):
            continue  # no checksum covers a long name in a tar, and one with no dot is no sample's
        folder = shutil.copytree(first, tmp_path / str(number))
        (folder / file.name).write_bytes(data)
        with refusal(str(folder), data):
            assert right(plain(read(folder)), clean)
        shutil.rmtree(folder)


def test_a_damaged_index_is_built_again(tmp_path, cache_folder, rng):
    tar(tmp_path)
    clean = list(sp.read_tar(tmp_path))
    (index,) = (cache_folder / "indexes").iterdir()
    whole = index.read_bytes()
    for _ in range(ROUNDS):
        index.write_bytes(damaged(whole, rng))
        assert list(sp.read_tar(tmp_path)) == clean
        assert index.read_bytes() == whole


def slots(value):
    """Each container inside, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


STATEFUL = {
    "indexed": lambda: sp.from_sequence(range(24)).shuffle().sharding_filter().batch(2),
    "filtered": lambda: sp.from_sequence(range(24)).filter(bool).batch(2),
    "mixed": lambda: (
        sp.mix([sp.from_sequence(range(i, i + 12)) for i in (0, 12)], [1, 1]).header(12).batch(2)
    ),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_states(rng, name):
    """Another number may be another true place, so any rows of the data may follow."""
    pipe = STATEFUL[name]()
    next(outputs := iter(pipe))
    clean = saved(pipe)
    assert list(outputs)
    for _ in range(ROUNDS):
        holder, key = rng.choice(list(slots(state := copy.deepcopy(clean))))
        holder[key] = rng.choice([None, -1, 3, 2**62, 2**80, 0.5, "", "x", [], [[]], {}, ...])
        if holder[key] is ...:
            del holder[key]
        with refusal("state", state):
            (pipe := STATEFUL[name]()).load_state_dict(state)
            rows = [row for batch in pipe for row in batch]
            assert len(rows) == len({*rows} & {*range(24)})


def test_dims(rng):
    images, scale = torch.arange(48).view(2, 2, 3, 4), torch.arange(4)
    for _ in range(ROUNDS * 3):
        parts = list("h w c, c -> c h w")
        at = rng.randrange(len(parts))
        parts[at : at + rng.randrange(3)] = rng.choice(["", *"hwc ,()1_é\0", "...", "->", "9" * 30])
        with refusal("", dims := "".join(parts)):
            pipe = sp.from_sequence([{"x": image} for image in images])
            rows = [row["x"] for row in pipe.broadcast_map(torch.mul, "x", scale, dims=dims)]
            assert [row.sum() for row in rows] == [(image * scale).sum() for image in images]
