"""window against a loop over files."""

import random
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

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
    series = [list(range(50)), list(range(50, 52)), list(range(52, 90))]
    for number, run in enumerate(series):
        pq.write_table(pa.table({"t": run}), tmp_path / f"{number}.parquet", row_group_size=8)
    windows = sp.read_parquet(tmp_path).window(4, 3).shuffle()
    assert sorted(window["t"].tolist() for window in windows) == by_loop(series, 4, 3)
    assert "shuffle(blocks" in repr(windows)


def test_bad_sizes_fail_when_built():
    with pytest.raises(ValueError, match=r"window\(stride\) must be at least 1"):
        sp.arange(5).window(2, 0)


def episodes(lengths, names):
    ids = [name for name, length in zip(names, lengths, strict=False) for _ in range(length)]
    series = [run.tolist() for run in np.split(np.arange(len(ids)), np.cumsum(lengths)[:-1])]
    return {"episode": ids, "t": list(range(len(ids))), "u": list(range(len(ids)))}, series


def offsets_by_loop(series, size, stride, steps, pad):
    low, high = min(0, *steps), max(size - 1, *steps)
    for run in series:
        for at in range(0, len(run), stride) if pad else range(-low, len(run) - high, stride):
            window = {}
            for name, mask, own in ("t", "is_pad", range(size)), ("u", "u_is_pad", steps):
                window[name] = [run[min(max(at + step, 0), len(run) - 1)] for step in own]
                if pad:
                    window[mask] = [not 0 <= at + step < len(run) for step in own]
            yield window


def as_lists(window):
    return {name: own.tolist() for name, own in window.items() if name != "episode"}


@pytest.mark.parametrize("seed", range(24))
def test_episodes_with_offsets_and_padding(seed, tmp_path):
    rng = random.Random(seed)
    names = [[7, 3, 7, 2**40, 0], "abacb", [0.5, 1.5, float("nan"), 0.5, 2]][seed % 3]
    columns, series = episodes([rng.randint(1, 9) for _ in range(rng.randint(1, 5))], names)
    table = pa.table(columns)
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=4)
    rows = sp.read(tmp_path) if seed % 2 else sp.from_sequence(table.to_pylist())
    size, stride, pad = rng.randint(1, 3), rng.randint(1, 3), rng.choice([None, "edge"])
    found = rows.window(size, stride, by="episode")
    assert [window["t"].tolist() for window in found] == by_loop(series, size, stride)

    steps = [rng.randint(-3, 4) for _ in range(rng.randint(1, 4))]
    expected = list(offsets_by_loop(series, size, stride, steps, pad))
    found = rows.window(size, stride, by="episode", offsets={"u": steps}, pad=pad)
    assert len(found) == len(expected) and list(map(as_lists, found)) == expected
    assert sorted(map(as_lists, found.shuffle()), key=lambda window: window["t"]) == expected


def test_episodes_end_with_their_files_and_resume_on_any_rank(tmp_path):
    columns, series = episodes([3, 2, 4], [0, 0, 1])
    table = pa.table(columns)
    for number, part in enumerate([table[:3], table[3:]]):
        pq.write_table(part, tmp_path / f"{number}.parquet")

    def make(rank=0, ranks=1):
        windows = sp.read(tmp_path).window(2, by="episode", offsets={"u": [-1]}, pad="edge")
        return windows.shuffle().sharding_filter(rank=rank, world_size=ranks)

    found = [w for rank in range(3) for w in assert_resumes(partial(make, rank, 3), as_lists)[0]]
    expected = list(offsets_by_loop(series, 2, 1, [-1], "edge"))
    assert sorted(found, key=lambda window: window["t"]) == expected
    loader = DataLoader(make(), batch_size=None, num_workers=2)
    assert list(map(as_lists, loader)) == list(map(as_lists, make()))
    assert "u_is_pad: bool[1]" in make().explain()


def test_padding_of_bare_rows_and_tiles_of_offsets():
    last = sp.arange(3).window(2, pad="edge")[2]
    assert as_lists(last) == {"value": [2, 2], "is_pad": [False, True]}
    frames = np.arange(5 * 4 * 4).reshape(5, 4, 4)
    windows = sp.from_arrays(x=frames).window(1, offsets={"x": [0, 2]}, pad="edge")
    tiles = windows.tile((None, 2, 2), input_col="x")
    assert len(tiles) == 20 and tiles[15]["x"].tolist() == frames[[3, 4], 2:, 2:].tolist()


@pytest.mark.parametrize(
    ("stage", "options", "cause"),
    [
        (sp.Pipe.shuffle, {"by": "t"}, "must come before shuffle"),
        (lambda p: p.filter(bool), {"by": "t"}, "indexed pipe"),
        (lambda p: p.filter(bool), {"pad": "edge"}, "indexed pipe"),
        (lambda p: p, {"by": "x"}, r"no column 'x'; the row has \['t'\]"),
        (lambda p: p, {"offsets": {"x": [0]}}, "no column 'x'"),
        (lambda p: p, {"offsets": {"t": 2}}, "lists of steps"),
        (lambda p: p, {"offsets": {"t": [0.1]}}, r"a step of window\(offsets\)"),
        (lambda p: p, {"pad": 0}, 'must be "edge"'),
    ],
)
def test_bad_options(stage, options, cause):
    with pytest.raises((TypeError, ValueError, KeyError), match=cause):
        list(stage(sp.from_arrays(t=np.arange(4))).window(2, **options))


class Counted(np.ndarray):
    """An array that counts the rows that are taken from it."""

    rows = 0

    def __getitem__(self, index):
        found = np.asarray(self)[index]
        Counted.rows += len(found)
        return found

    def take(self, rows, axis):
        return self[rows]


@pytest.mark.parametrize("stored", [False, True])
def test_images_are_read_only_at_their_own_steps(stored, tmp_path):
    image, action = np.arange(20 * 1024, dtype="i2").reshape(20, 32, 32), np.arange(20)
    rows = sp.from_arrays(image=image.view(Counted), action=action)
    if stored:
        np.save(tmp_path / "image.npy", image)
        np.save(tmp_path / "action.npy", action)
        rows = sp.read_npy(image=tmp_path / "image.npy", action=tmp_path / "action.npy")
    windows = rows.window(1, offsets={"image": [-1, 0], "action": range(8)}, pad="edge")
    Counted.rows = 0
    assert windows[5]["image"].tolist() == image[4:6].tolist() and Counted.rows <= 2
    plain = rows.map(dict).window(1, offsets={"image": [-1, 0], "action": range(8)}, pad="edge")
    torch.testing.assert_close(list(windows.shuffle()), list(plain.shuffle()))
    tiles = windows.tile((None, 16, 32), input_col="image")
    assert len(tiles) == 40 and tiles[11]["image"].tolist() == image[4:6, 16:].tolist()
    assert "image: int16[2, 32, 32]" in windows.explain()
