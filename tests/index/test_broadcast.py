import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardpipe.index import broadcast_args

cuda = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
)
shapes = st.lists(st.sampled_from([1, 1, 3, 0, 2]), max_size=4)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(shapes, shapes)
def test_matches_broadcast_shapes(a, b):
    s0, s1 = torch.tensor(a), torch.tensor(b)
    try:
        expected = list(torch.broadcast_shapes(a, b))
    except RuntimeError:
        with pytest.raises(ValueError, match=re.escape(f"{a} and {b} do not broadcast")):
            broadcast_args(s0, s1)
    else:
        assert broadcast_args(s0, s1).tolist() == broadcast_args(b, a).tolist() == expected
        assert broadcast_args(s0, s1).dtype == torch.int64


@pytest.mark.parametrize("device", ["cpu", "meta", cuda])
def test_keeps_the_dtype_and_the_device(device):
    s0 = torch.tensor([4, 1], dtype=torch.int32, device=device)
    s1 = torch.tensor([2, 1, 3], dtype=torch.int32)
    for result in (broadcast_args(s0, s1), broadcast_args(s1, s0)):
        assert (result.device.type, result.dtype, result.shape) == (device, torch.int32, (3,))


@pytest.mark.parametrize(
    ("s0", "s1", "error", "message"),
    [
        (3, [3], ValueError, "s0 must have rank 1, got a tensor of shape ()"),
        ([3], [[3]], ValueError, "s1 must have rank 1, got a tensor of shape (1, 1)"),
        ([2, 3], [5, 4, 3], ValueError, "axis -2 has sizes 2 and 4"),
        ([-1], [1], ValueError, "axis -1 has sizes -1 and 1"),
        ([2.0], [2], TypeError, "s0 must hold integers, got torch.float32"),
    ],
)
def test_errors_show_the_values(s0, s1, error, message):
    with pytest.raises(error, match=re.escape(message)):
        broadcast_args(torch.tensor(s0), torch.tensor(s1))
