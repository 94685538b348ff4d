"""`apply` and `map_columns`: what a user's code sees, what it may return, and its seeds."""

import os
import random
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import shardpipe as sp


class Of(sp.Transform):
    def __init__(self, fn, cost="python", stacked=False):
        self.fn, self.cost, self.stacked = fn, cost, stacked

    def __call__(self, *columns, seeds):
        return self.fn(*columns, seeds)


TAG = Of(lambda x, seeds: (x, seeds))
COSTS = ["python", "nogil", "device"]


@pytest.mark.parametrize("streamed", [False, True])
def test_seeds_do_not_depend_on_ranks_workers_or_blocks(streamed):
    def tagged(rank=0, world_size=1):
        source = sp.from_iterable(range(300)) if streamed else sp.arange(300)
        return source.shuffle().sharding_filter(rank=rank, world_size=world_size).apply(TAG)

    expected = list(tagged())
    assert len({seed for _, seed in expected}) == 300 and min(dict(expected).values()) >= 0
    for rank in range(3):
        assert list(tagged(rank, 3)) == expected[rank::3]
    assert list(tagged().prefetch(threads=3)) == expected
    assert list(tagged().prefetch(processes=2)) == expected
    assert dict(tagged().loader(num_workers=2)) == dict(expected)
    assert list(tagged().batch(7).unbatch()) == expected
    pipe = tagged()
    rows = iter(pipe)
    head = [next(rows) for _ in range(41)]
    (resumed := tagged()).load_state_dict(pipe.state_dict())
    assert head + list(resumed) == expected


def test_seeds_differ_by_seed_epoch_and_place():
    seeds, same = Of(lambda x, seeds: seeds), Of(lambda x, seeds: x)
    pipe = sp.arange(20).apply(seeds)
    assert (len(pipe), pipe[3]) == (20, next(iter(sp.arange(20).apply(seeds).skip(3))))
    later = list(sp.arange(20).apply(same, seeds))
    assert later == list(sp.arange(20).apply(same).apply(seeds))
    assert len({*pipe, *pipe, *sp.arange(20).apply(seeds, seed=1), *later}) == 80


def test_uniform_draws_are_even_and_each_row_has_its_own():
    draws = sp.Transform.uniform(np.arange(4000), 3)
    assert draws.min() >= 0 and draws.max() < 1
    assert (draws.histc(10, 0, 1) / 1200 - 1).abs().max() < 0.1
    assert (torch.corrcoef(draws.T) - torch.eye(3)).abs().max() < 0.05
    assert torch.equal(sp.Transform.uniform(np.array([7]), 2), draws[7:8, :2])


def test_an_image_and_its_mask_share_a_draw_whatever_their_sizes():
    def flip(images, masks, seeds):
        chosen = sp.Transform.uniform(seeds, 1)[:, 0] < 0.5
        images, masks = images.clone(), masks.clone()
        images[chosen], masks[chosen] = images[chosen].flip(2), masks[chosen].flip(2)
        return images, masks

    masks = [torch.arange(2 * (2 + i % 3)).reshape(2, -1) for i in range(60)]
    rows = [{"image": m[..., None].byte(), "id": i, "mask": m} for i, m in enumerate(masks)]
    pipe = sp.from_sequence(rows).apply(Of(flip, stacked=True), input_col=["image", "mask"])
    seeds = np.array(list(sp.arange(60).apply(Of(lambda x, seeds: seeds))))
    flips = (sp.Transform.uniform(seeds, 1)[:, 0] < 0.5).tolist()
    assert 15 < sum(flips) < 45
    for i, (row, flipped) in enumerate(zip(pipe, flips, strict=True)):
        assert (list(row), row["id"], row["image"].dtype) == (list(rows[0]), i, torch.uint8)
        assert torch.equal(row["mask"], masks[i].flip(1) if flipped else masks[i])
        assert torch.equal(row["image"][..., 0].long(), row["mask"])


