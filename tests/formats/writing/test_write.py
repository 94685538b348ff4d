"""Parts, ranks, reruns, and what is never overwritten."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shardpipe as sp


def values(path):
    return [row["value"] for row in sp.read(path)]


def names(files):
    return [Path(file).name for file in files]


def stamps(folder):
    return {path.name: path.stat().st_ino for path in folder.glob("a-*")}


class Failing:
    def __init__(self, at):
        self.at, self.calls = [at], []

    def __call__(self, x):
        if x in self.at:
            raise OSError("the disk is gone")
        self.calls.append(x)
        return x


def noisy(x, rng):
    return x * 1000 + int(rng.integers(1000))


def test_one_file_leaves_nothing_else_and_begins_no_epoch(tmp_path):
    pipe = sp.arange(50).shuffle()
    pipe.set_epoch(3)
    assert pipe.write(tmp_path / "new" / "a.parquet") == [str(tmp_path / "new" / "a.parquet")]
    assert os.listdir(tmp_path / "new") == ["a.parquet"]
    assert values(tmp_path / "new") == list(pipe)


@pytest.mark.parametrize("uneven", [None, "drop", "pad"])
def test_parts_are_the_same_for_any_number_of_ranks(tmp_path, uneven):
    def pipe(rank, ranks):
        rows = sp.arange(23).shuffle().sharding_filter(rank=rank, world_size=ranks, uneven=uneven)
        return rows.random_map(noisy)

    files = pipe(1, 3).write(tmp_path / "a.arrow", 5, key="v1")
    assert names(files) == ["a-00001.arrow", "a-00004.arrow"]
    before = stamps(tmp_path)
    for rank in range(2):
        pipe(rank, 2).write(tmp_path / "a.arrow", 5, key="v1")
    assert values(tmp_path) == list(sp.arange(23).shuffle().random_map(noisy))
    assert before.items() < stamps(tmp_path).items()


@pytest.mark.parametrize("rows_per_file", [None, 4])
@pytest.mark.parametrize("uneven", [None, "drop", "pad"])
def test_streams_of_uneven_ranks_lose_no_row(tmp_path, rows_per_file, uneven):
    for rank in range(4):
        rows = sp.arange(41).sharding_filter(rank=rank, world_size=4, uneven=uneven)
        pipe = rows.filter(lambda x: (x % 4 != 1 and x % 5 > 0) or x == 40).batch(3).unbatch()
        pipe.write(tmp_path / "a.parquet", rows_per_file)
    assert sorted(values(tmp_path)) == [x for x in range(40) if x % 4 != 1 and x % 5] + [40]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_rerun_goes_on_after_the_finished_parts(tmp_path, streamed):
    def write(fn):
        rows = sp.arange(30).filter(lambda x: True) if streamed else sp.arange(30)
        return rows.map(fn).write(tmp_path / "a.parquet", 10, key="v1")

    with pytest.raises(OSError, match="disk is gone"):
        write(Failing(25))
    assert values(sorted(tmp_path.glob("a-*"))) == list(range(20))
    files = write(fn := Failing(None))
    assert (values(files), [*fn.calls]) == (list(range(30)), list(range(20, 30)))
    assert (write(fn := Failing(None)), [*fn.calls]) == (files, [])
    os.remove(files[1])
    assert values(write(Failing(None))) == list(range(30))


def test_a_kill_leaves_whole_parts_only(tmp_path):
    program = """if True:
        import os, sys, shardpipe as sp
        def step(x):
            if x == 25 and sys.argv[1] == "die":
                os.kill(os.getpid(), 9)
            return x
        sp.arange(40).sharding_filter().map(step).write("a.parquet", 10)"""

    def start(rank, fate):
        env = {**os.environ, "RANK": str(rank), "WORLD_SIZE": "2"}
        return subprocess.Popen([sys.executable, "-c", program, fate], cwd=tmp_path, env=env)

    assert [job.wait() for job in [start(0, "die"), start(1, "die")]] == [-signal.SIGKILL, 0]
    assert values(sorted(tmp_path.glob("a-*"))) == [*range(20), *range(30, 40)]
    assert start(0, "live").wait() == 0
    assert values(tmp_path) == list(range(40))
    assert not list(tmp_path.glob(".*.draft"))


def times(factor):
    return lambda x: x * factor


@pytest.mark.parametrize(
    "other",
    [
        sp.from_sequence([1, 2, 3, 5]).map(times(2)),
        sp.from_sequence([1, 2, 3, 4]).map(abs),
        sp.from_sequence([1, 2, 3, 4]).map(times(2)).header(1),
    ],
)
def test_parts_of_another_plan_are_neither_kept_nor_replaced_unasked(tmp_path, other):
    path = tmp_path / "a.arrow"
    sp.from_sequence([1, 2, 3, 4]).map(times(2)).write(path, 2)
    with pytest.raises(FileExistsError, match=r"a-00000\.arrow exists"):
        other.write(path, 2)
    assert values(tmp_path) == [2, 4, 6, 8]
    other.write(path, 2, overwrite=True)
    assert values(tmp_path) == list(other)


@pytest.mark.parametrize("streamed", [False, True])
def test_with_no_key_each_rank_writes_its_own_parts_again(tmp_path, streamed):
    def write(rank):
        rows = sp.arange(8).sharding_filter(rank=rank, world_size=2)
        rows = rows.filter(lambda x: True) if streamed else rows
        rows.map(lambda x: f"{vocabulary.read_text()}{x}").write(tmp_path / "out" / "a.arrow", 2)

    vocabulary = tmp_path / "vocabulary"
    for text in "old", "new":
        vocabulary.write_text(text)
        write(0)
        before = stamps(tmp_path / "out")
        write(1)
        after = stamps(tmp_path / "out")
        assert all(after[name] == before[name] for name in ("a-00000.arrow", "a-00002.arrow"))
        assert sorted(values(tmp_path / "out")) == [f"{text}{x}" for x in range(8)]


def test_a_rerun_that_fails_destroys_no_part_and_reads_as_unfinished(tmp_path):
    files = sp.arange(30).map(Failing(None)).write(tmp_path / "a.arrow", 10)
    with pytest.raises(OSError, match="disk is gone"):
        sp.arange(30).map(Failing(15)).write(tmp_path / "a.arrow", 10)
    assert values(files) == list(range(30))
    with pytest.raises(OSError, match="lacks parts"):
        sp.read(tmp_path)
    sp.arange(30).map(fn := Failing(None)).write(tmp_path / "a.arrow", 10, key="v1")
    assert values(tmp_path) == [*fn.calls] == list(range(30))


def test_a_rerun_may_have_fewer_parts_and_other_columns(tmp_path):
    def write(count, name):
        rows = sp.arange(9).filter(lambda x: x < count).map(lambda x: {name: x})
        return rows.write(tmp_path / "a.parquet", 2)

    write(9, "a")
    assert (
        names(write(3, "b")) == sorted(stamps(tmp_path)) == [f"a-0000{n}.parquet" for n in (0, 1)]
    )
    assert list(sp.read(tmp_path)) == [{"b": x} for x in range(3)]


def test_a_pipe_with_no_function_keeps_its_parts(tmp_path, caplog):
    sp.arange(4).shuffle().write(tmp_path / "a.arrow", 2)
    sp.arange(4).shuffle().write(tmp_path / "a.arrow", 2)
    assert "keeping 2 finished parts" in caplog.text


def test_a_key_stands_for_the_functions(tmp_path):
    sp.arange(4).map(lambda x: x).write(tmp_path / "a.arrow", 2, key="v1")
    before = stamps(tmp_path)
    sp.arange(4).map(lambda x: x + 0).write(tmp_path / "a.arrow", 2, key="v1")
    assert stamps(tmp_path) == before
    with pytest.raises(FileExistsError):
        sp.arange(4).map(lambda x: x).write(tmp_path / "a.arrow", 2, key="v2")


def test_ranks_that_overwrite_keep_each_others_parts(tmp_path):
    for size, name in (20, "a"), (8, "a"), (8, "b"):
        for rank in range(2):
            rows = sp.arange(size).sharding_filter(rank=rank, world_size=2)
            rows.map(lambda x, name=name: {name: x}).write(tmp_path / "a.arrow", 2, overwrite=True)
        assert list(sp.read(tmp_path)) == [{name: x} for x in range(size)]


def test_other_files_stay(tmp_path):
    for name in "a.jsonl", "a-00007.jsonl", "a-notes.jsonl":
        (tmp_path / name).write_text("mine")
    for rows_per_file in None, 2:
        with pytest.raises(FileExistsError):
            sp.arange(3).write(tmp_path / "a.jsonl", rows_per_file)
    with pytest.raises(OSError, match="disk is gone"):
        sp.arange(3).map(Failing(2)).write(tmp_path / "a.jsonl", overwrite=True)
    assert [path.read_text() for path in tmp_path.glob("a*")] == ["mine"] * 3
    sp.arange(3).write(tmp_path / "a.jsonl", 2, overwrite=True)
    assert (tmp_path / "a-notes.jsonl").read_text() == "mine"


def test_a_part_that_was_edited_is_someone_elses(tmp_path):
    first, _ = sp.arange(4).write(tmp_path / "a.jsonl", 2)
    Path(first).write_text("edited\n")
    with pytest.raises(FileExistsError):
        sp.arange(4).write(tmp_path / "a.jsonl", 2)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "arrow", "npy", "tar"])
def test_the_input_is_never_replaced(tmp_path, suffix):
    (file,) = sp.arange(3).write(tmp_path / f"a.{suffix}", 5)
    (tmp_path / "link").symlink_to(tmp_path)
    for path, rows in (file, None), (tmp_path / "link" / f"a.{suffix}", 5):
        for source in sp.read(file), sp.read_files(file):
            with pytest.raises(FileExistsError, match="is an input"):
                source.write(path, rows, overwrite=True)


def test_a_mapped_array_is_an_input(tmp_path):
    (file,) = sp.arange(3).write(tmp_path / "a.npy")
    with pytest.raises(FileExistsError, match="is an input"):
        sp.from_arrays(np.load(file, mmap_mode="r")).write(file, overwrite=True)


def test_pools_and_skipped_rows(tmp_path):
    pipe = sp.arange(30).map(Failing(12)).skip_errors(1).prefetch(processes=2)
    assert values(pipe.write(tmp_path / "a.arrow", 10)) == [x for x in range(30) if x != 12]


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("a.xlsx", {}, r"end it in one of \.jsonl"),
        ("a.parquet.gz", {}, r"leave out the \.gz"),
        ("zip://a.parquet::a.zip", {}, "in an archive"),
        ("a.jsonl", {"rows_per_file": 0}, "at least 1"),
        ("a.csv", {"dtype": "uint8"}, "no option 'dtype'"),
        ("a.parquet", {"compression": "zip"}, "zip"),
        ("a.bin", {"dtype": "float32"}, "integer dtype"),
    ],
)
def test_bad_arguments_fail_before_any_work(tmp_path, monkeypatch, path, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        sp.arange(3).map(Failing(0)).write(path, **options)
    assert not os.listdir()


def test_endless_and_unsplit_pipes_are_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="endless"):
        sp.arange(3).cycle().write(tmp_path / "a.jsonl")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="add sharding_filter"):
        sp.arange(3).write(tmp_path / "a.jsonl")


@pytest.mark.parametrize("name", ["rank{}.jsonl", "rank{}/part.jsonl"])
def test_ranks_may_write_under_names_of_their_own(tmp_path, name):
    def job(rank, path):
        sp.arange(6).sharding_filter(rank=rank, world_size=3).write(tmp_path / path)

    for rank in range(3):
        job(rank, "whole.csv")  # of the same plan, but it says nothing of the others
    for rank in range(2):
        job(rank, name.format(rank))
    with pytest.raises(OSError, match="lacks parts: rank 2 of 3"):
        sp.read_jsonl(tmp_path)
    job(2, name.format(2))
    for paths in tmp_path, [tmp_path / f"rank{rank}*" for rank in range(3)]:
        assert sorted(sp.read_jsonl(paths)) == list(range(6))
