"""window against a loop over files."""

import random

import numpy as np
import pytest
import torch

import shardpipe as sp
from reference import assert_resumes


def by_loop(series, size, stride):
    return [run[i : i + size] for run in series for i in range(0, len(run) - size + 1, stride)]


def listed(pipe):
    return [window.tolist() for window in pipe]


def files(folder, lengths):
    series = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    for number, run in enumerate(series):
        np.save(folder / f"{number}.npy", run)
    return sp.read_npy(folder), [run.tolist() for run in series]


@pytest.mark.parametrize("seed", range(20))
def test_windows_stay_within_files(seed, tmp_path):
    rng = random.Random(seed)
    rows, series = files(tmp_path, [rng.randint(0, 12) for _ in range(rng.randint(1, 5))])
    size, stride = rng.randint(1, 4), rng.randint(1, 5)
    expected = by_loop(series, size, stride)
    assert listed(rows.window(size, stride)) == expected
    assert listed(rows.map(int).window(size, stride)[::-1]) == expected[::-1]
    assert listed((rows + rows).window(size, stride)) == 2 * expected

    part = slice(rng.randint(0, 9), rng.choice([None, -3]), rng.randint(1, 2))
    kept = range(len(rows))[part]
    series = [[row for row in run if row in kept] for run in series]
    assert listed(rows[part].window(size, stride)) == by_loop(series, size, stride)


def test_columns_are_stacked_and_only_the_windows_rows_are_read():
    asked = []
    rows = sp.from_arrays(x=np.arange(200).reshape(100, 2), t=np.arange(100, dtype="i2"))
    window = rows.map(lambda t: asked.append(t) or str(t), "t", "name").window(3, 10)[4]
    assert window["x"].tolist() == [[80, 81], [82, 83], [84, 85]] and asked == [40, 41, 42]
    assert (window["t"].dtype, window["name"]) == (torch.int16, ["40", "41", "42"])
    assert sp.arange(10**15).window(2)[-1].tolist() == [10**15 - 2, 10**15 - 1]


def test_shuffled_windows_resume_and_split_among_ranks(tmp_path):
    rows, series = files(tmp_path, [6, 2, 9])

    def make(rank):
        windows = rows.window(3).shuffle().sharding_filter(rank=rank, world_size=2)
        return windows.batch(2).collate()

    epochs = [assert_resumes(lambda r=r: make(r), torch.Tensor.tolist)[0] for r in (0, 1)]
    found = [window for batches in epochs for batch in batches for window in batch]
    assert sorted(found) == by_loop(series, 3, 1)


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (3, 1), (4, 2), (2, 5)])
def test_a_stream_gives_the_same_windows(size, stride):
    def make():
        return sp.from_iterable(range(20)).window(size, stride)

    assert assert_resumes(make, torch.Tensor.tolist)[0] == by_loop([[*range(20)]], size, stride)
    long = sp.from_iterable(range(3000)).window(size, stride)
    assert listed(long) == by_loop([[*range(3000)]], size, stride)


@pytest.mark.parametrize("source", [sp.from_sequence, sp.from_iterable])
def test_windows_before_a_ragged_one_are_delivered(source):
    seen = []
    with pytest.raises(ValueError, match=r"(?s)ragged.*window\(2, stride=1\).* 8"):
        seen.extend(source([torch.ones(1 + n // 9) for n in range(12)]).window(2))
    assert len(seen) == 8


@pytest.mark.parametrize(
    "stage", [sp.Pipe.shuffle, sp.Pipe.sharding_filter, sp.Pipe.cycle, lambda p: p.filter(bool)]
)
def test_a_stage_that_hides_the_borders_is_refused(stage, tmp_path):
    with pytest.raises(ValueError, match=r"put window\(\) earlier"):
        stage(files(tmp_path, [4, 4])[0]).window(2)


def test_windows_follow_their_sources_blocks(tmp_path):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    series = [list(range(50)), list(range(50, 52)), list(range(52, 90))]
    for number, run in enumerate(series):
        parquet.write_table(pa.table({"t": run}), tmp_path / f"{number}.parquet", row_group_size=8)
    windows = sp.read_parquet(tmp_path).window(4, 3).shuffle()
    assert sorted(window["t"].tolist() for window in windows) == by_loop(series, 4, 3)
    assert "shuffle(blocks" in repr(windows)


def test_bad_sizes_fail_when_built():
    with pytest.raises(ValueError, match=r"window\(stride\) must be at least 1"):
        sp.arange(5).window(2, 0)
