import pickle
import struct

import fsspec
import numpy as np
import pytest
import torch

import shardpipe as sp
from reference import assert_resumes

DOCUMENTS = [[[1, 2], [3]], [], [[65535]], [[4], [], [5, 6, 7]]]
JOINED = [[1, 2, 3], [], [65535], [4, 5, 6, 7]]


def write(prefix, documents=DOCUMENTS, dtype="<u2", *, borders=None, tail=b""):
    sequences = [np.array(tokens, dtype) for document in documents for tokens in document]
    borders = np.cumsum([0, *map(len, documents)]) if borders is None else borders
    code = {"<u2": 8, "<i4": 4, "<f4": 7}[dtype]
    parts = [
        struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(sequences), len(borders)),
        np.array(list(map(len, sequences)), "<i4"),
        np.cumsum([0, *(tokens.nbytes for tokens in sequences)])[:-1],
        np.array(borders, "<i8"),
    ]
    prefix.with_name(f"{prefix.name}.idx").write_bytes(b"".join([*parts, tail]))
    prefix.with_name(f"{prefix.name}.bin").write_bytes(b"".join(sequences))
    return prefix


def tokens(pipe):
    return [row["input_ids"].tolist() for row in pipe]


@pytest.mark.parametrize("name", ["v1.0", "v1.0.bin", "v1.0.idx", "v*", "*.idx", ""])
def test_a_row_is_a_document_however_the_pair_is_named(tmp_path, name):
    write(tmp_path / "v1.0")
    pipe = sp.read_megatron(tmp_path / name)
    assert tokens(pipe) == tokens(sp.read(tmp_path / name)) == JOINED
    assert pipe[0]["input_ids"].dtype == torch.int64


def test_pairs_of_unlike_dtypes_shuffle_and_resume(tmp_path):
    write(tmp_path / "2")
    write(tmp_path / "3", [])
    write(tmp_path / "10", [[[70000, 8]]], "<i4", tail=b"\0")
    pipe = sp.read_megatron(tmp_path, columns=["input_ids"])
    assert tokens(pickle.loads(pickle.dumps(pipe))) == [*JOINED, [70000, 8]]
    assert pipe._node.input.source.lengths("input_ids").tolist() == [3, 0, 1, 4, 2]
    epochs = assert_resumes(pipe.shuffle, lambda row: row["input_ids"].tolist())
    assert sorted(epochs[0]) == sorted(tokens(pipe))


def test_a_new_index_is_noticed_and_may_mark_no_documents(tmp_path):
    assert len(sp.read_megatron(write(tmp_path / "a"))) == 4
    write(tmp_path / "b", borders=[0]).with_suffix(".idx").replace(tmp_path / "a.idx")
    assert tokens(sp.read_megatron(tmp_path / "a")) == [[1, 2], [3], [65535], [4], [], [5, 6, 7]]


def test_a_remote_pair(tmp_path):
    write(tmp_path / "a")
    fsspec.filesystem("memory").put(f"{tmp_path}/", f"/{tmp_path.name}", recursive=True)
    assert tokens(sp.read_megatron(f"memory://{tmp_path.name}/a", storage_options={})) == JOINED


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_every_cut_is_refused(tmp_path, suffix):
    file = write(tmp_path / "a").with_suffix(suffix)
    whole = file.read_bytes()
    for size in range(len(whole)):
        file.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=rf"a\{suffix} .*cut short"):
            sp.read_megatron(tmp_path / "a")
    file.unlink()
    with pytest.raises(FileNotFoundError, match=rf"a\{suffix}"):
        sp.read_megatron(tmp_path)


@pytest.mark.parametrize(
    ("at", "words"),
    [(0, "no Megatron"), (9, "version"), (25, "header"), (34, "place"), (66, "place")],
)
def test_a_damaged_index_is_refused(tmp_path, at, words):
    file = write(tmp_path / "a").with_suffix(".idx")
    data = bytearray(file.read_bytes())
    data[at] ^= 0x40
    file.write_bytes(data)
    with pytest.raises(ValueError, match=rf"a\.idx .*{words}"):
        sp.read_megatron(file)


@pytest.mark.parametrize(
    "options", [{"borders": [0, 2]}, {"borders": [0, 9, 6]}, {"borders": [1, 6]}, {"dtype": "<f4"}]
)
def test_an_index_that_would_lose_or_change_tokens_is_refused(tmp_path, options):
    with pytest.raises(ValueError, match=r"a\.idx .*(damaged|integer tokens)"):
        sp.read_megatron(write(tmp_path / "a", **options))


def test_a_pattern_notices_a_pair_that_has_lost_its_tokens(tmp_path):
    for name in "ab":
        write(tmp_path / name)
    (tmp_path / "b.bin").unlink()
    with pytest.raises(FileNotFoundError, match=r"b\.bin"):
        sp.read_megatron(tmp_path / "*")


def test_read_tokens_takes_no_other_width_than_the_index_states(tmp_path):
    write(tmp_path / "a", [[[70_000, 70_001]]], "<i4")
    with pytest.raises(ValueError, match='pass dtype="int32"'):
        sp.read_tokens(tmp_path / "a.bin", 2)
    assert tokens(sp.read_tokens(tmp_path / "a.bin", 2, "int32")) == [[70_000, 70_001]]
