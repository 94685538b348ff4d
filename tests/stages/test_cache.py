"""`cache`: the same rows, made once, and never old ones."""

import collections
import datetime
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

import shardpipe as sp
from reference import assert_resumes
from shardpipe import vision
from shardpipe.formats.cache import parts
from shardpipe.stages import cache

SAMPLE = Path(__file__).parent / "cache_format_1"
# What the pinned sample holds.
ROWS = [
    *({"n": i, "ids": [i] * i, "x": torch.full((i, 2), 0.5).bfloat16()} for i in range(3)),
    {"ids": None, "n": 1.0, "s": "é"},
    {"ids": [1], "n": None, "s": None},
    (b"\0", "\ud800", True, float("nan"), -0.0, 2**64, 1j),
    [{1: (), True + 1: {}}, {3}, frozenset(), bytearray(b"a"), Decimal("1.50"), Path("a")],
    [torch.tensor(3, dtype=torch.uint16), torch.ones(2, 0), torch.eye(2).T[:, 1]],
    [np.arange(4, dtype=">i2").reshape(2, 2), np.float32(1), np.datetime64(1, "ns")],
    datetime.datetime(2020, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1),
    [datetime.date(2020, 1, 2), datetime.time(1, 2, tzinfo=datetime.UTC), datetime.timedelta(-1)],
    None,
]


class Counted:
    def __init__(self, fail=None):
        self.calls, self.fail = [], fail

    def __call__(self, x):
        if x == self.fail:
            raise OSError("the disk is gone")
        self.calls.append(x)
        return x


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(cache, "_FEWEST_ROWS", 4)
    monkeypatch.setattr(parts, "PIECE_BYTES", 200)
    monkeypatch.setattr(cache, "_PART_BYTES", 200)


@pytest.mark.parametrize("pieces", ["one", "many"])
def test_rows_keep_their_types(tmp_path, request, pieces):
    if pieces == "many":
        request.getfixturevalue("small")
    source = sp.from_sequence(ROWS)
    cached = source.cache(tmp_path, "v1")
    assert repr(list(cached)) == repr(ROWS)
    assert repr([cached[i] for i in range(len(ROWS))]) == repr(ROWS)
    assert repr(list(cached.cycle(2).shuffle())) == repr(list(source.cycle(2).shuffle()))


def test_the_pinned_sample_is_read(tmp_path):
    sp.arange(1).cache(tmp_path, "v1")
    (folder,) = tmp_path.iterdir()
    shutil.copytree(SAMPLE, folder, dirs_exist_ok=True)
    assert repr(list(sp.arange(1).cache(tmp_path, "v1"))) == repr(ROWS)


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from(["a", "b", 1]), inner, max_size=2)
    ),
    max_leaves=6,
)


@settings(max_examples=80, deadline=None, database=None)
@given(st.lists(_VALUES, max_size=8))
def test_any_rows_come_back(tmp_path_factory, rows):
    source = sp.from_sequence(rows)
    cached = source.cache(tmp_path_factory.mktemp("any"), "v1")
    assert repr(list(cached.shuffle())) == repr(list(source.shuffle()))
    assert repr(list(cached.skip(2))) == repr(rows[2:])


def test_stored_columns_collate_as_before(tmp_path):
    table = {
        "n": pa.array([1, None, 3], pa.int16()),
        "x": pa.array([[1.0], [], [2.0, 3.0]], pa.list_(pa.float32())),
        "t": pa.array([1, None, 3], pa.timestamp("ns")),
    }
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    source = sp.read(tmp_path / "a.parquet")
    assert repr(list(source.cache(tmp_path / "c", "v1"))) == repr(list(source))
    source = sp.read(tmp_path / "a.parquet", columns=["n", "x"])
    pipes = source, source.cache(tmp_path / "c", "v1")
    torch.testing.assert_close(*(p.batch(3).collate(ragged="pad", fill_null=0)[0] for p in pipes))


@pytest.mark.parametrize(
    "bad", [object(), collections.OrderedDict(), np.array([None]), torch.eye(2).to_sparse()]
)
def test_what_it_cannot_hold_is_refused(tmp_path, bad):
    with pytest.raises(TypeError, match=r"(?s)never pickles.*row 3"):
        sp.arange(9).map(lambda x: {"v": bad if x == 3 else x}).cache(tmp_path, "v1")


