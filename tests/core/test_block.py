import random

import numpy as np
import torch

from shardpipe.core.block import Dense, Mixed, Objects, join


def random_block(rng, rows):
    kinds = [Objects, lambda r: Dense(torch.tensor(r)), lambda r: Dense(torch.tensor(r).bfloat16())]
    if rng.random() < 0.5:
        return rng.choice(kinds)(rows)
    which = np.array([rng.randrange(3) for _ in rows])
    parts = [
        rng.choice(kinds)([r for r, w in zip(rows, which, strict=True) if w == i]) for i in range(3)
    ]
    return Mixed(parts, which)


def test_joining_cutting_and_taking_keep_the_rows_in_order():
    for seed in range(300):
        rng = random.Random(seed)
        block = join([random_block(rng, list(range(i, i + 5))) for i in range(0, 20, 5)])
        assert block.rows() == list(range(20))
        index = [rng.randrange(20) for _ in range(9)]
        assert block.take(np.array(index)).cut(2, 7).rows() == index[2:7]


def test_a_column_of_ints_loops_as_its_rows_wherever_it_lies():
    for offset in 0, 1:
        tensor = torch.frombuffer(bytearray(65), dtype=torch.int64, count=8, offset=offset)
        assert list(Dense(tensor.copy_(torch.arange(8))[::2]).lazily()) == [0, 2, 4, 6]
