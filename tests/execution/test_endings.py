"""However a job ends, and wherever it runs, it leaves nothing behind or in the way."""

import gc
import gzip
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

import shardpipe as sp

FORK = multiprocessing.get_context("fork")
LINES = [str(number) for number in range(60)]
WAYS = {
    "threads": lambda pipe: pipe.prefetch(threads=2),
    "processes": lambda pipe: pipe.prefetch(processes=2),
    "loader": lambda pipe: pipe.loader(num_workers=2),
}


def exit_codes(*jobs):
    processes = [FORK.Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def held():
    """This process's threads, children, descriptors and shared memory."""
    gc.collect()
    maps = Path("/proc/self/maps").read_text().splitlines()
    shared = [line for line in maps if "/dev/shm/" in line or "/memfd:" in line]
    named = Path("/dev/shm").glob(f"*_{os.getpid()}_*")
    running = *threading.enumerate(), *multiprocessing.active_children()
    return {*running, *os.listdir("/dev/fd"), *shared, *named}


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
@pytest.mark.parametrize(
    ("way", "ending"),
    [
        (way, ending)
        for way in WAYS
        for ending in ("kill", "interrupt", "break")
        if (way, ending) != ("threads", "kill")
    ],
)
def test_a_kill_an_interrupt_or_a_break_leaves_nothing(way, ending):
    parent, stuck = os.getpid(), FORK.Event()

    def make(fn):
        return WAYS[way](sp.from_arrays(np.arange(4000)).map(fn).batch(4).collate())

    def step(row):
        if row == 100 and ending == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if row == 100 and ending == "interrupt":
            os.kill(parent, signal.SIGINT)
            if os.getpid() != parent:
                stuck.wait()  # leaving must not wait for a process's work
        return row

    def run(rows):
        for _ in rows:
            if ending == "break":
                break

    next(iter(make(int)))  # the first fork opens one file for good
    rows = make(step)
    before = held()
    if ending == "break":
        run(rows)
    else:
        with pytest.raises(RuntimeError if ending == "kill" else KeyboardInterrupt):
            run(rows)
    assert held() <= before


def test_an_interrupt_that_does_not_wake_the_consumer_ends_its_wait():
    interrupted, gave_up = threading.Event(), threading.Event()

    def step(row):
        time.sleep(0.2)  # until the consumer sleeps
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        if not interrupted.wait(30):
            gave_up.set()

    with pytest.raises(KeyboardInterrupt):
        list(sp.from_arrays(np.arange(1)).map(step).prefetch(threads=1))
    interrupted.set()
    assert not gave_up.is_set()


def write_lines(folder):
    (folder / "0.txt").write_text("\n".join(LINES[:30]))
    (folder / "1.txt.gz").write_bytes(gzip.compress("\n".join(LINES[30:]).encode()))


def read_lines(folder):
    assert sorted((row["text"] for row in sp.read_text(folder).shuffle()), key=int) == LINES


@pytest.mark.parametrize("workers", [0, 2])
def test_two_jobs_read_what_a_job_was_killed_in(tmp_path, cache_folder, workers):
    def killed():
        os.setpgid(0, 0)
        next(rows := iter(DataLoader(sp.read_text(tmp_path).shuffle(), None, num_workers=workers)))
        os.killpg(os.getpid(), signal.SIGKILL)
        del rows

    write_lines(tmp_path)
    assert exit_codes(killed) == [-signal.SIGKILL]
    assert exit_codes(*[lambda: read_lines(tmp_path)] * 2) == [0, 0]


@pytest.mark.parametrize("warm", [False, True])
def test_a_read_only_cache_serves_what_it_has_or_is_named(tmp_path, monkeypatch, warm):
    def job():
        if not os.getuid():  # who could write anywhere
            os.setuid(65534)
        if warm:
            read_lines(data)
        else:
            with pytest.raises(PermissionError, match=f"cache folder {cache}"):
                read_lines(data)

    def close(*paths):
        for path in paths:
            path.chmod(0o555)

    with tempfile.TemporaryDirectory() as folder:  # pytest's own is closed to other users
        (data := Path(folder, "data")).mkdir()
        (cache := Path(folder, "cache")).mkdir()
        write_lines(data)
        close(Path(folder), data, *data.iterdir())
        monkeypatch.setenv("SHARDPIPE_CACHE", str(cache if warm else tmp_path))
        read_lines(data)
        monkeypatch.setenv("SHARDPIPE_CACHE", str(cache))
        close(cache, *cache.rglob("*"))
        assert exit_codes(job) == [0]