def test_later_transforms_change_the_first_ones_outputs():
    add, double = Of(lambda a, b, seeds: a + b), Of(lambda x, seeds: x * 2)
    dicts, pairs = sp.from_sequence([{"a": 1, "b": 2}]), sp.from_sequence([(1, 2)])
    pipe = dicts.apply(add, double, input_col=["a", "b"], output_col="c")
    assert list(pipe) == [{"a": 1, "b": 2, "c": 6}]
    assert list(pairs.apply(add, double, input_col=[0, 1], output_col=-1)) == [(1, 2, 6)]
    assert list(pairs.apply(double, input_col=-1)) == [(1, 4)]
    with pytest.raises(ValueError, match=r"1 columns for \['a', 'b'\].*output_col"):
        list(dicts.apply(add, input_col=["a", "b"]))


def as_transform(pipe, fn):
    return pipe.apply(Of(lambda x, seeds: fn(x)))


both = pytest.mark.parametrize("run", [as_transform, sp.Pipe.map_columns])


@both
@pytest.mark.parametrize("source", [sp.arange(99), sp.from_iterable(range(99))])
def test_a_bad_row_is_found(run, source):
    def inverse(x):
        return [1 / (value - 50) for value in x.tolist()]

    rows = []
    with pytest.raises(ZeroDivisionError, match=r"test_apply.py:\d+, on (row|item) 50"):
        rows.extend(run(source, inverse))
    assert rows == inverse(torch.arange(50))
    assert list(run(source, inverse).skip_errors(1)) == rows + inverse(torch.arange(51, 99))


@both
@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x[:1], "1 rows for 2"),  # which is right for one row at a time
        (lambda x: {"a": x, "b": [0, 0, 0]}, "3 rows for 1"),
        (lambda x: x.sum(), "where a column of 1 rows"),
        (lambda x: None, "None where a column"),
        (lambda x: "a", "'a' where a column"),
    ],
)
def test_a_wrong_result_is_never_retried_or_skipped(run, fn, message):
    with pytest.raises(ValueError, match=message):
        list(run(sp.arange(99), fn).skip_errors(99))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda p: p.apply(), TypeError, "at least one"),
        (lambda p: p.apply(abs), TypeError, "use map"),
        (lambda p: p.apply(Of), TypeError, "instances"),
        (lambda p: p.apply(sp.Transform()), TypeError, "defines __call__"),
        (lambda p: p.apply(Of(abs, "gpu")), ValueError, "Of.cost"),
        (lambda p: p.apply(TAG, output_col="y"), ValueError, "needs an input_col"),
        (lambda p: p.apply(type("T", (Of,), {"__call__": lambda s, x: x})(0)), TypeError, "seeds"),
        (lambda p: p.map_columns(abs, batch_size=0), ValueError, "at least 1"),
        (lambda p: p.map_columns(abs, format="polars"), ValueError, "'arrow'"),
    ],
)
def test_bad_arguments_are_refused_at_once(build, error, message):
    with pytest.raises(error, match=message):
        build(sp.arange(3))


@pytest.mark.parametrize("cost", COSTS)
def test_a_transform_is_a_users_code_at_any_cost(cost, tmp_path):
    def times(factor):
        return sp.arange(6).apply(Of(lambda x, seeds: x * factor, cost))

    def write(factor, **options):
        files = times(factor).write(tmp_path / f"{len(options)}" / "a.jsonl", 3, **options)
        return list(sp.read(files))

    assert write(1, key="v1") == write(2, key="v1") == [0, 1, 2, 3, 4, 5]
    write(1)
    os.remove(sorted((tmp_path / "0").glob("a-*"))[-1])
    assert write(2) == [0, 2, 4, 6, 8, 10]  # without a key, no part is trusted
    for factor, key, last in (1, "v1", 5), (2, "v1", 5), (2, "v2", 10):
        assert times(factor).cache(tmp_path / "cache", key)[5] == last

    calls = []
    pipe = sp.arange(99).apply(Of(lambda x, seeds: calls.append(len(x)) or x, cost))
    assert "apply(Of)" in pipe.batch_by_length(200).explain() and calls[:1] == [1]
    with pytest.raises(RuntimeError, match="draws random numbers"):
        list(sp.arange(9).apply(Of(lambda x, seeds: x + random.random(), cost)).fork(2)[0])
    assert list(map(list, sp.arange(9).apply(TAG).fork(2))) == [list(sp.arange(9).apply(TAG))] * 2


