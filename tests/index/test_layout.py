import dataclasses
import itertools
import pickle
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import _pycute as cute

from shardpipe import index
from shardpipe.index import Layout, flatten, make_layout

fixed = settings(derandomize=True, deadline=None, max_examples=150)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SIZES = st.sampled_from([1, 2, 2, 3, 4, 4, 6])
STRIDES = st.sampled_from([1, 2, 4, 0, 3, 6, 8, 12, 16, 24, 5, -1, -4])
INT64 = range(-(2**63), 2**63)


@st.composite
def layouts(draw, sizes=SIZES, strides=STRIDES, most=4):
    modes = draw(st.lists(st.builds(Layout, sizes, strides), min_size=1, max_size=most))
    if len(modes) == 1 and draw(st.booleans()):
        return modes[0]
    start, stop = sorted(draw(st.tuples(*[st.integers(0, len(modes))] * 2)))
    if start < stop:
        modes[start:stop] = [make_layout(modes[start:stop])]
    return make_layout(modes)


@st.composite
def permutations(draw):
    modes = list(Layout(draw(st.lists(SIZES, min_size=1, max_size=4))))
    return make_layout(draw(st.permutations(modes)))


def table(layout):
    return layout(torch.arange(layout.size())).tolist()


def to_cute(value):
    if isinstance(value, tuple):
        return tuple(map(to_cute, value))
    return cute.Layout(value.shape, value.stride) if isinstance(value, Layout) else value


def oracle(name, *args):
    """What `_pycute` returns, or None where it refuses."""
    try:
        result = getattr(cute, name)(*map(to_cute, args))
    except (AssertionError, ZeroDivisionError):
        return None
    return Layout(result.shape, result.stride)


def assert_lawful_or_refused(name, args, law):
    expected = oracle(name, *args)
    if expected is not None and law(expected):
        assert getattr(index, name)(*args) == getattr(args[0], name)(*args[1:]) == expected
    else:
        with pytest.raises(ValueError, match=re.escape(repr(args[0]))):
            getattr(index, name)(*args)


def composes(result, outer, inner):
    return table(result) == outer(torch.tensor(table(inner))).tolist()


def fills(rest, layout, reach):
    moving = [
        Layout(s, d)
        for s, d in zip(flatten(layout.shape), flatten(layout.stride), strict=True)
        if d
    ]
    if rest.size() == 0 or layout.bounds()[0] < 0:
        return False
    both = table(make_layout(*moving, rest))
    return len(set(both)) == len(both) and set(both) >= set(range(reach))


@fixed
@given(layouts(), st.lists(st.integers(-50, 2000), min_size=1, max_size=8))
def test_positions_match_pycute_in_and_out_of_range(layout, positions):
    expected = [to_cute(layout)(i) for i in positions]
    assert [layout(i) for i in positions] == layout(torch.tensor(positions)).tolist() == expected


@fixed
@given(layouts(), st.data())
def test_modes_coordinates_and_slices_match_pycute(layout, data):
    theirs = to_cute(layout)
    assert (len(layout), layout.size()) == (len(theirs), theirs.size())
    assert [to_cute(mode) for mode in layout] == [theirs[k] for k in range(len(theirs))]
    crd = [data.draw(st.none() | st.integers(0, mode.size() - 1)) for mode in layout]
    assert to_cute(layout(*crd)) == theirs(*crd)


@fixed
@given(layouts())
def test_bounds_are_the_extreme_offsets(layout):
    offsets = table(layout)
    assert layout.bounds() == (min(offsets), max(offsets))
    assert layout.cosize() == max(offsets) + 1


