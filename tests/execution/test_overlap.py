"""Built-in stages run ahead of a loop that sleeps, and nothing that it sees changes."""

import gc
import os
import threading
import time
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.execution import read_ahead
from shardpipe.execution.threads import Pool, Threads
from shardpipe.formats.arrays.fixed import Records
from shardpipe.stages import memory_cache

ROWS, WIDTH = 96, 2**16


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(ROWS, dtype="f4").repeat(WIDTH).reshape(ROWS, WIDTH))
    return tmp_path / "x.npy"


@pytest.fixture
def reads(monkeypatch):
    """The thread and the rows of each read."""
    seen, read = [], Records.read

    def noting(records, rows):
        seen.append((threading.current_thread(), rows.tolist()))
        return read(records, rows)

    monkeypatch.setattr(Records, "read", noting)
    return seen


def batches(path):
    return sp.read_npy(path).shuffle().sharding_filter().batch(4).collate()


def ids(outputs):
    return [batch[:, 0].int().tolist() for batch in outputs]


def training(pipe):
    for batch in pipe:
        time.sleep(0.005)
        yield batch


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


def rows_read(reads):
    return sum(len(rows) for _, rows in reads)


def working_threads():
    return {thread for thread in threading.enumerate() if thread.name == "shardpipe-compute"}


def test_batches_are_made_during_the_step_and_the_state_counts_those_delivered(path, reads):
    expected = ids(batches(path).prefetch(threads=0))
    assert {thread for thread, _ in reads} == {threading.main_thread()}
    loop = training(pipe := batches(path))
    assert ids(islice(loop, 3)) == expected[:3]
    assert eventually(lambda: pipe.stats()["queued_outputs"] >= 2)
    (resumed := batches(path)).load_state_dict(pipe.state_dict())
    assert ids(resumed) == ids(loop) == expected[3:]


def test_the_queue_keeps_to_the_budget(path, monkeypatch):
    monkeypatch.setattr(read_ahead, "AHEAD_BYTES", 2**20)
    pipe, queued = batches(path), []
    for _ in training(pipe):
        queued.append(pipe.stats()["queued_bytes"])
    assert 0 < max(queued) <= 2**21  # one slice


def test_the_next_epoch_is_ready_before_it_is_asked_for(path, reads):
    plain, pipe = batches(path).prefetch(threads=0), batches(path)
    expected = [ids(plain), ids(plain)]
    reads.clear()
    assert ids(training(pipe)) == expected[0]
    assert eventually(lambda: rows_read(reads) > ROWS)
    pipe.set_epoch(1)  # as trainers do
    assert ids(second := islice(iter(pipe), 24)) == expected[1] and second
    assert rows_read(reads) <= 3 * ROWS
    assert [rows for _, rows in reads].count(expected[1][0]) == 1


def test_the_border_of_an_epoch_looks_at_no_file_of_a_folder(tmp_path, monkeypatch):
    for number in range(ROWS):
        (tmp_path / f"{number:02}.bin").write_bytes(bytes([number]) * 2**18)
    pipe, looks, stat = sp.read_files(tmp_path).shuffle().batch(4), [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **how: looks.append(path) or stat(path, **how))
    assert len(list(training(pipe))) == 24
    assert eventually(lambda: pipe.stats()["bytes_read"] > ROWS * 2**18)
    assert len(list(training(pipe))) == 24
    assert not [path for path in looks if str(path).endswith(".bin")]

    (tmp_path / "07.bin").write_bytes(b"other")
    with pytest.raises(OSError, match=r"07\.bin has changed"):
        list(pipe), list(pipe)  # the first pass may have read it ahead


def test_a_later_pass_is_made_ahead_from_its_first_step():
    outputs = sp.from_sequence(list(range(2**16))).batch(2**12)
    assert len(list(training(outputs))) == 16
    next(later := iter(outputs))
    assert eventually(lambda: outputs.stats()["queued_outputs"]) and len(list(later)) == 15


def test_a_loop_with_batches_in_hand_keeps_a_core():
    pool, release, begun = Pool("test", lambda: 3), threading.Event(), []
    with Threads(pool) as threads:
        pool.spare_core(0, True)
        calls = [threads.submit(lambda: begun.append(0) or release.wait(20)) for _ in range(4)]
        assert eventually(lambda: len(begun) == 2)
        time.sleep(0.05)
        assert len(begun) == 2
        pool.spare_core(0, False)
        assert eventually(lambda: len(begun) == 3)
        release.set()
        assert all(call.result() for call in calls)


