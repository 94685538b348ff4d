"""Many epochs over each reader leave nothing behind."""

import gc
import gzip
import threading
from itertools import islice

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipe as sp
from formats.records import test_mds, test_megatron, test_tar, test_tfrecord
from limits import few_descriptors
from webserver import serving

TABLE = pa.table({"id": range(6)})
LINES = b"".join(b"%d\n" % i for i in range(6))


def arrow(path):
    with pa.ipc.new_file(path, TABLE.schema) as writer:
        writer.write_table(TABLE, 2)


WRITERS = {
    "a.parquet": lambda path: pq.write_table(TABLE, path, row_group_size=2),
    "a.arrow": arrow,
    "a.csv": lambda path: path.write_bytes(b"id\n" + LINES),
    "a.jsonl": lambda path: path.write_bytes(LINES),
    "a.txt.gz": lambda path: path.write_bytes(gzip.compress(LINES)),
    "a.tar": lambda path: test_tar.write(path, "0.txt", "1.txt"),
    "a.npy": lambda path: np.save(path, np.arange(6)),
    "a.bin": lambda path: path.write_bytes(LINES),
    "a.idx": lambda path: test_megatron.write(path.with_suffix("")),
    "index.json": lambda path: test_mds.write(path.parent, [test_mds.samples(1, 2)]),
    "a.tfrecord": lambda path: path.write_bytes(test_tfrecord.numbered(1, 2)),
    "a.jpg": lambda path: path.write_bytes(b"x"),
}


def held(*folders):
    """Threads, descriptors, and bytes mapped from these folders."""
    gc.collect()
    process = psutil.Process()
    mapped = [m.size for m in process.memory_maps() if m.path.startswith(tuple(map(str, folders)))]
    return np.array([threading.active_count(), process.num_fds(), sum(mapped)])


@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
@pytest.mark.parametrize("name", WRITERS)
def test_epochs_leak_nothing(tmp_path, cache_folder, name, remote):
    WRITERS[name](tmp_path / name)
    with serving(tmp_path) as server:
        path = f"{server.url if remote else tmp_path}/{name}"

        def build():
            return sp.read(path, **{"length": 2} if name == "a.bin" else {}).shuffle()

        def run(rounds):
            for _ in range(rounds):
                for pipe in kept, kept.prefetch(), build():
                    assert len(list(islice(pipe, 1))) == 1  # an epoch that is broken off
                    assert list(pipe)
            del pipe
            return held(tmp_path, cache_folder)

        kept = build()
        before, after = run(1), run(5)
    # The server's thread and socket for the last request may not have ended yet.
    assert (after <= before + np.array([2, 2, 0]) * remote).all(), (before, after)


def test_thousands_of_batches_are_kept_with_few_descriptors(tmp_path):
    np.save(tmp_path / "a.npy", data := np.arange(10_000 * 64).reshape(-1, 64))
    pipe = sp.read_npy(tmp_path).batch(2).collate().prefetch(processes=1)
    with few_descriptors():
        batches = list(pipe)
    assert len(batches) == 5000 and np.array_equal(np.concatenate(batches), data)
