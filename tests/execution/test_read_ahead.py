"""Each group is loaded once, though several threads read."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from shardpipe.execution.cores import COMPUTE
from shardpipe.execution.read_ahead import ReadAhead


def test_a_group_that_is_read_and_then_announced_outlasts_another_threads_read():
    loaded = []
    with closing(ReadAhead(loaded.append, int, COMPUTE, 4)) as groups:
        groups.expect({0: 1})
        list(groups.get([1, 2]))
        with ThreadPoolExecutor(1) as other:
            other.submit(lambda: list(groups.get([0]))).result()
        groups.expect({1: 1})
        list(groups.get([1, 2]))
    assert sorted(loaded) == [0, 1, 2, 2]  # the one that was never announced is let go