def rewrite(path):
    np.save(new := path.with_name("new.npy"), np.load(path) + 1000)
    new.replace(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda pipe, path: pipe.set_epoch(0),
        lambda pipe, path: pipe.seek(5),
        lambda pipe, path: pipe.apply_sharding(2, 1),
        lambda pipe, path: rewrite(path),
    ],
)
def test_a_change_between_epochs_is_obeyed(path, reads, change):
    plain, pipe = batches(path).prefetch(threads=0), batches(path)
    assert ids(plain) == ids(training(pipe))
    assert eventually(lambda: rows_read(reads) > 2 * ROWS)
    change(plain, path), change(pipe, path)
    assert ids(plain) == ids(pipe)


@dataclass
class Shift(sp.Transform):
    by: float = 0
    bad: int = -1
    seen: set = field(default_factory=set)
    cost = "nogil"

    def __call__(self, rows, seeds):
        self.seen.add((threading.current_thread().name, torch.get_num_threads()))
        if (rows[:, 0] == self.bad).any():
            raise KeyError("bad")
        return rows + self.by


def test_what_a_user_changes_between_epochs_is_never_stale(path):
    array, shift = np.load(path), Shift()
    for pipe in sp.from_arrays(array), sp.read_npy(path).apply(shift):
        list(training(pipe := pipe.batch(4).collate()))
        time.sleep(0.05)
        array += 1
        shift.by += 1
        assert ids(pipe)[0][0] == shift.by


def test_a_users_function_stays_on_the_callers_thread_between_stages_that_do_not(path, reads):
    shift, callers = Shift(), set()

    def note(row):
        callers.add((threading.current_thread(), torch.get_num_threads()))
        return row

    threads = torch.get_num_threads()
    pipe = sp.read_npy(path).map(note).apply(shift).batch(4).collate()
    assert ids(training(pipe)) == np.arange(ROWS).reshape(-1, 4).tolist()
    assert callers == {(threading.main_thread(), threads)} and torch.get_num_threads() == threads
    assert ("shardpipe-compute", 1) in shift.seen and {count for _, count in shift.seen} == {1}
    assert "shardpipe-compute" in {thread.name for thread, _ in reads}


@pytest.mark.parametrize("between", [lambda pipe: pipe, lambda pipe: pipe.map(torch.abs)])
def test_an_error_waits_for_its_turn_and_can_be_skipped(path, between):
    rows, seen = between(sp.read_npy(path)).apply(Shift(bad=70)), []
    with pytest.raises(KeyError) as caught:
        seen.extend(training(rows.batch(4).collate()))
    assert len(seen) == 17 and "x.npy, row 70" in "".join(caught.value.__notes__)
    kept = np.concatenate(ids(training(rows.skip_errors(1).batch(4).collate())))
    assert kept.tolist() == [row for row in range(ROWS) if row != 70]


def test_a_dropped_pipe_lets_go_of_its_threads_and_memory(path):
    gc.collect()
    held, pipe = read_ahead.bytes_ahead(), batches(path)
    list(training(pipe))
    assert eventually(lambda: read_ahead.bytes_ahead() > held)
    del pipe
    assert eventually(lambda: not working_threads() and read_ahead.bytes_ahead() <= held)


def test_a_fork_in_the_middle_of_a_pass_is_safe(path):
    expected = ids(batches(path))
    loop = training(batches(path))
    assert ids(islice(loop, 3)) == expected[:3]
    assert ids(DataLoader(batches(path), None, num_workers=2)) == expected
    if not (pid := os.fork()):
        try:
            os._exit(ids(loop) != expected[3:])
        finally:
            os._exit(1)
    assert ids(loop) == expected[3:] and os.waitpid(pid, 0)[1] == 0


def test_stats_add_up_over_passes_and_loaders(path):
    pipe = sp.read_npy(path).map(lambda row: time.sleep(0.001) or row).batch(4)
    list(pipe), list(pipe.loader(num_workers=1))
    stats = pipe.stats()
    assert stats["bytes_read"] == 2 * ROWS * WIDTH * 4
    assert stats["waited_seconds"] > ROWS * 0.001 and stats["longest_wait_seconds"] >= 0.004
    assert pipe.stats()["longest_wait_seconds"] == 0


def test_two_passes_that_run_ahead_fill_one_memory_cache(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("\n".join(lines := list(map(str, range(200)))))
    pipe, copy = sp.read_text(tmp_path, index=False).in_memory_cache(), memory_cache.typed
    monkeypatch.setattr(memory_cache, "typed", lambda block: time.sleep(0.02) or copy(block))
    monkeypatch.setattr("shardpipe.formats.streamed.records._LINES_BYTES", 64)
    for pair in zip(training(pipe), pipe, lines, strict=True):
        assert [pair[0]["text"], pair[1]["text"]] == [pair[2]] * 2
    assert [row["text"] for row in pipe] == lines