SHAPES = {
    "indexed": lambda fn: sp.arange(40).shuffle().map(fn),
    "filtered": lambda fn: sp.arange(40).map(fn).filter(lambda x: x % 3).flatmap(range),
    "streamed": lambda fn: sp.from_iterable(range(40)).map(fn),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_it_runs_once_and_goes_on_after_a_failure(tmp_path, small, shape):
    def pipe(fn):
        return shape(fn).random_map(lambda x, rng: (x, rng.random())).prefetch(threads=2)

    with pytest.raises(OSError, match="disk is gone"):
        pipe(Counted(fail=30)).cache(tmp_path, "v1")
    cached = pipe(fn := Counted()).cache(tmp_path, "v1")
    assert 0 < len(fn.calls) == len(set(fn.calls)) < 40
    expected = list(pipe(Counted()))
    assert (len(cached), list(cached), list(cached)) == (len(expected), expected, expected)
    assert (list(pipe(fn := Counted()).cache(tmp_path, "v1")), fn.calls) == (expected, [])


def test_ranks_share_the_work_and_finish_a_dead_ones(tmp_path):
    program = """if True:
        import os, time, shardpipe as sp
        rank = os.environ["RANK"]
        def step(x):
            with open(f"calls{rank}", "a") as file:
                print(x, file=file)
            while not (os.path.exists("calls0") and os.path.exists("calls1")):
                time.sleep(0.01)
            if rank == "1" and x == 266:
                os.kill(os.getpid(), 9)
            return x
        pipe = sp.arange(640).map(step).filter(lambda x: x % 2).cache("cache", "v1")
        assert list(pipe.sharding_filter()) == list(range(1, 640, 4))"""
    envs = ({**os.environ, "RANK": rank, "WORLD_SIZE": "2"} for rank in "01")
    jobs = [subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, env=e) for e in envs]
    assert [job.wait() for job in jobs] == [0, -signal.SIGKILL]
    assert (tmp_path / "calls1").read_text().split() == list(map(str, range(256, 267)))


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_builders_side_by_side_repeat_no_row(tmp_path, small, shape):
    fn, found = Counted(), []
    threads = [
        threading.Thread(target=lambda: found.append(list(shape(fn).cache(tmp_path, "v1"))))
        for _ in range(3)
    ]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert sorted(fn.calls) == list(range(40))
    assert found == [list(shape(Counted()))] * 3


def numbers(last):
    yield from (0, last)


def documents(**options):
    return sp.from_sequence([{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}]).pack(4, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda i: sp.from_sequence([{"a": [0]}, {"a": [i]}]),
        lambda i: sp.from_sequence([(1, 1.0)[i]]),
        lambda i: sp.from_iterable([0, i]),
        lambda i: sp.from_iterable(numbers(i)),
        lambda i: sp.from_iterable(sp.from_sequence([i])),
        lambda i: sp.from_arrays(x=torch.arange(5000) * (torch.arange(5000) != 2500 * i)),
        lambda i: sp.from_arrays(np.array([0, i])),
        lambda i: sp.from_sequence(TensorDataset(torch.tensor([0, i]))),
        lambda i: sp.arange(9).shuffle(seed=i),
        lambda i: sp.arange(9).batch(2 + i),
        lambda i: sp.arange(9).random_map(lambda x, rng: rng.random(), seed=i),
        lambda i: sp.from_sequence([{"a": 1}]).map(str, "a", "bc"[i]),
        lambda i: sp.from_arrays(torch.ones(2, 2)).broadcast_map(torch.mul, ..., torch.tensor(i)),
        lambda i: sp.mix([sp.arange(9), sp.arange(2)], [1, 1 + 5 * i]).header(9),
        lambda i: documents(pad=i),
        lambda i: documents(pad=0, shift=bool(i)),
        lambda i: sp.from_iterable([{"input_ids": [1]}]).pack(4, pad=i),
    ],
)
def test_other_data_or_options_get_their_own_rows(tmp_path, make):
    for i in 0, 1, 0:
        assert repr(list(make(i).cache(tmp_path, "v1"))) == repr(list(make(i)))
    assert len(os.listdir(tmp_path)) == 2


def test_another_key_or_a_rewritten_file_is_built_anew(tmp_path):
    for text, key, fn in ("1", "v1", str), ("1", "v2", str), ("2", "v2", str):
        (tmp_path / "a.jsonl").write_text(text)
        assert list(sp.read(tmp_path / "a.jsonl").map(fn).cache(tmp_path / "c", key)) == [text]
    assert len(list(tmp_path.glob("c/*/cache*.json"))) == 3


def test_pack_after_it_is_indexed(tmp_path, small):
    def tokens(x):
        return {"input_ids": [x] * (x % 7), "text": str(x)}

    cached = sp.arange(90).filter(lambda x: x % 4).map(tokens).cache(tmp_path, "v1")
    stored = sp.from_sequence(list(cached))
    assert cached._node.source.lengths("input_ids").tolist() == [
        len(r["input_ids"]) for r in stored
    ]
    ours, theirs = (pipe.shuffle().pack(8) for pipe in (cached, stored))
    torch.testing.assert_close(ours[len(theirs) - 1], theirs[-1])
    torch.testing.assert_close(list(ours), list(theirs))


