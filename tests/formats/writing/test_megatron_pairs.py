"""`write("x.idx")`, against the layout of Megatron-LM's `IndexedDataset`."""

import os
import struct

import numpy as np
import pytest
import torch

import shardpipe as sp

DOCUMENTS = [[1, 2, 3], [], [65535], list(range(50))]


def parse(prefix):
    """The tokens' dtype and the documents, by a plain reading of the two files."""
    index = prefix.with_suffix(".idx").read_bytes()
    magic, version, code, count, borders = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version, len(index)) == (b"MMIDIDX\0\0", 1, 34 + 12 * count + 8 * borders)
    numbers = struct.unpack_from(f"<{count}i{count}q{borders}q", index, 34)
    assert numbers[2 * count :] == tuple(range(count + 1))
    dtype, data = (
        {1: "uint8", 4: "int32", 8: "uint16"}[code],
        prefix.with_suffix(".bin").read_bytes(),
    )
    spans = zip(numbers[:count], numbers[count : 2 * count], strict=True)
    return dtype, [np.frombuffer(data, dtype, *span).tolist() for span in spans]


def documents(path):
    return [row["input_ids"].tolist() for row in sp.read(path)]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, "mixed"])
def test_each_row_is_a_document(tmp_path, kind):
    kinds = [list, list, np.array, torch.tensor] if kind == "mixed" else [kind] * 4
    rows = [{"text": "", "ids": own(ids)} for own, ids in zip(kinds, DOCUMENTS, strict=True) if ids]
    files = sp.from_sequence(rows).write(tmp_path / "a.idx", column="ids")
    assert sorted(os.listdir(tmp_path)) == ["a.bin", "a.idx"]
    assert parse(tmp_path / "a") == ("uint16", documents(files))
    assert documents(files) == [ids for ids in DOCUMENTS if ids]


def test_empty_documents_and_rows_of_one_length(tmp_path):
    sp.from_sequence(DOCUMENTS).write(tmp_path / "a.idx")
    assert parse(tmp_path / "a") == ("uint16", DOCUMENTS)
    sp.from_arrays(x=torch.arange(6).view(2, 3)).write(tmp_path / "b.idx", dtype="uint8")
    assert parse(tmp_path / "b") == ("uint8", [[0, 1, 2], [3, 4, 5]])


def test_a_late_large_token_widens_those_before(tmp_path, monkeypatch):
    monkeypatch.setattr("shardpipe.formats.writing.output._GATHERED_BYTES", 1)
    monkeypatch.setattr("shardpipe.formats.arrays.writer._WIDENED_TOKENS", 7)
    rows = [*DOCUMENTS * 9, [128_000], *DOCUMENTS]
    sp.from_sequence(rows).map(list).write(tmp_path / "a.idx")
    assert parse(tmp_path / "a") == ("int32", rows)


def test_ranks_write_pairs_that_a_rerun_keeps(tmp_path):
    def write(rank):
        rows = sp.from_sequence(DOCUMENTS * 3).sharding_filter(rank=rank, world_size=2)
        return rows.write(tmp_path / "a.idx", 5)

    write(0)
    with pytest.raises(OSError, match="lacks parts"):
        sp.read(tmp_path)
    assert documents(write(1)) == (DOCUMENTS * 3)[5:10]
    before = (tmp_path / "a-00002.bin").stat().st_ino
    write(0)
    assert (tmp_path / "a-00002.bin").stat().st_ino == before
    assert documents(tmp_path) == DOCUMENTS * 3


def test_other_tokens_are_not_replaced_unasked(tmp_path):
    for name, rows in ("a.bin", None), ("a-00000.bin", 9):
        np.arange(8, dtype=np.uint16).tofile(tmp_path / name)
        with pytest.raises(FileExistsError, match=f"{name} exists"):
            sp.from_sequence(DOCUMENTS).write(tmp_path / "a.idx", rows)
        with pytest.raises(FileExistsError, match="is an input"):
            sp.read_tokens(tmp_path / name, 4).write(tmp_path / "a.idx", rows, overwrite=True)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ([70_000], {"dtype": "uint16"}, 'pass dtype="int32"'),
        ([2**31], {}, 'pass dtype="int64"'),
        ([1], {"dtype": "uint32"}, "one of uint8"),
        ([0.5], {}, "tokens are integers"),
        ({"a": [1], "b": [1]}, {}, "choose with column="),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, row, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sp.from_sequence([row]).write(tmp_path / "a.idx", **options)
    assert not os.listdir(tmp_path)
