"""Mapped files, as the readers use them."""

import mmap
import os
import pickle
import resource

import numpy as np
import pytest

import shardpipe as sp
from limits import few_descriptors
from shardpipe.storage import mapped


def test_more_files_than_descriptors(tmp_path):
    for number in range(2000):
        np.save(tmp_path / f"{number}.npy", [2 * number, 2 * number + 1])
    with few_descriptors():
        rows = list(sp.read_npy(tmp_path).shuffle())
    assert rows == list(sp.arange(4000).shuffle())


def test_files_that_end_at_or_beside_a_page_border(tmp_path):
    random, parts = np.random.default_rng(0), []
    for number, change in enumerate([0, 1, -1, 0]):
        parts.append(random.integers(256, size=mmap.PAGESIZE + change, dtype="u1"))
        parts[-1].tofile(tmp_path / f"{number}.bin")
    batch = sp.read_tokens(tmp_path, 1, "uint8").batch(5 * mmap.PAGESIZE).collate()[0]
    assert batch["input_ids"].flatten().tolist() == np.concatenate(parts).tolist()


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="cannot empty the page cache")
def test_a_shuffle_of_large_cold_data_reads_little_else(tmp_path, monkeypatch):
    def blocks_read(name):
        with open(tmp_path / name, "wb") as file:
            np.arange(2**21).tofile(file)
            os.fsync(file.fileno())
            pipe = sp.read_tokens(file.name, 1, "int64").shuffle().batch(32).collate()
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        assert pipe[0]["input_ids"].flatten().tolist() == expected
        return resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before

    expected = sp.arange(2**21).shuffle().batch(32)[0]
    if (around := blocks_read("small.bin")) < 2**12:
        pytest.skip("this file system reads little around a page")
    monkeypatch.setattr(mapped, "_MOST_READ_AROUND", 0)
    assert blocks_read("large.bin") < around / 2


def test_a_pickle_holds_no_data_and_needs_no_working_directory(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.arange(100_000))
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        pipe = sp.read_npy("a.npy")
    assert pipe[-1] == 99_999
    data = pickle.dumps(pipe)
    assert len(data) < 5000 and pickle.loads(data)[-2] == 99_998


def test_a_file_that_changes_between_passes_is_noticed(tmp_path):
    np.save(path := tmp_path / "a.npy", [1, 2])
    pipe = sp.read_npy(path)
    assert list(pipe) == [1, 2]
    np.save(tmp_path / "b.npy", [3, 4])
    os.replace(tmp_path / "b.npy", path)
    assert list(pipe) == [3, 4]
    np.save(path, [5])
    with pytest.raises(OSError, match=r"a\.npy had 144 bytes.* 136 now"):
        list(pipe)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"a\.npy"):
        list(pipe)


def test_wide_rows_come_from_the_file_that_is_there_now(tmp_path):
    pipe = None
    for rows in np.random.default_rng(0).integers(256, size=(2, 1000, 1001), dtype="u1"):
        np.save(tmp_path / "new.npy", rows)
        os.replace(tmp_path / "new.npy", tmp_path / "x.npy")
        pipe = pipe or sp.read_npy(tmp_path / "x.npy")[::-1].batch(1000).collate()
        assert np.array_equal(pipe[0], rows[::-1])


def test_huge_rows_of_a_huge_file(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "u1", (2**15 + 1, 2**24))[-1, :2] = 7, 9
    assert sp.read_npy(tmp_path / "x.npy")[-1][:3].tolist() == [7, 9, 0]  # the rest is a hole
    (tmp_path / "x.npy").unlink()
