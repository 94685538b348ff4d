"""A full disk or a kill at any point leaves nothing that a later run takes for complete."""

import errno
import gzip
import io
import itertools
import multiprocessing
import os
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipe as sp
from limits import full_after
from shardpipe.stages import cache as row_cache
from shardpipe.storage import atomic as drafts
from shardpipe.storage import ranges as shelf
from shardpipe.storage.paths import find_files
from webserver import serving

FORK = multiprocessing.get_context("fork")
NUMBERS = np.random.default_rng(0).integers(0, 256, (24, 200), np.uint8)
SUFFIXES = "jsonl jsonl.gz jsonl.zst csv csv.xz tsv.bz2 parquet arrow npy bin tar tar.gz png"


def killed_at(step, job):
    """Kill the job's process just before or after one of its renames. False if it ends first."""

    def child():
        steps, rename = itertools.count(), os.replace

        def replace(*args):
            for action in (lambda: None), partial(rename, *args):
                action()
                if next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)

        os.replace = replace
        job()

    process = FORK.Process(target=child)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)


def visible(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def write(folder, suffix, rows_per_file=None, **options):
    rows = sp.from_arrays(x=NUMBERS.reshape(-1, 10, 20, 1) if suffix == "png" else NUMBERS)
    return rows.write(folder / f"a.{suffix}", rows_per_file, **options)


@pytest.mark.parametrize("suffix", SUFFIXES.split())
@pytest.mark.parametrize("rows_per_file", [None, 16])
def test_a_write_to_a_full_disk_names_its_file_and_leaves_none(tmp_path, suffix, rows_per_file):
    write(tmp_path / "clean", suffix, rows_per_file)
    clean, out = visible(tmp_path / "clean"), tmp_path / "out"
    name = min(clean)
    for size in 300, len(clean[name]) // 2, len(clean[name]) - 1:
        with full_after(size), pytest.raises(OSError) as caught:
            write(out, suffix, rows_per_file)
        assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(out / name))
        assert not visible(out) and not list(out.rglob("*.draft"))
    write(out, suffix, rows_per_file)
    assert visible(out) == clean


@pytest.mark.parametrize("call", ["fsync", "close"])
@pytest.mark.parametrize("rows_per_file", [None, 16])
def test_a_failure_that_the_disk_tells_late(tmp_path, monkeypatch, call, rows_per_file):
    def fail(*args):
        raise OSError(errno.EIO, "Input/output error")

    class Unclosable(io.FileIO):
        def close(self):
            if not self.closed:
                super().close()
                if "+" in self.mode and Path(self.name).parent == tmp_path:
                    fail()

    if call == "fsync":
        monkeypatch.setattr(os, "fsync", fail)
    else:
        monkeypatch.setattr(drafts, "open", Unclosable, raising=False)
    with pytest.raises(OSError, match=f"output error: '{tmp_path}"):
        write(tmp_path, "npy", rows_per_file)
    assert not visible(tmp_path) and not list(tmp_path.rglob("*.draft"))


def test_the_old_file_outlives_a_failed_overwrite(tmp_path):
    (tmp_path / "a.parquet").write_bytes(b"old")
    job = partial(write, tmp_path, "parquet", overwrite=True)
    with full_after(1000), pytest.raises(OSError):
        job()
    assert killed_at(0, job) and visible(tmp_path) == {"a.parquet": b"old"}
    job()
    assert os.listdir(tmp_path) == ["a.parquet"]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_killed_write_is_not_read_until_a_rerun_ends_it(tmp_path, streamed):
    rows = sp.from_iterable(range(5)) if streamed else sp.arange(5)
    rows.write(tmp_path / "clean" / "a.jsonl", 3)
    clean = visible(tmp_path / "clean")
    for step in itertools.count():
        out = tmp_path / str(step)
        if not killed_at(step, job := partial(rows.write, out / "a.jsonl", 3)):
            break
        for path in out, out / "*.jsonl":
            try:
                assert list(sp.read(path)) == list(range(5))
            except OSError as error:
                assert "lacks parts" in str(error) if visible(out) else str(out) in str(error)
        job()
        assert visible(out) == clean and list(sp.read(out)) == list(range(5))
        assert not list(out.rglob("*.draft"))
    assert step > 8


