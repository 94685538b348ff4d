import pickle
import re

import functorch.dim
import pytest
import torch
from functorch.dim import _dim_entry as oracle
from hypothesis import given, settings
from hypothesis import strategies as st

from shardpipe.index import Dim, match_levels, ndim_of_levels

fixed = settings(derandomize=True, deadline=None, max_examples=150)
cuda = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
)

H, W, C = Dim("h", 2), Dim("w", 3), Dim("c", 1)
THEIRS = {dim: functorch.dim.Dim(dim.name, dim.size) for dim in (H, W, C)}
levels = st.lists(st.sampled_from([H, W, C, -1, -2, -3]), unique=True, max_size=5)


def entries(levels):
    return [oracle.DimEntry(THEIRS.get(level, level)) for level in levels]


def offset_view(levels):
    shape = [level.size if isinstance(level, Dim) else 1 - level for level in levels]
    return torch.arange(2 * torch.Size(shape).numel()).view(*shape, 2)[..., 1]


@fixed
@given(levels, levels)
def test_views_match_functorch(have, want):
    tensor = offset_view(have)
    expected = oracle._match_levels(tensor, entries(have), entries(want), drop_levels=True)
    view = match_levels(tensor, have, want, drop_levels=not set(have) <= set(want))
    assert torch.equal(view, expected)
    assert (view.stride(), view.data_ptr()) == (expected.stride(), expected.data_ptr())
    assert ndim_of_levels([*have, None]) == oracle.ndim_of_levels(entries([*have, None]))


@fixed
@given(levels, st.data())
def test_adding_levels_and_dropping_them_again_changes_nothing(have, data):
    want = data.draw(st.permutations([*have, Dim("new", 2), -4, None]))
    tensor = offset_view(have)
    wider = match_levels(tensor, have, want)
    assert torch.equal(match_levels(wider, want, have, drop_levels=True), tensor)


@pytest.mark.parametrize("device", ["meta", cuda])
def test_the_view_stays_on_the_device(device):
    view = match_levels(torch.zeros(3, device=device), [W], [W, H])
    assert (view.device.type, view.shape) == (device, (3, 2))


def test_gradients_flow_through_the_view():
    tensor = torch.zeros(3, requires_grad=True)
    match_levels(tensor, [W], [H, W]).sum().backward()
    assert tensor.grad.tolist() == [2, 2, 2]


def test_a_dim_is_a_value():
    assert {H, Dim("h", 2), pickle.loads(pickle.dumps(H))} == {H}


@pytest.mark.parametrize(
    ("shape", "have", "want", "message"),
    [
        ((2, 3), [H], [H], "[Dim('h', 2)] do not fit a tensor of shape (2, 3)"),
        ((2, 3), [H, W], [H, C], "level Dim('w', 3) is missing from"),
        ((5,), [H], [H], "Dim('h', 2) stands for an axis of size 5"),
        ((2,), [H], [Dim("h", 4)], "two sizes: Dim('h', 2) and Dim('h', 4)"),
        ((2,), [H], [H, H], "'h' appears twice"),
        ((2,), [0], [-1], "got 0"),
        ((2,), [-1], ["h"], "got 'h'"),
    ],
)
def test_errors_show_the_levels(shape, have, want, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        match_levels(torch.zeros(shape), have, want)


def test_an_empty_axis_cannot_be_dropped():
    with pytest.raises(ValueError, match="cannot drop level -1"):
        match_levels(torch.zeros(2, 0), [H, -1], [H], drop_levels=True)


def test_a_dim_is_validated():
    with pytest.raises(ValueError, match=re.escape("Dim('h', -1)")):
        Dim("h", -1)
    with pytest.raises(TypeError, match=re.escape("Dim(2, 'h')")):
        Dim(2, "h")
