"""broadcast_map against a loop over samples."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.stages.shapes.chains import chain_of

MEAN, STD = torch.tensor([1.0, 20.0, 300.0]), torch.tensor([3.0, 7.0, 11.0])
IMAGES = torch.randint(256, (10, 4, 5, 3), generator=torch.Generator().manual_seed(0)).byte()
NORMALISED = ((IMAGES - MEAN) / STD).permute(0, 3, 1, 2)


def normalised(pipe, dims="h w c, c, c -> c h w"):
    return pipe.broadcast_map(lambda x, mean, std: (x - mean) / std, "x", MEAN, STD, dims=dims)


def by_loop(fn, operands, names, result, sizes):
    """One call for each element of the result."""
    places = itertools.product(*(range(sizes[axis]) for axis in result))
    values = [
        fn(*(x[tuple(at[a] for a in axes)] for x, axes in zip(operands, names, strict=True)))
        for at in (dict(zip(result, place, strict=True)) for place in places)
    ]
    return torch.stack(values).view([sizes[axis] for axis in result])


@pytest.mark.parametrize("seed", range(25))
def test_named_axes_in_any_order(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    sizes = {axis: rng.randint(1, 3) for axis in "abcd"}
    names = [rng.sample("abcd", rng.randint(0, 3)) for _ in range(3)]
    result = sorted({axis for axes in names for axis in axes})
    rng.shuffle(result)
    x, y, z = (torch.randn([7, *map(sizes.get, axes)], generator=generator) for axes in names)
    dims = f"{', '.join(map(' '.join, names))} -> {' '.join(result)}"

    def fn(x, c, z):
        return x * c - z.abs()

    def mapped(pipe):
        return pipe.broadcast_map(fn, "x", y[0], "z", dims=dims, output_col="out")

    expected = torch.stack(
        [by_loop(fn, (x[i], y[0], z[i]), names, result, sizes) for i in range(7)]
    )
    rows = sp.from_arrays(x=x, z=z)
    for pipe in mapped(rows).batch(3).collate(), mapped(rows.batch(3).collate()):
        assert_close(torch.cat([batch["out"] for batch in pipe]), expected)
        assert list(pipe[0]) == ["x", "z", "out"] and pipe[0]["out"].is_contiguous()


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: normalised(rows).batch(4).collate(),
        lambda rows: normalised(rows.batch(4).collate()),
        lambda rows: normalised(rows.batch(4).collate().map(dict).filter(bool)),
        lambda rows: normalised(rows.batch(4).collate(), "b h w c, c, c -> b c h w"),
        lambda rows: normalised(rows, "... c, c, c -> c ...").batch(4).collate(),
        lambda rows: normalised(rows.map(torch.Tensor.numpy, "x")).batch(4).collate(),
        lambda rows: normalised(rows).batch(4).collate().prefetch(processes=1),
        lambda rows: DataLoader(normalised(rows).batch(4).collate(), None, num_workers=2),
    ],
)
def test_every_placement_gives_the_same_batches(make):
    batches = list(make(sp.from_arrays(x=IMAGES, label=np.arange(10))))
    assert torch.equal(torch.cat([batch["x"] for batch in batches]), NORMALISED)
    assert batches[2]["label"].tolist() == [8, 9]


def test_samples_never_mix_and_the_function_runs_once_for_a_block():
    calls, x = [], torch.randn(1000, 6)

    def centred(x):
        calls.append(x.shape)
        return x - x.mean()

    expected = x - x.mean(1, keepdim=True)
    assert_close(torch.stack(list(sp.from_arrays(x).broadcast_map(centred, ...))), expected)
    assert_close(
        torch.cat(list(sp.from_arrays(x).batch(8).collate().broadcast_map(centred))), expected
    )
    assert set(calls) == {(6,)} and len(calls) <= 4


def test_shapes_may_differ_from_row_to_row():
    rows = [{"x": torch.randn(n % 3 + 1, n % 2 + 2, 3), "w": n / 2, "id": n} for n in range(12)]
    pipe = sp.from_sequence(rows).broadcast_map(lambda x, w, m: (x - m) * w, "x", "w", MEAN)
    assert_close(list(pipe), [{**row, "x": (row["x"] - MEAN) * row["w"]} for row in rows])


def test_axes_left_out_of_the_result_come_last_and_new_ones_may_appear():
    rows = sp.from_arrays(IMAGES)
    grey = rows.broadcast_map(lambda x, w: (x * w).sum(-1), ..., STD, dims="h w c, c -> w h")
    assert_close(grey[3], (IMAGES[3] * STD).sum(-1).T)
    twice = rows.broadcast_map(lambda x: torch.stack([x, x]), ..., dims="h w c -> k c h w")
    assert twice[0].shape == (2, 3, 4, 5)
    assert list(rows.broadcast_map(torch.amax, ...)) == IMAGES.flatten(1).amax(1).tolist()


def test_constants_of_each_kind_and_axes_of_size_one():
    pipe = sp.from_arrays(IMAGES).broadcast_map(
        lambda k, x, a, b: k * x.float() + a + b, 2, ..., [1.0, 2, 3], np.ones((1, 3), "f4"),
        dims=", h w c, c, w c",
    )  # fmt: skip
    assert_close(pipe[1], 2.0 * IMAGES[1] + torch.tensor([2.0, 3, 4]))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.half, torch.float, torch.double])
@pytest.mark.parametrize(
    ("fn", "chained"),
    [
        (lambda x, c: (x - c) / c, True),
        (lambda x, c: 2 * (x / 255) + (1 / c), True),
        (lambda x, c: c * x.float() - 0.1, True),
        (lambda x, c: (x - 128) / c, False),  # uint8 wraps round first
        (lambda x, c: c - x, False),
        (lambda x, c: x * x / c, False),
        (lambda x, c: (x == 3) + c, False),
        (lambda x, c: x[0] + c, False),
        (lambda x, c: x / 3 + c[:, None, None, None], False),
        (lambda x, c: x - MEAN, False),
    ],
)
def test_arithmetic_in_one_buffer_is_exact(fn, chained, dtype):
    x = IMAGES.to(dtype)
    expected = [fn(sample, STD) for sample in x]
    assert_close(list(sp.from_arrays(x).broadcast_map(fn, ..., STD)), expected, rtol=0, atol=0)
    assert bool(chain_of(fn, [IMAGES[0], STD], 0)) == chained


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        (
            "c h w, c, c",
            r"column 'x' has \[c h w\] \(4, 5, 3\); operand 2 has \[c\] \(3,\).*4 and 3",
        ),
        ("h c, c, c", "dims must name each axis of column 'x'"),
        ("h w c, c, c -> h w", r"got the axes \(h=4, w=5, c=3\) and returned shape \(4, 5, 3\)"),
    ],
)
def test_a_mismatch_names_operands_axes_and_sizes(dims, message):
    with pytest.raises(ValueError, match=message):
        normalised(sp.from_arrays(x=IMAGES), dims)[0]


def test_rows_before_a_bad_one_are_delivered():
    rows, seen = [torch.ones(2, 4 if n == 13 else 3) for n in range(40)], []
    with pytest.raises(ValueError, match=r"(?s)the row has \(2, 4\); operand 2 has \(3,\).*row 13"):
        seen.extend(sp.from_sequence(rows).broadcast_map(torch.add, ..., MEAN))
    assert len(seen) == 13


@pytest.mark.parametrize(
    ("fn", "column", "kind", "message"),
    [
        (lambda x: x + torch.rand(()), "x", RuntimeError, "use map"),
        (lambda x: x if x.sum() > 0 else -x, "x", RuntimeError, "use map"),
        (lambda x: 1, "x", TypeError, "must return a tensor"),
        (abs, "y", KeyError, "no column 'y'"),
        (abs, "s", TypeError, "column 's' must hold numbers"),
        (abs, ..., TypeError, r"dict with the columns \['x', 's'\]"),
    ],
)
def test_what_cannot_run_says_why(fn, column, kind, message):
    with pytest.raises(kind, match=message):
        sp.from_arrays(x=IMAGES, s=np.array(["a"] * 10)).broadcast_map(fn, column)[0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.broadcast_map(abs, MEAN), "needs a column"),
        (lambda p: p.broadcast_map(max, "x", ...), "no columns to name"),
        (lambda p: p.broadcast_map(abs, "x", dims="a, b"), "2 operands, but there are 1"),
        (lambda p: p.broadcast_map(abs, "x", dims="a a"), "distinct names"),
        (lambda p: p.broadcast_map(max, "x", None), "operand 2 must hold numbers"),
        (lambda p: p.batch(2).broadcast_map(abs, "x"), "after collate"),
    ],
)
def test_bad_arguments_fail_when_built(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(sp.from_arrays(x=IMAGES))
