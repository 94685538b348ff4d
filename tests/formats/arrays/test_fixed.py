"""Files of arrays and of tokens."""

import os
import shutil
import struct
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
import torch

import shardpipe as sp
from shardpipe.formats.arrays import fixed

GRID = np.arange(60).reshape(10, 3, 2)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, data):
    with open(path, "wb") as file:
        file.write(data)


def resize(path, change):
    with open(path, "r+b") as file:
        file.truncate(file.seek(0, 2) + change)


@pytest.mark.parametrize("dtype", ["?", "u1", "u2", "f2", ">i4", "c16"])
@pytest.mark.parametrize("orders", ["CCC", "FFF", "CCF"])
def test_npy_files_read_as_one_array(dtype, orders):
    array = GRID.astype(dtype)
    for number, (part, order) in enumerate(zip(np.split(array, [3, 3]), orders, strict=True)):
        np.save(f"{number}.npy", part.copy(order))
    batch = sp.read_npy(".").shuffle().batch(10).collate()[0]
    assert batch.numpy().dtype == array.dtype.newbyteorder("=")
    assert batch.tolist() == array[list(sp.arange(10).shuffle())].tolist()
    batch.zero_()
    assert [row.tolist() for row in sp.read_npy("*.npy")] == array.tolist()


def test_npy_columns_may_be_cut_into_files_differently():
    np.save("x0.npy", GRID[:4])
    np.save("x1.npy", GRID[4:])
    np.save("y.npy", np.arange(10))
    np.save("s.npy", np.array(list("abcdefghij")))
    row = sp.read_npy(x="x*.npy", y="y.npy", s="s.npy")[7]
    assert (row["x"].tolist(), row["y"], row["s"]) == (GRID[7].tolist(), 7, "h")
    with pytest.raises(ValueError, match="'x': 4, 'y': 10"):
        sp.read_npy(x="x0.npy", y="y.npy")


def test_a_structured_npy_file_gives_dicts():
    np.save("a.npy", np.array([(1, 2.5), (3, 4.5)], [("id", "u1"), ("score", "f8")]))
    assert list(sp.read_npy("a.npy")) == [{"id": 1, "score": 2.5}, {"id": 3, "score": 4.5}]


def test_an_empty_npy_file_has_no_say_in_the_type_of_rows():
    np.save("0.npy", [])
    np.save("1.npy", GRID)
    assert list(sp.read_npy("0.npy")) == []
    assert [row.tolist() for row in sp.read_npy(".")] == GRID.tolist()


def test_npy_rows_may_be_empty():
    np.save("a.npy", np.empty((2, 0)))
    assert [row.shape for row in sp.read_npy("a.npy")] == [(0,), (0,)]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: np.save(path, np.array([{}, None])),
        lambda path: np.save(path, 5),
        lambda path: np.save(path, GRID.astype("f8")),
        lambda path: np.save(path, GRID[:, :2]),
        lambda path: resize(path, -1),
        lambda path: resize(path, 8),
        lambda path: resize(path, -GRID.nbytes - 60),
        lambda path: write(path, b""),
        lambda path: write(path, b"version https://git-lfs"),
    ],
    ids=["objects", "scalar", "dtype", "shape", "short", "long", "half a header", "empty", "text"],
)
def test_a_bad_npy_file_is_named_when_the_pipe_is_built(spoil):
    for name in "a.npy", "b.npy":
        np.save(name, GRID)
    spoil("b.npy")
    with pytest.raises(ValueError, match=r"b\.npy"):
        sp.read_npy(".")


def test_an_error_downstream_names_the_file_and_its_row():
    for number, rows in enumerate([[1, 1], [], [1, 0]]):
        np.save(f"{number}.npy", np.array(rows, int))
    with pytest.raises(ZeroDivisionError, match=r"2\.npy, row 1"):
        list(sp.read_npy(".").shuffle().map(lambda x: 1 / x))


def windows(*args, **options):
    rows = list(sp.read_tokens(*args, **options))
    assert all(row.keys() == {"input_ids"} for row in rows)
    assert all(row["input_ids"].dtype == torch.int64 for row in rows)
    return [row["input_ids"].tolist() for row in rows]


def llmc(magic, version, tokens):
    return struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0") + tokens.tobytes()


@pytest.mark.parametrize("stride", [None, 1, 3, 6])
def test_windows_never_cross_files(stride):
    parts = np.split(np.arange(65_000, 65_030, dtype="u2"), [9, 12, 12, 16])
    for number, part in enumerate(parts):
        part.tofile(f"{number}.bin")
    expected = [p[i : i + 4].tolist() for p in parts for i in range(0, len(p) - 3, stride or 4)]
    assert windows(".", 4, stride=stride) == expected


