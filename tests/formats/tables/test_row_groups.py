"""How much the block formats decode and hold."""

import multiprocessing
import pickle
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.execution import next_epoch, slicing
from shardpipe.formats.tables import base as blocks
from shardpipe.formats.tables import decoding
from shardpipe.formats.tables.parquet import Parquet
from webserver import serving

GROUPS, ROWS = 64, 100
TOTAL = GROUPS * ROWS


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("blocks") / "a.parquet"
    columns = dict.fromkeys(["id", "a", "b", "c"], np.arange(TOTAL))
    pq.write_table(pa.table({**columns, "text": map(str, range(TOTAL))}), path, ROWS)
    return path


@pytest.fixture
def decoded(monkeypatch, cache_folder):
    """Counts rows in all forks. The limits shrink to fit the data, so no cache hides a repeat."""
    count, decode = multiprocessing.Value("q"), Parquet.decode

    def counted(*args):
        for batch in decode(*args):
            with count.get_lock():
                count.value += len(batch)
            yield batch

    monkeypatch.setattr(Parquet, "decode", counted)
    monkeypatch.setattr(decoding, "_RECENT_BYTES", 0)
    monkeypatch.setattr(decoding, "_AHEAD_PIECES", 2)
    monkeypatch.setattr(slicing, "_HOST_ROWS", 256)
    monkeypatch.setattr(next_epoch, "_LEAST_STEP", 60)  # a busy machine must not begin another
    return count


def ids(pipe, workers=0):
    batches = pipe.batch(20).collate()
    context = "fork" if workers else None
    loader = DataLoader(batches, None, num_workers=workers, multiprocessing_context=context)
    found = []
    for batch in loader:
        assert batch["text"] == list(map(str, batch["c"].tolist()))
        found += batch["id"].tolist()
    return found


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("contiguous", [False, True])
def test_eight_ranks_decode_little_more_than_they_use(
    path, decoded, monkeypatch, tmp_path, workers, contiguous
):
    found = []
    for rank in range(8):
        monkeypatch.setenv("SHARDPIPE_CACHE", str(tmp_path / str(rank)))  # a machine each
        pipe = sp.read_parquet(path)[37:]
        pipe = pipe if contiguous else pipe.shuffle()
        found += ids(pipe.sharding_filter(rank=rank, world_size=8, contiguous=contiguous), workers)
    assert sorted(found) == list(range(37, TOTAL))
    assert TOTAL <= decoded.value <= 1.25 * len(found)


@pytest.mark.parametrize(
    "run",
    [
        lambda pipe: pipe,
        lambda pipe: pipe.prefetch(threads=2),
        lambda pipe: pipe.prefetch(processes=2, start_method="fork"),
    ],
)
@pytest.mark.parametrize("piece", [blocks.PIECE_BYTES, 1500])
def test_one_pass_decodes_each_block_once(path, decoded, monkeypatch, run, piece):
    monkeypatch.setattr(blocks, "PIECE_BYTES", piece)
    assert sorted(ids(run(sp.read_parquet(path).shuffle(lanes=4)))) == list(range(TOTAL))
    assert TOTAL <= decoded.value <= 1.1 * TOTAL


def test_a_random_order_is_served_from_the_disk(path, decoded, monkeypatch, cache_folder):
    monkeypatch.setattr(slicing, "_HOST_ROWS", 20)
    order = torch.randperm(TOTAL)[:1000]
    assert ids(sp.read_parquet(path).reindex(order)) == order.tolist()
    assert decoded.value <= 3 * TOTAL and any((cache_folder / "blocks").iterdir())


def test_passes_that_repeat_an_epoch_write_nothing_to_the_disk(path, decoded, cache_folder):
    source = sp.read_parquet(path)
    for _ in range(3):  # each derived pipe starts at epoch 0, as in a validation loop
        assert ids(source) == list(range(TOTAL))
    assert not (cache_folder / "blocks").exists()


@pytest.mark.parametrize(("lanes", "budget"), [(4, decoding.BUDGET), (64, 60_000)])
def test_few_blocks_are_held(path, decoded, monkeypatch, lanes, budget):
    monkeypatch.setattr(decoding, "BUDGET", budget)
    monkeypatch.setattr(decoding, "_private", {})  # without the pieces of earlier tests
    held, used = [], decoding.Schedule.used

    def measured(schedule, counts):
        ready = [call.result().batch for call in [*schedule._pieces._held.values()] if call.done()]
        held.append(sum(batch.column(0).buffers()[-1].is_mutable for batch in ready))
        used(schedule, counts)

    monkeypatch.setattr(decoding.Schedule, "used", measured)
    assert len(ids(sp.read_parquet(path).shuffle(lanes=lanes))) == TOTAL
    assert 4 <= max(held) <= 16


@pytest.mark.parametrize("workers", [0, 2])
def test_plain_and_shuffled_passes_take_turns(path, workers):
    pipe = sp.read_parquet(path)
    for _ in range(2):  # their decoded blocks differ in form, in memory and in the cache folder
        assert ids(pipe, workers) == list(range(TOTAL))
        assert sorted(ids(pipe.shuffle(), workers)) == list(range(TOTAL))


def test_leaving_a_pass_leaves_no_thread(path):
    before = set(threading.enumerate())
    pipe = sp.read_parquet(path).shuffle()
    first = next(rows := iter(pipe))
    assert set(threading.enumerate()) - before
    pipe.set_epoch(0)
    assert next(iter(pickle.loads(pickle.dumps(pipe)))) == first
    del rows
    assert set(threading.enumerate()) <= before


def test_remote_blocks_are_fetched_once(path, cache_folder, monkeypatch):
    monkeypatch.setattr(decoding, "_RECENT_BYTES", 0)
    expected = ids(sp.read_parquet(path).shuffle())
    with serving(path.parent) as server:
        server.faults = [503, "cut"]
        assert ids(sp.read_parquet(f"{server.url}/a.parquet").shuffle()) == expected
        requests = len(server.gets())
        assert ids(sp.read_parquet(f"{server.url}/a.parquet").shuffle(), 2) == expected
        assert len(server.gets()) == requests < GROUPS + 16


PEAK = """
import sys, pyarrow.parquet, pandas, shardpipe as sp
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
read = sp.read_parquet
before = peak()
assert len(list(read(sys.argv[1]).header(8))) == 8
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_head_of_a_huge_row_group(tmp_path):
    lists = pa.FixedSizeListArray.from_arrays(np.zeros(2**22), 128)
    table = pa.table({"x": pa.chunked_array([lists] * 32)})  # 1 GB
    pq.write_table(table, tmp_path / "a.parquet", len(table), write_statistics=False)
    command = [sys.executable, "-c", PEAK, tmp_path / "a.parquet"]
    assert int(subprocess.check_output(command)) < 2**28
