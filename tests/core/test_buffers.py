import numpy as np
import torch

from shardpipe.core import buffers
from shardpipe.core.buffers import empty


def address(array):
    return array.__array_interface__["data"][0]


def test_memory_comes_back_only_when_no_view_is_left():
    for view in (lambda a: a[1:].view(np.int32).T), (lambda a: torch.from_numpy(a)[1:]):
        array = empty((300, 777), np.int64)
        first, kept = address(array), view(array)
        del array
        other = empty((300, 777), np.int64)
        assert address(other) != first
        del kept
        assert address(empty((300, 777), np.int64)) == first


def test_memory_serves_a_somewhat_larger_array_too():
    buffers._spare.clear()
    first = address(empty((4 * 10**6,), np.int8))
    taken = np.empty(4 * 10**6, np.int8)  # it would get that address, had the system had it back
    assert address(empty((2**22,), np.int8)) == first != address(taken)


def test_idle_memory_is_bounded():
    held = [empty((2**25,), np.uint8) for _ in range(16)]
    del held
    assert 0 < sum(map(len, buffers._spare)) <= 2**28
