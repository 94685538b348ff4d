import os

from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.state import epochs as ledger


def test_the_shared_file_does_not_grow_with_later_pipes():
    assert list(DataLoader(sp.arange(2), None, num_workers=1)) == [0, 1]
    before = os.fstat(ledger._process.file).st_size
    assert sum(len(list(sp.arange(1))) for _ in range(200)) == 200
    assert os.fstat(ledger._process.file).st_size == before