@pytest.mark.parametrize("dtype", ["uint32", np.int32, torch.int64, ">u4"])
def test_bare_tokens_have_the_dtype_given_whatever_the_suffix(dtype):
    np.array([1, 200_000], "i8" if dtype is torch.int64 else dtype).tofile("a.npy")
    assert windows("a.npy", 2, dtype) == [[1, 200_000]]


@pytest.mark.parametrize(
    ("magic", "version", "dtype"), [(20240520, 1, "u2"), (20240801, 7, "u4"), (20240520, 1, "u4")]
)
def test_an_llmc_header_states_the_dtype(magic, version, dtype):
    top = np.iinfo(dtype).max
    write("a.bin", llmc(magic, version, np.array([1, 2, 3, top, 5], dtype)))
    assert windows("a.bin", 2) == [[1, 2], [3, top]]
    resize("a.bin", -4)
    with pytest.raises(ValueError, match=r"a\.bin.*5 tokens.*cut short"):
        sp.read_tokens("a.bin", 2)


def test_an_npy_header_states_the_dtype():
    np.save("a.npy", np.arange(70_000, 70_006).reshape(2, 3))
    write("b.bin", b"")
    assert windows(".", 4) == [[70_000, 70_001, 70_002, 70_003]]
    np.save("a.npy", np.ones(4))
    with pytest.raises(ValueError, match=r"a\.npy holds float64"):
        sp.read_tokens("a.npy", 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "length.* got 0"),
        ({"length": 1, "stride": 0}, "stride.* got 0"),
        ({"length": 1, "dtype": "float16"}, "got 'float16'"),
        ({"length": 1, "dtype": "u16"}, "got 'u16'"),
        ({"length": 1}, r"a\.bin has 7 bytes.*dtype="),
    ],
)
def test_bad_token_arguments_are_refused_when_built(options, message):
    write("a.bin", bytes(7))
    with pytest.raises(ValueError, match=message):
        sp.read_tokens("a.bin", **options)


@pytest.mark.parametrize("files", [1, 3, 8])
@pytest.mark.parametrize("read", [sp.read_npy, lambda path: sp.read_tokens(path, 1)])
def test_moved_data_resumes_and_changed_data_is_refused(tmp_path, read, files):
    def build(path):
        return read(path).shuffle().map(str)

    (tmp_path / "old").mkdir()
    for number in range(files):
        np.save(f"old/{number}.npy", np.arange(5) + 5 * number)
    rows = iter(saver := build("old"))
    list(islice(rows, 2))
    state, rest = saver.state_dict(), list(rows)

    shutil.move("old", "new")
    (pipe := build("new")).load_state_dict(state)
    assert list(pipe) == rest
    shutil.move("new/0.npy", "new/00.npy")
    with pytest.raises(ValueError, match="other data"):
        build("new").load_state_dict(state)
    shutil.move("new/00.npy", "new/0.npy")
    np.save("new/0.npy", np.arange(6))
    with pytest.raises(ValueError, match=r"other data.* bytes.* bytes"):
        build("new").load_state_dict(state)


@pytest.mark.parametrize("change", [{"length": 3}, {"stride": 1}, {"dtype": "uint8"}])
def test_a_state_from_other_windows_is_refused(change):
    write("a.bin", bytes(40))
    state = sp.read_tokens("a.bin", 2).state_dict()
    with pytest.raises(ValueError, match="uint16, length=2, stride=2"):
        sp.read_tokens("a.bin", **{"length": 2, **change}).load_state_dict(state)


