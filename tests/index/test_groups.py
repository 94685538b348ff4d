import numpy as np
import pytest

from shardpipe.index.groups import find_groups


@pytest.mark.parametrize("lanes", [1, 7, 16, 64, 5000])
@pytest.mark.parametrize("count", [0, 1, 2048, 5003])
@pytest.mark.parametrize("step", [1, -1])
def test_positions_in_any_lanes_find_their_groups(lanes, count, step):
    random = np.random.default_rng(lanes)
    starts = np.append(0, random.choice([0, 1, 300, 9000], 40).cumsum())
    firsts = random.integers(count, starts[-1] + count + 1, lanes)  # the last group has no end
    positions = firsts[np.arange(count) % lanes] + np.arange(count) // lanes * step
    owners = [np.flatnonzero(starts <= position)[-1] for position in positions]
    groups, which, rows = find_groups(starts, positions)
    assert groups.tolist() == list(dict.fromkeys(owners))
    assert groups[which].tolist() == owners
    assert np.array_equal(rows, positions - starts[owners])