@pytest.mark.parametrize("cost", COSTS)
def test_only_a_device_transform_runs_after_the_move(cost):
    seen = set()
    widen = Of(lambda x, seeds: seen.add(x.device.type) or x.float(), cost)
    pipe = sp.from_arrays(x=torch.zeros(8, 3, dtype=torch.uint8)).apply(widen, input_col="x")
    batches = list(pipe.batch(4).collate().to("meta"))
    assert [(b["x"].device.type, b["x"].shape) for b in batches] == [("meta", (4, 3))] * 2
    assert seen == {"meta" if cost == "device" else "cpu"}


def seen_by(pipe, *columns, **options):
    seen = []
    list(pipe.map_columns(lambda x: seen.append(x) or [0, 0], *columns, batch_size=2, **options))
    return seen[0]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([1, 2], torch.tensor([1, 2])),
        ([1, 2.5], torch.tensor([1, 2.5], dtype=torch.float64)),
        ([True, False], torch.tensor([True, False])),
        ([torch.ones(3).half()] * 2, torch.ones(2, 3).half()),
        ([np.ones(3, np.int16)] * 2, torch.ones(2, 3, dtype=torch.int16)),
        ([np.ones(1, np.float32), torch.ones(2)], [torch.ones(1), torch.ones(2)]),
        ([2**60 + 1, 0.5], None),
        ([2**70, 1], None),
        ([1, None], None),
        (["1", "2"], None),
        ([[1, 2], [3, 4]], None),
        ([{"a": 1}, {"a": 2}], None),
    ],
)
def test_a_column_is_a_tensor_where_that_loses_nothing(rows, expected):
    column = seen_by(sp.from_sequence([{"x": row} for row in rows]), "x")
    assert type(column) is (list if expected is None else type(expected))
    assert repr(column) == repr(rows if expected is None else expected)


def test_formats_and_whole_rows(tmp_path):
    rows = [{"n": 1, "s": "a"}, {"n": 2, "s": "b"}]
    sp.from_sequence(rows).write(tmp_path / "a.parquet")
    for pipe in sp.from_sequence(rows), sp.read(tmp_path / "a.parquet"):
        assert repr(seen_by(pipe)) == "{'n': tensor([1, 2]), 's': ['a', 'b']}"
        assert repr(seen_by(pipe, format="numpy")) == "{'n': array([1, 2]), 's': ['a', 'b']}"
        assert seen_by(pipe, format="list") == {"n": [1, 2], "s": ["a", "b"]}
        assert seen_by(pipe, format="arrow").to_pylist() == rows
        assert list(pipe.map_columns(lambda t: t.drop_columns("s"), format="arrow"))[1] == {"n": 2}
        assert pipe.map_columns(pc.utf8_upper, "s", format="arrow")[1] == {"n": 2, "s": "B"}
    assert repr(seen_by(sp.from_sequence([(1, "a"), (2, "b")]))) == "(tensor([1, 2]), ['a', 'b'])"


def test_rows_with_other_keys_come_in_other_calls():
    rows = [{"n": i, "extra": "x"} if i % 3 else {"n": i} for i in range(50)]
    pipe = sp.from_sequence(rows).map_columns(lambda table: {**table, "n": table["n"] + 1})
    assert list(pipe) == [{**row, "n": row["n"] + 1} for row in rows]


@pytest.mark.parametrize(
    "columns", [("a",), ("a", "c"), (["b", "a"],), (["a", "b"], "c"), (["a", "b"], "a")]
)
def test_columns_behave_as_in_map(columns):
    pipe = sp.from_sequence([{"a": i, "b": 10 * i, "s": str(i)} for i in range(40)])

    def fn(*values):
        return {"sum": sum(values), "pair": (values[0], values[-1] + 1)}

    assert list(pipe.map_columns(fn, *columns)) == list(pipe.map(fn, *columns))


