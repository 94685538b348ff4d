"""Stores that fail and files that change, neither of which is a bad row."""

import errno
import os
import shutil
import stat
import time

import numpy as np
import pytest

import shardpipe as sp
from shardpipe.storage import files, remote
from webserver import serving

pytestmark = pytest.mark.usefixtures("cache_folder")
POOLS = pytest.mark.parametrize("pool", [{"threads": 0}, {"threads": 2}, {"processes": 2}], ids=str)


def write(path, value, rows=2000):
    if path.suffix == ".npy":
        np.save(path, np.full(rows, value))
    else:
        (draft := path.with_stem("draft")).unlink(missing_ok=True)
        sp.from_sequence([{"v": value}] * rows).write(draft)
        shutil.copyfile(draft, path)
    os.utime(path, (value, value))


@POOLS
@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".arrow", ".csv", ".npy"])
def test_a_refusing_server_is_no_bad_row(tmp_path, suffix, pool):
    write(tmp_path / f"a{suffix}", 1)
    with serving(tmp_path) as server:
        pipe = sp.read(f"{server.url}/a{suffix}").prefetch(**pool).skip_errors(10**6).batch(4)
        server.faults = [403] * 10**4
        with pytest.raises(PermissionError, match=r"(?s)403.*not at fault"):
            list(pipe)
        assert 10**4 - len(server.faults) < 50


def test_a_server_that_is_down_is_no_bad_row(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "WAITS", (0,))
    write(tmp_path / "a.jsonl", 1)
    with serving(tmp_path) as server:
        pipe = sp.read(f"{server.url}/a.jsonl").filter(bool).map(dict).skip_errors(10**6)
    with pytest.raises(OSError, match="cannot read"):
        list(pipe)


@POOLS
def test_a_vanished_file_is_no_bad_row_and_a_users_missing_file_is(tmp_path, pool):
    for name in "ab":
        (tmp_path / name).write_text(name)
    pipe = sp.read_files(tmp_path)
    paths = sp.from_sequence([tmp_path / "a", tmp_path / "b"]).map(os.path.getsize)
    (tmp_path / "b").unlink()
    with pytest.raises(FileNotFoundError):
        list(pipe.prefetch(**pool).skip_errors(5))
    assert list(paths.prefetch(**pool).skip_errors(5)) == [1]


def test_a_failing_disk_is_no_bad_row():
    def load(row):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with pytest.raises(OSError, match="Input/output"):
        list(sp.arange(3).map(load).skip_errors(5))


@pytest.mark.parametrize("way", ["overwritten", "replaced", "replaced, with its times", "chmod"])
@pytest.mark.parametrize("suffix", [".jsonl", ".arrow", ".npy"])
def test_a_mapped_file_that_changes_during_a_pass(tmp_path, monkeypatch, suffix, way):
    monkeypatch.setattr(files, "_CHECK_SHARE", 1)
    write(path := tmp_path / f"a{suffix}", 1)
    write(new := tmp_path / f"b{suffix}", 2)
    rows = iter(sp.read(path).shuffle().skip_errors(10**6))
    seen = [next(rows)]
    time.sleep(0.02)
    if way == "chmod":
        path.chmod(0o400)
        assert list(rows) == seen * 1999
        return
    if way.endswith("times"):
        shutil.copystat(path, new)
    with open(path, "r+b") as handle:
        handle.write(new.read_bytes()) if way == "overwritten" else new.replace(path)
    with pytest.raises(OSError, match=rf"a\{suffix} has changed"):
        seen.extend(rows)
    assert seen == seen[:1] * len(seen)


@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".jsonl.gz"])
def test_a_decoded_file_that_is_replaced_during_a_pass(tmp_path, suffix):
    for name, value in ("a", 1), ("b", 2):
        sp.from_sequence([{"v": value}] * 100).write(tmp_path / f"{name}{suffix}")

    def first():
        yield {"v": 1}
        os.replace(tmp_path / f"b{suffix}", tmp_path / f"a{suffix}")

    pipe, seen = sp.from_iterable(first()).concat(sp.read(tmp_path / f"a{suffix}")), []
    with pytest.raises(OSError, match=rf"a\{suffix} has changed"):
        seen.extend(pipe.skip_errors(1000))
    assert seen == [{"v": 1}]


@pytest.mark.parametrize("suffix", [".jsonl", ".arrow"])
def test_rows_that_look_bad_have_their_file_checked_at_once(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(files.Patrol, "due", False)
    for name in "ab":
        write(path := tmp_path / f"{name}{suffix}", 1)
    next(rows := iter(sp.read(tmp_path / f"?{suffix}").batch(100).skip_errors(10**6)))
    with open(path, "r+b") as handle:
        handle.write(b"?" * path.stat().st_size)
    with pytest.raises(OSError, match=rf"b\{suffix} has changed"):
        list(rows)


def test_a_patrol_takes_the_files_in_use_and_then_the_others_in_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CHECK_SECONDS", 0)
    for number in range(10):
        (tmp_path / str(number)).touch()
    patrol = files.Patrol([files.local_file(str(tmp_path / str(n))) for n in range(10)])
    (tmp_path / "7").write_text("more")
    with pytest.raises(OSError, match="7 has changed"):
        patrol.check([7])
    for _ in range(7):
        patrol.check()
    with pytest.raises(OSError, match="7 has changed"):
        patrol.check()


def test_cached_data_is_private(tmp_path, cache_folder):
    sp.from_sequence([{"v": 1}]).write(tmp_path / "a.jsonl.gz")
    assert list(sp.read(tmp_path / "a.jsonl.gz")) == [{"v": 1}]
    entries = [path for path in cache_folder.glob("*/*") if path.name != "total"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in entries] == [0o600] * 2