AFTER_FORK = """
import os, signal, torch, shardpipe as sp
torch.set_num_threads(2)
pipe = sp.read_tokens("t.bin", 1024).batch(512).collate()
first = pipe[0]["input_ids"].numpy()  # starts OpenMP's threads
if not os.fork():
    signal.alarm(60)
    os._exit(bool((pipe[0]["input_ids"].numpy() != first).any()))
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_tokens_are_read_after_a_fork():
    write("t.bin", np.arange(2**19).astype("u2"))
    assert subprocess.run([sys.executable, "-c", AFTER_FORK]).returncode == 0


def test_an_array_saved_again_is_never_read_by_its_old_header(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(4))
    pipe = sp.read_npy(path)
    assert list(pipe) == [0, 1, 2, 3]
    np.save(path, np.arange(4) + 1)
    assert list(pipe) == [1, 2, 3, 4]
    for number, other in enumerate([np.arange(4) + 0.5, np.arange(4).reshape(2, 2)]):
        np.save(path, other)
        os.utime(path, (number, number))  # a clock's tick may be longer than this test
        with pytest.raises(OSError, match=r"a\.npy has another header"):
            list(pipe)


def test_a_web_page_is_no_tokens(tmp_path):
    (tmp_path / "a.bin").write_text("<!DOCTYPE html><title>Sign in</title>.")
    with pytest.raises(ValueError, match=r"a\.bin is a web page"):
        sp.read_tokens(tmp_path / "a.bin", 4)


@pytest.mark.parametrize("dtype", ["uint32", "int64"])
@pytest.mark.parametrize("vocabulary", [4, 256, 50_257, 262_144])
def test_wide_tokens_need_a_dtype(tmp_path, dtype, vocabulary):
    tokens = np.random.default_rng(0).integers(vocabulary, size=64)
    tokens.astype(dtype).tofile(path := tmp_path / "a.bin")
    with pytest.raises(ValueError, match=r'a\.bin seems to hold .* dtype="uint32"'):
        sp.read_tokens(path, 8)
    assert sp.read_tokens(path, 64, dtype)[0]["input_ids"].tolist() == tokens.tolist()
    assert len(sp.read_tokens(path, 64, "uint16")) == np.dtype(dtype).itemsize // 2


@pytest.mark.parametrize(
    "tokens",
    [range(1000), [1] * 64, [0] * 64, [50256] + [0] * 63, [5, 1, 2, 3] * 16, [300, 1, 2, 200] * 9],
)
def test_uint16_tokens_need_no_dtype(tmp_path, tokens):
    np.array(tokens, np.uint16).tofile(path := tmp_path / "a.bin")
    assert sp.read_tokens(path, len(tokens))[0]["input_ids"].tolist() == list(tokens)


@pytest.mark.parametrize("version", [b"\1", b"\2", b"\3"])
@pytest.mark.parametrize("scheme", ["", "local://"])
def test_a_huge_header_is_refused_unread(tmp_path, version, scheme):
    with open(path := tmp_path / "a.npy", "wb") as file:
        file.write(b"\x93NUMPY" + version + b"\0\xff\xff\xff\x7f")
        file.truncate(2**31 + 64)
    for read in sp.read_npy, lambda path: sp.read_tokens(path, 8):
        with pytest.raises(ValueError, match=r"a\.npy .* bytes, and the limit is 10000"):
            read(f"{scheme}{path}")


def test_bare_bytes_are_not_taken_for_uint16(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "a.bin"
    text = np.frombuffer(np.__doc__.encode()[:2048], np.uint8)
    for tokens in text, text + 3, rng.integers(4, size=4096):
        tokens.astype(np.uint8).tofile(path)
        with pytest.raises(ValueError, match=r'a\.bin seems to hold tokens of 8 bits.*"uint8"'):
            sp.read_tokens(path, 8)
        assert sp.read_tokens(path, 8, "uint8")[0]["input_ids"].tolist() == tokens[:8].tolist()
    words = rng.zipf(1.2, 4096) % 50257
    uniform = [rng.integers(top, size=4096) for top in (4, 300, 50257, 2**16)]
    for tokens in text, words, words * (np.arange(4096) % 64 < 12), *uniform:
        tokens.astype(np.uint16).tofile(path)
        assert sp.read_tokens(path, 8)[0]["input_ids"].tolist() == tokens[:8].tolist()


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", ">u2", "u8"])
def test_windows_of_a_large_corpus_equal_those_of_a_small_one(tmp_path, monkeypatch, dtype):
    for number in range(2):
        np.save(tmp_path / f"{number}.npy", (np.arange(1000 + number) * 37 % 251).astype(dtype))

    def outputs():
        pipe = sp.read_tokens(tmp_path, 16, stride=5).shuffle()
        plans = pipe, pipe.to("cpu"), pipe.pack(40), pipe.concat(pipe).pack(7).batch(3).collate()
        return [row["input_ids"].tolist() for plan in plans for row in plan], pipe[3]["input_ids"]

    expected, _ = outputs()
    monkeypatch.setattr(fixed, "_FEWEST_LENT", 1)
    monkeypatch.setattr(fixed, "_FEWEST_IN_ALL", 1)
    found, row = outputs()
    assert found == expected and row.dtype == torch.int64