def test_results_of_other_libraries():
    pandas = pytest.importorskip("pandas")
    frozen = np.frombuffer(np.arange(3).tobytes(), np.int64)
    chunked = pa.chunked_array([[0], [1, 2]])
    for result in frozen, chunked, pandas.Series(frozen), list(torch.arange(3)), list(frozen):
        assert (
            repr(list(sp.arange(3).map_columns(lambda _, r=result: r, batch_size=3))) == "[0, 1, 2]"
        )
    frame = pandas.DataFrame({"s": ["a", None]})
    assert list(sp.arange(2).map_columns(lambda _: frame, batch_size=2)) == [
        {"s": "a"},
        {"s": None},
    ]


def test_a_hugging_face_tokenizer():
    tokenizers, transformers = map(pytest.importorskip, ["tokenizers", "transformers"])
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    texts = ["b a " * (1 + i % 4) for i in range(30)]
    pipe = sp.from_sequence(texts).map_columns(tokenizer, batch_size=8)
    assert list(pipe) == [dict(tokenizer(text)) for text in texts]
    packed = [row["input_ids"].tolist() for row in pipe.pack(2, columns=list(pipe[0]))]
    assert packed == [[1, 0]] * sum(len(text) // 4 for text in texts)


def sizes_of_calls(source, size, then=lambda pipe: pipe):
    sizes = []
    list(then(source.map_columns(lambda x: sizes.append(len(x)) or x, batch_size=size)))
    return sorted(sizes, reverse=True)


@pytest.mark.parametrize(
    "then",
    [
        lambda pipe: pipe,
        lambda pipe: pipe.batch(32).collate(),
        lambda pipe: pipe.batch(48).prefetch(threads=3),
        lambda pipe: pipe.prefetch(4, threads=3),
        lambda pipe: pipe.filter(bool).prefetch(threads=2),
        lambda pipe: pipe.skip_errors(1),
    ],
)
@pytest.mark.parametrize("source", [sp.arange(1000)])
def test_batches_are_full_from_the_first(source, then):
    assert sizes_of_calls(source, 48, then) == [48] * 20 + [40]


def test_batch_size_overrides_the_slices_bytes_and_is_never_passed():
    assert sizes_of_calls(sp.from_arrays(torch.zeros(1).expand(20, 2**18)), 8) == [8, 8, 4]
    sizes = sizes_of_calls(sp.arange(5000), 64, lambda pipe: pipe.batch(63))
    assert sum(sizes) == 5000 and sizes[0] == 64 and sizes.count(64) >= 0.75 * len(sizes)
    assert max(sizes_of_calls(sp.from_iterable(range(500)), 16)) == 16


def test_a_killed_write_goes_on_with_other_ranks(tmp_path):
    program = """if True:
        import os, sys, shardpipe as sp
        def model(x):
            if 50 in x and sys.argv[1] == "die":
                os.kill(os.getpid(), 9)
            with open(sys.argv[1], "a") as log:
                print(*x.tolist(), file=log)
            return x * x
        pipe = sp.arange(100).map(lambda i: {"x": i}).sharding_filter()
        pipe.map_columns(model, "x", "y", batch_size=5).write("out/a.parquet", 10, key="v1")"""

    def job(ranks, fate):
        command = [sys.executable, "-c", program, fate]
        envs = ({**os.environ, "RANK": str(r), "WORLD_SIZE": str(ranks)} for r in range(ranks))
        return [
            each.wait() for each in [subprocess.Popen(command, cwd=tmp_path, env=e) for e in envs]
        ]

    assert job(2, "die") == [0, -signal.SIGKILL]
    assert job(3, "live") == [0, 0, 0]
    assert list(sp.read(tmp_path / "out")) == [{"x": i, "y": i * i} for i in range(100)]
    again = sorted(map(int, (tmp_path / "live").read_text().split()))
    assert again == [*range(50, 60), *range(70, 80), *range(90, 100)]


def test_batches_are_full_after_a_filter():
    def pipe():
        kept = sp.arange(900).filter(lambda x: x % 3)
        return kept.map_columns(lambda x: sizes.append(len(x)) or x, batch_size=250)

    sizes, old, new = [], pipe(), pipe()
    rows = list(pipe())
    assert (rows, sizes) == ([x for x in range(900) if x % 3], [250, 250, 100])
    first = [row for _, row in zip(range(260), old, strict=False)]
    new.load_state_dict(old.state_dict())
    assert first + list(new) == rows
