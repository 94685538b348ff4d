"""The cache folder, under many processes, kills and a lack of room."""

import errno
import fcntl
import gzip
import multiprocessing
import os
import pickle
import random
import re
import signal
import threading
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import shardpipe as sp
from limits import few_descriptors, full_after
from shardpipe.formats.records.lines import TextSource
from shardpipe.storage import cache, indexes
from shardpipe.storage.indexes import cached, scanning
from shardpipe.storage.paths import find_files
from webserver import serving

pytestmark = pytest.mark.usefixtures("cache_folder")
FORK = multiprocessing.get_context("fork")
LINES = [str(number) for number in range(60)]


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for part in range(6):
        text = "\n".join(LINES[10 * part : 10 * part + 10]).encode()
        (folder / f"{part}.txt.gz").write_bytes(gzip.compress(text))
    return folder


def texts(pipe):
    return [row["text"] for row in pipe]


def exit_codes(job, count=1):
    processes = [FORK.Process(target=job) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_processes_that_start_together_scan_each_file_once(data, tmp_path, monkeypatch):
    start, scan = FORK.Barrier(4), TextSource.scan

    def counted(file):
        with (tmp_path / "scans").open("a") as log:
            log.write(f"{Path(file.path).name}\n")
        return scan(file)

    def job():
        start.wait()
        assert texts(sp.read_text(data)) == LINES

    monkeypatch.setattr(TextSource, "scan", counted)
    assert exit_codes(job, 4) == [0] * 4
    assert sorted((tmp_path / "scans").read_text().split()) == sorted(os.listdir(data))


@pytest.mark.parametrize("section", ["indexes", "blocks"])
def test_a_kill_while_writing_needs_no_clean_up(data, section, cache_folder):
    def killed():
        replace = Path.replace

        def die(draft, path):
            if draft.parent.name == section:
                os.kill(os.getpid(), signal.SIGKILL)
            replace(draft, path)

        Path.replace = die
        list(sp.read_text(data))

    def job():
        assert texts(sp.read_text(data)) == LINES

    assert exit_codes(killed) == [-signal.SIGKILL]
    assert list((cache_folder / section).glob("*.lock"))
    assert exit_codes(job, 2) == [0, 0]


@pytest.mark.parametrize("size", [0, 9, -8])
def test_entries_that_lost_their_ends_are_made_again(data, cache_folder, size):
    list(sp.read_text(data))
    for path in cache_folder.glob("*/*"):
        path.write_bytes(path.read_bytes()[:size])
    assert texts(sp.read_text(data)) == LINES


def test_a_file_system_without_locks_still_works(data, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert texts(sp.read_text(data)) == LINES


def test_a_folder_that_is_full_or_cannot_be_made_is_named(data, cache_folder, monkeypatch):
    with full_after(64), pytest.raises(OSError) as full:
        sp.read_text(data)
    assert f"cache folder {cache_folder}" in str(full.value)
    assert not list(cache_folder.glob("*/*"))
    monkeypatch.setenv("SHARDPIPE_CACHE", str(data / "0.txt.gz" / "cache"))
    with pytest.raises(OSError, match=r"cache folder .*gz/cache: .*set SHARDPIPE_CACHE"):
        sp.read_text(data)


def test_a_warm_cache_is_only_read(data, monkeypatch):
    list(sp.read_text(data))
    monkeypatch.delattr(cache, "locked")
    assert texts(sp.read_text(data)) == LINES


def test_the_cache_is_listed_and_cleared_under_a_live_pipe(data, cache_folder):
    pipe = sp.read_text(data)
    copy = pickle.dumps(pipe)
    assert texts(pipe) == LINES
    assert cache_folder.stat().st_mode & 0o077 == 0
    assert sorted(path for path, _, _ in cached.listed()) == sorted(map(str, data.iterdir()))
    assert cache.usage()["indexes"] == sum(size for _, _, size in cached.listed())
    (cache_folder / "notes").write_text("the user's")
    cache.clear()
    assert os.listdir(cache_folder) == ["notes"]
    assert texts(pipe) == texts(pickle.loads(copy)) == LINES


def test_a_slow_scan_shows_progress(data, monkeypatch, capsys):
    sp.read_text(data / "0*")
    assert not capsys.readouterr().err
    monkeypatch.setattr(scanning, "_QUIET_SECONDS", 0)
    sp.read_text(data)
    assert "Indexing: 100%" in capsys.readouterr().err


def test_a_failed_scan_stops_the_others(data, monkeypatch):
    both = threading.Barrier(2)

    def scan(file):
        both.wait()
        while "/1." in file.path:  # a scan without end
            with file.stream() as stream:
                stream.read()
        raise KeyError("stop")

    with pytest.raises(KeyError, match="stop"):
        indexes.indexed(find_files(data / "[01]*", ()), "test 1", scan)


def test_an_index_keeps_named_arrays_and_info(data):
    def scan(file):
        number = int(Path(file.path).name[0])
        return indexes.Scanned({"n": range(number), "b": b"xyz"[:number]}, {"number": number})

    index = indexes.indexed(find_files(data, (".txt",)), "test 1", scan)
    assert index.info[4] == {"number": 4}
    assert index.counts("n").tolist() == list(range(6))
    assert [index.array(i, "b").tobytes() for i in (0, 2, 5)] == [b"", b"xy", b"xyz"]
    assert index.gather("n", [5, 1, 3], [4, 0, 2]).tolist() == [4, 0, 2]


def test_cached_builds_once_and_keeps_nothing_of_a_failure(cache_folder):
    def failing(path):
        path.write_text("half")
        raise KeyError("stop")

    with pytest.raises(KeyError):
        cache.cached("key", failing)
    assert not list(cache_folder.glob("*/*"))
    assert cache.cached("key", lambda path: path.write_text("a")).read_text() == "a"
    assert cache.cached("key", failing).read_text() == "a"


def test_blocks_make_room_for_new_ones_oldest_first(monkeypatch):
    monkeypatch.setenv("SHARDPIPE_CACHE_LIMIT", "10K")
    held = []
    for number in range(30):
        held.append(cache.shared(str(number), lambda out, n=number: out.write(bytes([n]) * 1000)))
        os.utime(cache.entry("blocks", str(number)), (number, number))
        assert cache.shared("0", None)[0] == 0  # in use, and so never built again
        assert cache.usage()["blocks"] <= 10 * 1024
    assert cache.entry("blocks", "29").exists() and not cache.entry("blocks", "1").exists()
    assert [block[:] for block in held] == [bytes([number]) * 1000 for number in range(30)]


@pytest.mark.parametrize(("suffix", "left"), [("jsonl", 2), ("parquet", 0)])
def test_data_that_cannot_fit_does_not_fill_the_cache(tmp_path, monkeypatch, suffix, left):
    rows = [{"text": random.Random(number).randbytes(500).hex()} for number in range(400)]
    sp.from_sequence(rows).write(tmp_path / f"a.{suffix}", rows_per_file=10)
    monkeypatch.setenv("SHARDPIPE_CACHE_LIMIT", "180K")
    monkeypatch.setattr(cache, "_PASSING_ENTRIES", 2)
    with serving(tmp_path) as server:
        assert list(sp.read(f"{server.url}/a-{{00000..00039}}.{suffix}")) == rows
    assert len([p for p in cache.folder().glob("blocks/*") if p.stat().st_size > 9000]) == left


def test_data_larger_than_the_limit_is_still_read(data, monkeypatch):
    monkeypatch.setenv("SHARDPIPE_CACHE_LIMIT", "20")
    assert sorted(texts(sp.read_text(data).shuffle()), key=int) == LINES
    monkeypatch.setenv("SHARDPIPE_CACHE_LIMIT", "lots")
    with pytest.raises(ValueError, match="SHARDPIPE_CACHE_LIMIT must be a size"):
        list(sp.read_text(data))


@pytest.mark.parametrize(("suffix", "count"), [("txt", 5000), ("txt.gz", 600)])
def test_more_shards_than_descriptors(tmp_path, suffix, count):
    for number in range(count):
        text = b"%d" % number
        (tmp_path / f"{number}.{suffix}").write_bytes(
            gzip.compress(text) if "gz" in suffix else text
        )
    with few_descriptors():
        assert sorted(map(int, texts(sp.read_text(tmp_path).shuffle()))) == list(range(count))


def private_bytes(batch=None):
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's /proc")
def test_workers_share_the_index(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"a\n" * 5_000_000)
    pipe = sp.read_text(path).shuffle().batch(5000).collate().map(private_bytes)
    sizes = list(DataLoader(pipe, batch_size=None, num_workers=4))
    assert len(sizes) == 1000
    for worker in range(4):
        own = sizes[worker::4]
        assert max(own) - own[0] < cache.usage()["indexes"] / 10