def test_parts_are_read_once_every_rank_has_finished(tmp_path):
    def job(rank, ranks, **options):
        rows = sp.arange(8).sharding_filter(rank=rank, world_size=ranks)
        return rows.write(tmp_path / "a.jsonl", 2, **options)

    def missing(rank, ranks):
        return pytest.raises(OSError, match=f"a.jsonl lacks parts: rank {rank} of {ranks} ")

    assert list(sp.read(job(0, 3))) == [0, 1, 6, 7]
    with missing(1, 3):
        sp.read(tmp_path)
    job(1, 2)
    with missing(0, 2):
        sp.read(tmp_path)
    for rank, overwrite in (0, False), (1, False), (1, True):
        job(rank, 2, overwrite=overwrite)
        assert list(sp.read(tmp_path)) == list(range(8))
    for path in tmp_path.glob("a*"):
        path.unlink()
    job(0, 2)
    with missing(1, 2):
        sp.read(tmp_path)


def test_a_live_writers_draft_is_not_swept(tmp_path):
    with drafts.atomic_write(tmp_path / "a") as handle:
        for part in b"x", b"y":
            drafts.remove_stale_temps(tmp_path)
            handle.write(part)
            handle.flush()
    assert visible(tmp_path) == {"a": b"xy"}


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    text = "".join(f'{{"input_ids": {row}}}\n' for row in NUMBERS.tolist()).encode()
    (folder / "a.jsonl").write_bytes(text)
    (folder / "a.gz").write_bytes(gzip.compress(text))
    pq.write_table(pa.table({"input_ids": NUMBERS.tolist()}), folder / "a.parquet", 12)
    return folder


def stored(folder, url, kept):
    """For each thing that is stored, a pipe that stores it."""
    plain = partial(sp.read_jsonl, folder / "a.jsonl")
    return {
        "index": plain,
        "lengths": lambda: plain().pack(200),
        "decompressed": lambda: sp.read_jsonl(folder / "a.gz"),
        "downloaded": lambda: sp.read_jsonl(f"{url}/a.jsonl"),
        "decoded": lambda: sp.read_parquet(f"{url}/a.parquet"),
        "cache": lambda: sp.from_arrays(input_ids=NUMBERS).cache(kept, "v1"),
        "stream cache": lambda: sp.from_iterable(
            [{"input_ids": row} for row in NUMBERS.tolist()]
        ).cache(kept, "v1"),
    }


def check(make):
    assert np.array_equal([np.asarray(row["input_ids"]) for row in make()], NUMBERS)


@pytest.mark.parametrize("kind", stored(Path(), "", ""))
def test_stores_outlive_a_full_disk_or_a_kill(tmp_path, data, monkeypatch, kind):
    monkeypatch.setattr(row_cache, "_FEWEST_ROWS", 12)
    folders = (tmp_path / f"run{number}" for number in itertools.count())

    def fresh():
        (data / "a.parquet").touch()  # or its blocks would come from memory
        monkeypatch.setenv("SHARDPIPE_CACHE", str(folder := next(folders)))
        return folder, partial(check, stored(data, server.url, folder / "kept")[kind])

    with serving(data) as server:
        folder, job = fresh()
        job()
        sizes = {path.stat().st_size for path in folder.rglob("*") if path.is_file()} - {0}
        for size in sizes:
            folder, job = fresh()
            with full_after(size - 1), pytest.raises(OSError, match=str(folder)):
                job()
            assert not list(folder.rglob("*.draft"))
            job()
        for step in itertools.count():
            folder, job = fresh()
            if not killed_at(step, job):
                break
            job()
            assert not list(folder.rglob("*.draft"))
    assert step > 1


def test_a_full_disk_is_no_bad_row(data, cache_folder):
    rows = sp.read_jsonl(data / "a.gz").skip_errors(1000)
    with full_after(1000), pytest.raises(OSError, match="cannot write to the cache folder"):
        list(rows)


def test_a_short_copy_is_never_kept(data, cache_folder):
    (file,) = find_files(data / "a.gz", ())
    size = (data / "a.jsonl").stat().st_size
    blocks = shelf.RangeCache([file], np.array([0]), np.array([0]), np.array([size + 1]))
    with pytest.raises(Exception, match=r"a\.gz ends before byte"):
        blocks.get(np.array([0]))
    blocks.finish()
    assert not list(cache_folder.glob("blocks/*"))
