"""Servers and functions that hang."""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate

import pytest

import shardpipe as sp
from shardpipe.execution import stalls, threads
from shardpipe.storage import remote
from webserver import serving

pytestmark = pytest.mark.usefixtures("cache_folder")
ROWS = [{"id": number} for number in range(100)]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "WAITS", (0,) * 4)
    monkeypatch.setattr(remote, "SILENT_SECONDS", 0.5)
    monkeypatch.setattr(remote, "_systems", {})
    for suffix in "jsonl", "parquet":
        sp.from_sequence(ROWS).write(tmp_path / f"a.{suffix}")
    with serving(tmp_path) as server:
        yield server


def test_silence_fails_a_request_and_slowness_does_not(server):
    server.faults = ["stall", "slow"]
    url, size = f"{server.url}/a.jsonl", (server.folder / "a.jsonl").stat().st_size
    assert remote.Store(url, None).read(url, 0, 5, size, "", "") == b'{"id"'
    assert not server.faults and len(server.gets()) == 2


@pytest.mark.parametrize("store", ["http", "s3"])
def test_a_stalled_server_is_given_up(server, monkeypatch, store):
    monkeypatch.setattr(remote, "RETRY_SECONDS", 0.1)
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": server.url}
    url, options = ("s3://b/a.jsonl", options) if store == "s3" else (f"{server.url}/a.jsonl", {})
    server.faults = ["stall"] * 100
    with pytest.raises(OSError, match=r"a\.jsonl.*(?i:timeout).*tried 2 times"):
        remote.Store(url, options).read(url, 0, 5, 9, "", "")
    assert len(server.requests) == 2


def test_retry_after_is_honoured_up_to_a_limit(server, monkeypatch):
    monkeypatch.setattr(remote, "pause", (waits := []).append)
    later = formatdate(time.time() + 40, usegmt=True)
    server.faults = [(429, "7"), (503, "86400"), (503, "soon"), (503, later)]
    sp.read(f"{server.url}/a.jsonl")
    assert waits[:3] == [7, 60, 0] and 10 < waits[3] <= 40


@pytest.mark.parametrize("pool", [{"threads": 0}, {"threads": 2}, {"processes": 1}], ids=str)
def test_a_long_wait_names_the_stage_and_the_line(monkeypatch, caplog, pool):
    def slow(row):
        time.sleep(0.4)

    monkeypatch.setattr(stalls, "WARN_SECONDS", 0.1)
    list(sp.arange(1).map(slow).prefetch(**pool))
    assert f"waiting for map(slow) at {__file__}" in caplog.text
    line = f"running {__file__}:{slow.__code__.co_firstlineno + 1}"
    assert (line in caplog.text) != ("processes" in pool)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_long_wait_names_the_file(server, monkeypatch, caplog, name):
    monkeypatch.setattr(stalls, "WARN_SECONDS", 0.1)
    pipe = sp.read(f"{server.url}/{name}?token=hunter2")
    server.faults = ["stall"]
    assert list(pipe) == ROWS
    assert f"{server.url}/{name}" in caplog.text and "hunter2" not in caplog.text


def test_a_slow_consumer_is_no_wait(monkeypatch, caplog):
    monkeypatch.setattr(stalls, "WARN_SECONDS", 0.3)
    for _ in sp.arange(1):
        time.sleep(0.5)
    assert not caplog.text


@pytest.mark.parametrize("make", [sp.from_sequence, sp.from_iterable])
def test_a_loader_times_out(make):
    pipe = make([0, 600]).map(time.sleep).skip_errors(5)
    with pytest.raises(RuntimeError, match=r"timed out after 0\.5 seconds"):
        list(pipe.loader(num_workers=1, timeout=0.5))
    with pytest.raises(ValueError, match="needs num_workers"):
        pipe.loader(timeout=1)


def test_a_loaders_timeout_is_for_one_output():
    pipe = sp.from_sequence([0] * 256 + [0.012] * 128).map(time.sleep)
    assert len(list(pipe.loader(num_workers=1, timeout=1, batch_size=2, collate_fn=len))) == 192


def test_a_pass_waits_for_a_thread_that_the_last_left_in_its_iterable(monkeypatch):
    class Numbers:
        def __iter__(self):
            yield int(inside.locked())
            with inside:
                entered.set()
                time.sleep(0.3)
            yield 1

    monkeypatch.setattr(threads, "_GRACE_SECONDS", 0)
    inside, entered = threading.Lock(), threading.Event()
    pipe = sp.from_iterable(Numbers()).prefetch()
    for _ in pipe:
        entered.wait()
        break
    assert list(pipe) == [0, 1]


@contextmanager
def running(program):
    command = [sys.executable, "-c", f"import shardpipe as sp\n{program}"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    "program",
    [
        "input(print()); sp.read(URL + 'jsonl')",
        "pipe = sp.read(URL + 'parquet').prefetch(threads=2); input(print()); list(pipe)",
    ],
)
def test_one_ctrl_c_ends_a_job_that_is_stuck_in_a_request(server, program):
    with running(f"URL = '{server.url}/a.'\n{program}") as process:
        process.stdout.readline()
        server.faulty, server.faults = ("HEAD", "GET"), ["stall"] * 100
        print(file=process.stdin, flush=True)
        with server.changed:
            assert server.changed.wait_for(lambda: len(server.faults) < 100, 60)
        process.send_signal(signal.SIGINT)
        assert process.wait(25) == -signal.SIGINT, process.stderr.read()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a call to C must return first")
def test_no_process_outlives_a_killed_parent():
    program = """if True:
        import os
        def spin(row):
            print(os.getpid(), flush=True)
            sum(range(10**12))  # which never lets go of the GIL
        list(sp.arange(9).map(spin).prefetch(processes=2))"""
    with running(program) as process:
        child = int(process.stdout.readline())
        process.kill()
        # The pipe ends when the last process that has it does.
        while ready := select.select([process.stdout], [], [], 20)[0]:
            if not os.read(process.stdout.fileno(), 99):
                break
        else:
            os.kill(child, signal.SIGKILL)
        assert ready
