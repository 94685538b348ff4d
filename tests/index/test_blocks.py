import numpy as np
import pytest
import torch

from shardpipe.index import blocks
from shardpipe.index.permutation import permute


@pytest.mark.parametrize("tabled", [100, 10**6])
@pytest.mark.parametrize("odd", [0, 0.01, 1])
@pytest.mark.parametrize("count", [1, 101, 1024, 3000])
def test_runs_give_the_order_that_a_whole_table_gives(monkeypatch, count, odd, tabled):
    monkeypatch.setattr(blocks, "TABLED", tabled)
    random = np.random.default_rng(count)
    sizes = np.where(random.random(count) < odd, random.integers(0, 9, count), 4)
    sizes[0] = 3
    order = permute(torch.arange(count), count, 7).tolist()
    expected = np.array([(block, row) for block in order for row in range(sizes[block])])
    layout = blocks.PermutedBlocks(sizes.astype(np.int8).__getitem__, count, 7)
    everything = np.arange(len(expected))
    for positions in everything[:2], everything[-2:], random.choice(everything, 5), everything:
        found, which, rows = layout.find(positions)
        assert np.array_equal(np.stack([found[which], rows], 1), expected[positions])
    offsets = np.append(0, sizes[order].cumsum())
    for places in 0, -1, random.choice(count + 1, 5), np.arange(count + 1):
        assert np.array_equal(layout[places], offsets[places])
        for side in "left", "right":
            rows = np.add.outer(offsets[places], [-1, 0, 1]).ravel()
            assert np.array_equal(layout.searchsorted(rows, side), offsets.searchsorted(rows, side))
