"""Corpora in which every token is its own number, and jobs of several ranks in one process."""

import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardpipe as sp


def corpus(count, longest, first=1):
    """Documents of up to `longest` tokens. A document's id is its first token."""
    lengths = np.random.default_rng(count).integers(1, longest + 1, count)
    ends = (first + lengths.cumsum()).tolist()
    starts = [first, *ends]
    return [{"id": a, "input_ids": list(range(a, b))} for a, b in zip(starts, ends, strict=False)]


def tokens_of(documents):
    return [token for document in documents for token in document["input_ids"]]


def stored(documents, path=None, rows=16):
    """In memory, or in Parquet, whose shuffle has lanes."""
    if path is None:
        return sp.from_sequence(documents)
    if not path.exists():
        pq.write_table(pa.Table.from_pylist(documents), path, row_group_size=rows)
    return sp.read_parquet(path)


def real(packs):
    """The tokens of some packs, without the padding."""
    return [token for p in packs for token in p["input_ids"][p["segment_ids"] > 0].tolist()]


class Job:
    """`rows` split among ranks and batched. A step is its rows in the order that ranks share."""

    def __init__(self, rows, world_size, size, state=None, **options):
        ranks = (
            rows.sharding_filter(rank=rank, world_size=world_size, **options)
            for rank in range(world_size)
        )
        self.pipes = [rank.batch(global_size=size) for rank in ranks]
        for pipe in self.pipes if state else ():
            pipe.load_state_dict(state)
        self._steps = None

    def take(self, count=None):
        self._steps = self._steps or zip(*self.pipes, strict=True)
        return [
            [batch[i] for i in range(max(map(len, step))) for batch in step if i < len(batch)]
            for step in islice(self._steps, count)
        ]

    def rows(self, count=None):
        return [row for step in self.take(count) for row in step]

    def agreed(self, name, *args):
        first, *others = (getattr(pipe, name)(*args) for pipe in self.pipes)
        assert all(other == first for other in others)
        return first

    def advance(self, steps):
        for pipe in self.pipes:
            pipe.advance(steps)

    def state(self):
        return json.loads(json.dumps(self.agreed("state_dict")))
