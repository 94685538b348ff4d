import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import _pycute as cute

from shardpipe.index import int_tuple as it

fixed = settings(derandomize=True, deadline=None, max_examples=80)
cuda = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
)


def nested(leaves):
    def level(parts):
        return leaves | st.lists(parts, min_size=1, max_size=3).map(tuple)

    return level(level(leaves))


def like(shape, leaves, *, coarser=False):
    if not isinstance(shape, tuple):
        return leaves
    parts = st.tuples(*(like(part, leaves, coarser=coarser) for part in shape))
    return parts | leaves if coarser else parts


def element(tree, k):
    return tuple(element(part, k) for part in tree) if isinstance(tree, tuple) else tree[k].item()


def assert_as_pycute(name, *args):
    try:
        expected = getattr(cute, name)(*args)
    except AssertionError:
        with pytest.raises(ValueError, match=name):
            getattr(it, name)(*args)
    else:
        assert getattr(it, name)(*args) == expected


sizes = st.sampled_from([1, 2, 3, 4, 6, 8])
shapes = nested(sizes)


@fixed
@given(nested(st.integers(-9, 9)))
def test_functions_of_one_tuple_match_pycute(a):
    for name in (
        "is_int",
        "is_tuple",
        "as_tuple",
        "flatten",
        "product",
        "tuple_max",
        "suffix_product",
    ):
        assert_as_pycute(name, a)
    assert_as_pycute("signum", it.flatten(a)[0])


@fixed
@given(shapes, st.data())
def test_functions_of_two_tuples_match_pycute(a, data):
    b = data.draw(like(a, sizes, coarser=True) | shapes)
    for name in ("match_structure", "inner_product", "elem_scale", "shape_div", "suffix_product"):
        assert_as_pycute(name, a, b)
        assert_as_pycute(name, b, a)


@fixed
@given(shapes, st.data())
def test_coordinates_match_pycute(shape, data):
    stride = data.draw(st.none() | like(shape, st.integers(-9, 30).filter(bool)))
    crd = data.draw(like(shape, st.integers(-20, 200), coarser=True))
    assert_as_pycute("idx2crd", crd, shape, stride)
    assert_as_pycute("crd2idx", crd, shape, stride)
    assert_as_pycute("crd2crd", crd, shape)
    assert_as_pycute("crd2crd", crd, it.product(shape), shape)
    partial = data.draw(like(shape, st.none() | st.integers(0, 3), coarser=True))
    assert_as_pycute("has_none", partial)
    assert_as_pycute("slice_", partial, shape)
    assert_as_pycute("crd2idx", partial, shape, stride)


@fixed
@given(shapes, st.lists(st.integers(0, 10**9), min_size=1, max_size=4))
def test_tensors_agree_with_ints_and_round_trip(shape, values):
    values = [value % it.product(shape) for value in values]
    index = torch.tensor(values)
    crd = it.idx2crd(index, shape)
    assert it.crd2idx(crd, shape).tolist() == values
    assert it.inner_product(crd, it.suffix_product(shape)).tolist() == values
    for k, value in enumerate(values):
        plain = it.idx2crd(value, shape)
        assert element(crd, k) == element(it.crd2crd(index, shape), k) == plain
        assert element(it.elem_scale(crd, shape), k) == it.elem_scale(plain, shape)
        assert it.tuple_max((1, crd, 2))[k] == it.tuple_max((1, plain, 2))
        assert it.product(crd)[k] == it.product(plain)
        assert it.signum(index - 2)[k] == it.signum(value - 2)


@pytest.mark.parametrize("device", ["cpu", "meta", cuda])
def test_results_are_int64_on_the_device_of_the_input(device):
    index = torch.arange(6, device=device, dtype=torch.int32)
    crd = it.idx2crd(index, (2, 3))
    results = [
        *crd,
        it.crd2idx(crd, (2, 3)),
        it.crd2crd(index, 6),
        it.signum(index),
        it.tuple_max(crd),
    ]
    assert {(r.device.type, r.dtype, r.shape) for r in results} == {(device, torch.int64, (6,))}


def test_what_counts_as_an_int():
    assert all(map(it.is_int, [3, np.int32(3), torch.arange(2)]))
    assert not any(map(it.is_int, [True, 3.0, None, (3,), torch.ones(2), torch.tensor(True)]))


def test_narrow_integers_do_not_overflow():
    assert it.crd2idx(np.int8(100), 200, 100) == 10_000
    assert it.crd2idx(torch.tensor([100], dtype=torch.int8), 200, 100).tolist() == [10_000]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: it.inner_product((1, 2), (1, (2, 3))), "(1, 2) and (1, (2, 3))"),
        (lambda: it.shape_div(6, 4), "neither of 6 and 4 divides"),
        (lambda: it.shape_div(6, 0), "cannot divide 6 by 0"),
        (lambda: it.tuple_max(()), "() has no leaves"),
        (lambda: it.idx2crd(1, (2, 3), (1, 0)), "in 3:0"),
        (lambda: it.crd2idx((1, 2, 3), (2, 3)), "(1, 2, 3) and (2, 3)"),
        (lambda: it.crd2idx(1, (2, 3), 1), "(2, 3) and 1"),
        (lambda: it.crd2crd((1, 2), 6), "(1, 2) into one mode of 6 needs src_shape"),
        (lambda: it.crd2crd(torch.tensor([0, 7]), 6), "[0, 7]) is outside a mode of size 6"),
        (lambda: it.slice_((None, 1), 4), "(None, 1) and 4"),
    ],
)
def test_errors_show_the_values(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()