@fixed
@given(
    layouts(
        st.integers(1, 99) | st.integers(1, 2**40) | st.sampled_from([2**31, 2**63, 3**41]),
        st.integers(-9, 9) | st.integers(-(2**64), 2**64),
    ),
    st.sampled_from([0, 5, 16, 24, 30, 31, 32, 33, 53, 62, 63]),
    st.booleans(),
)
def test_tensors_are_exact_wherever_the_result_fits(layout, bits, signed):
    top = 2**bits - 1
    positions = [0, top // 3, top // 2, *([-top - 1, -1] if signed else []), top]
    sizes = flatten(layout.shape)
    for divisor in itertools.accumulate(reversed(sizes), lambda a, b: a * b):
        positions += [top - top % divisor, max(top - top % divisor - 1, 0)]
    expected = [to_cute(layout)(i) for i in positions]
    assert [layout(i) for i in positions] == expected
    for repeats in (1, 600):  # long tensors divide by multiplying
        found = layout(torch.tensor(positions).repeat(repeats))[: len(positions)].tolist()
        assert all(a == b for a, b in zip(found, expected, strict=True) if b in INT64)


@pytest.mark.parametrize("shape", [(30, 50, 70, 11), (32, 64, 8, 16)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_long_tensor_agrees_with_as_strided(shape, device):
    layout = Layout(shape, (1, 97, 5, 1000))
    expected = torch.arange(layout.cosize()).as_strided(shape, layout.stride).reshape(-1, 2).T
    positions = torch.arange(layout.size(), device=device).reshape(-1, 2).T
    before = positions.clone()
    assert torch.equal(layout(positions).cpu(), expected)
    assert torch.equal(positions, before)


@pytest.mark.parametrize("shape", [(), (0,), (3, 2), (100_000,)])
@pytest.mark.parametrize("layout", [Layout(()), Layout(5), Layout((3, 7, 4), (1, 3, 21))], ids=repr)
def test_no_value_is_read_off_the_cpu(layout, shape):
    result = layout(torch.empty(shape, dtype=torch.int64, device="meta"))
    assert (result.device.type, result.dtype, result.shape) == ("meta", torch.int64, shape)


@needs_gpu
def test_cuda_never_synchronizes():
    layout, positions = Layout((30, 50, 70), (1, 30, 1500)), torch.arange(100_000, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = layout(positions)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(result.cpu(), layout(positions.cpu()))


def test_tensor_coordinates_broadcast():
    grid = Layout((2, 3), (1, 2))(torch.arange(2)[:, None], torch.arange(3))
    assert grid.tolist() == [[0, 2, 4], [1, 3, 5]]


def test_the_result_never_aliases_the_positions():
    positions = torch.arange(4)
    Layout(4)(positions).zero_()
    assert positions.tolist() == [0, 1, 2, 3]


@fixed
@given(layouts() | permutations())
def test_coalesce_and_right_inverse(layout):
    assert layout.coalesce() == oracle("coalesce", layout)
    assert layout.coalesce((1,)) == oracle("coalesce", layout, (1,))
    assert table(layout.coalesce()) == table(layout)
    inverse = layout.right_inverse()
    assert inverse == oracle("right_inverse", layout)
    assert composes(Layout(inverse.size()), layout, inverse)


@fixed
@given(permutations())
def test_a_permutation_has_a_whole_inverse(layout):
    assert composes(Layout(layout.size()), layout.right_inverse(), layout)


@settings(fixed, max_examples=300)
@given(layouts(most=3) | permutations(), layouts(most=3))
def test_composition(outer, inner):
    assert_lawful_or_refused("composition", (outer, inner), lambda r: composes(r, outer, inner))


@fixed
@given(layouts(most=3), st.integers(1, 100))
def test_complement(layout, reach):
    assert_lawful_or_refused("complement", (layout, reach), lambda r: fills(r, layout, reach))


@fixed
@given(layouts(most=3) | permutations(), layouts(most=2))
def test_logical_divide(layout, tile):
    def law(result):
        rest = oracle("complement", tile, layout.size())
        return fills(rest, tile, layout.size()) and composes(
            result, layout, make_layout(tile, rest)
        )

    assert_lawful_or_refused("logical_divide", (layout, tile), law)


@fixed
@given(permutations(), layouts(strides=st.integers(0, 9), most=2))
def test_logical_product_repeats_a_permutation(layout, pattern):
    result = layout.logical_product(pattern)
    assert result == oracle("logical_product", layout, pattern)
    assert table(result) == [a + layout.size() * b for a in table(layout) for b in table(pattern)]


@fixed
@given(layouts(strides=st.integers(1, 24), most=2), st.integers(1, 12))
def test_logical_product_never_overlaps_copies(layout, copies):
    try:
        result = layout.logical_product(copies)
    except ValueError as error:
        assert f"cannot repeat {layout!r}" in str(error)
    else:
        assert result == oracle("logical_product", layout, Layout(copies))
        assert len(set(table(result))) == layout.size() * copies


@pytest.mark.parametrize("name", ["composition", "logical_divide", "logical_product"])
@pytest.mark.parametrize(
    "tiler", [None, (Layout(2, 2),), (None, Layout(3)), (Layout(2), (None, Layout(2)))], ids=repr
)
def test_tuples_apply_mode_by_mode(name, tiler):
    layout = Layout((4, (3, 4), 5))
    assert getattr(layout, name)(tiler) == oracle(name, layout, tiler)


def test_an_int_stands_for_a_layout():
    assert Layout(8, 2).composition(4) == Layout(4, 2)
    assert Layout(8).logical_divide(4) == Layout((4, 2), (1, 4))
    assert Layout(8).logical_product(4) == Layout((8, 4), (1, 8))
    assert index.complement(4, 24) == Layout(6, 4)


@pytest.mark.parametrize("shape", [0, (0, 3), (3, 0)])
def test_an_empty_layout(shape):
    layout = Layout(shape)
    assert (layout.size(), layout.cosize(), layout.bounds()) == (0, 0, (0, -1))
    assert table(layout) == table(layout.coalesce()) == table(layout.right_inverse()) == []
    assert (
        table(Layout((2, 3), (1, 2)).composition(layout)) == table(layout.logical_divide(2)) == []
    )
    assert "\n" not in str(layout)


def test_a_layout_is_a_value():
    layout = Layout((2, 3))
    same = [
        Layout(torch.Size([2, 3])),
        Layout([np.int64(2), 3], (3, 1)),
        pickle.loads(pickle.dumps(layout)),
    ]
    assert {*same} == {layout}
    assert {repr(other) for other in same} == {"Layout((2, 3), (3, 1))"}
    with pytest.raises(dataclasses.FrozenInstanceError):
        layout.shape = 6


def test_printing():
    assert str(Layout(3, -5)) == "3:-5\n    0  -5 -10"
    assert str(Layout((2, (2, 2)))) == "(2, (2, 2)):(4, (2, 1))\n  0 1 2 3\n  4 5 6 7"
    lines = str(Layout((10**12, 100), (0, 1))).splitlines()
    assert len(lines) == 10
    assert lines[1] == lines[-1] == "    0   1   2   3 ...  96  97  98  99"
    assert set(lines[5].split()) == {"..."}


COLUMNS = Layout((4, 4), (1, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Layout((2, -1)), ValueError, "shape (2, -1)"),
        (lambda: Layout((2, 3), 1), ValueError, "shape (2, 3) and stride 1"),
        (lambda: Layout((2, 2.5)), TypeError, "got 2.5"),
        (lambda: Layout(2, True), TypeError, "stride is made of ints and tuples, got True"),
        (lambda: COLUMNS(torch.ones(2)), TypeError, "torch.float32 tensor"),
        (lambda: COLUMNS(1, 2, 3), ValueError, "(1, 2, 3) and (4, 4)"),
        (lambda: COLUMNS[2], IndexError, "has no mode 2"),
        (lambda: Layout((3, 0))(1), ValueError, "empty shape (3, 0)"),
        (lambda: Layout(0).composition(2), ValueError, "an empty layout has no offsets"),
        (lambda: COLUMNS.composition((2, 2, 2)), ValueError, "(2, 2, 2) has more modes"),
        (lambda: COLUMNS.composition(Layout(4, 3)), ValueError, "step 3 and mode size 4"),
        (lambda: COLUMNS.composition(6), ValueError, "6 positions do not split into runs of 4"),
        (lambda: COLUMNS.composition(Layout((3, 3), (1, 1))), ValueError, "multiple of 4"),
        (lambda: Layout((1, 4), (9, 1)).composition(Layout(2, 4)), ValueError, "step of 4 leaves"),
        (lambda: Layout((3, 3), (1, 1)).complement(), ValueError, "stride 1 falls inside"),
        (lambda: Layout(3, -1).complement(), ValueError, "stride -1 is negative"),
        (lambda: Layout(0).complement(), ValueError, "it is empty"),
        (lambda: Layout(3).complement(-2), ValueError, "-2 is negative"),
        (lambda: Layout(12).logical_divide(Layout((2, 2), (3, 1))), ValueError, "offset 2 is left"),
        (lambda: Layout((2, 2, 2), (11, 3, 1)).logical_product(2), ValueError, "cannot repeat"),
    ],
)
def test_errors_show_the_values(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