@pytest.mark.parametrize(
    "group",
    [
        lambda lists: lists.pack(16).map(lambda row: row["input_ids"].tolist()),
        lambda lists: lists.batch_by_length(16),
    ],
)
def test_rows_that_a_stream_puts_together_are_not_cut_into_parts(tmp_path, small, group):
    pipe = group(sp.arange(90).map(lambda x: [x] * (1 + x % 7)))
    assert list(pipe.cache(tmp_path, "v1")) == list(pipe)


def test_long_and_short_rows_are_gathered_alike(tmp_path):
    for length in 1, 300:
        source = sp.arange(200).map(lambda x, length=length: [x] * (length + x % 3))
        assert list(source.cache(tmp_path, str(length)).shuffle()) == list(source.shuffle())


def test_a_state_and_a_pickle_outlive_the_process_and_the_path(tmp_path):
    folders = (tmp_path / str(number) for number in range(1000))
    assert_resumes(lambda: sp.arange(3).filter(bool).cache(next(folders), "v1").shuffle())
    cached = sp.arange(100_000).cache(tmp_path, "v1")
    assert len(data := pickle.dumps(cached)) < 20_000
    assert pickle.loads(data)[-1] == 99_999


def test_a_damaged_part_is_named(tmp_path):
    sp.arange(9).cache(tmp_path, "v1")
    os.truncate(next(tmp_path.glob("*/*.part")), 10)
    with pytest.raises(OSError, match=r"0-9\.part is missing or damaged; delete"):
        sp.arange(9).cache(tmp_path, "v1")


def test_bad_plans_and_arguments(tmp_path):
    with pytest.raises(ValueError, match=r"sharding_filter\(\) at .* must come after cache"):
        sp.arange(9).sharding_filter(rank=0, world_size=2).map(str).cache(tmp_path, "v1")
    with pytest.raises(ValueError, match="a pipe that ends"):
        sp.arange(9).cycle().cache(tmp_path, "v1")
    with pytest.raises(TypeError, match="names the functions"):
        sp.arange(9).cache(tmp_path, None)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("ids", "width"),
    [([0, 255], 1), ([-128, 127], 1), ([0, 65535], 2), ([-100, 50256], 4), ([0, 2**32 - 1], 4)],
)
@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_tokens_are_stored_in_the_narrowest_type(tmp_path, ids, width, kind):
    source = sp.from_sequence([{"input_ids": kind(ids * (500 + n))} for n in range(20)])
    cached = source.cache(tmp_path, "v1")
    assert sum(part.stat().st_size for part in tmp_path.glob("*/*.part")) // 20_380 == width
    assert repr(list(cached.shuffle())) == repr(list(source.shuffle()))
    torch.testing.assert_close(*(list(pipe.shuffle().pack(700)) for pipe in (cached, source)))


def test_lists_that_only_begin_as_tokens_keep_their_types(tmp_path):
    for odd in True, 1.0, 2**31, -(2**63), None, "abcd", [], np.int32(1):
        rows = [[1, 2], [], [3, odd, 4]]
        assert repr(list(sp.from_sequence(rows).cache(tmp_path, "v1"))) == repr(rows)


def test_packs_of_parts_of_unlike_widths(tmp_path, small):
    rows = [{"input_ids": [n**3] * (n % 9), "mask": [n % 2] * (n % 9), "id": n} for n in range(60)]
    cached = sp.from_sequence(rows).cache(tmp_path, "v1")
    pipes = cached, sp.from_sequence(rows)
    torch.testing.assert_close(*(list(p.shuffle().pack(16, ["input_ids", "mask"])) for p in pipes))
    with pytest.raises(ValueError, match="would discard the list column 'mask'"):
        list(cached.pack(16))


def test_a_small_source_gets_few_parts(tmp_path):
    sp.arange(5107).map(str).prefetch(processes=2).cache(tmp_path, "v1")
    assert len(list(tmp_path.glob("*/*.part"))) == 3


class Scale(sp.Transform):
    def __init__(self, by, device="cuda:0"):
        self._by, self.device = torch.tensor(by), device

    def __call__(self, values, seeds):
        return values * self._by


@pytest.mark.parametrize("wrap", [lambda own: own, lambda own: vision.RandomChoice([own])])
def test_a_transforms_attributes_but_not_its_device_name_the_cache(tmp_path, wrap):
    for transform in Scale(2), Scale(3), Scale(3, "cuda:1"):
        rows = sp.arange(3).apply(wrap(transform)).cache(tmp_path, "v1")
        assert rows[1] == transform._by
    assert len(list(tmp_path.iterdir())) == 2
