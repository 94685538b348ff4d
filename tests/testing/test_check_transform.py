"""The conformance test passes the built-in transforms, and names the fault of a faulty one."""

import itertools
import random
import threading
import time

import numpy as np
import pytest
import torch

import shardpipe as sp
from shardpipe.testing import check_transform

SAMPLES = [torch.arange(8.0 * n).reshape(n, 8) + i for i, n in enumerate([2, 2, 3, 2, 3])]
VECTORS = list(torch.arange(24.0).reshape(6, 4))


@pytest.mark.parametrize(
    "build",
    [
        lambda pipe: pipe.rearrange("h (a b) -> a h b", a=2),
        lambda pipe: pipe.reindex_axis(sp.Layout((2, 4), (4, 1)), dim=1),
        lambda pipe: pipe.context_parallel(rank=1, world_size=2),
        lambda pipe: pipe.broadcast_map(lambda x, m: (x - m) / 3, ..., torch.arange(8.0)),
        lambda pipe: pipe.broadcast_map(lambda x: x.sum(1), ..., dims="h w -> w"),
    ],
)
def test_built_in_transforms_conform(build):
    pipe = build(sp.from_sequence(SAMPLES))
    check_transform(pipe._node, SAMPLES)
    torch.testing.assert_close(list(sp.from_sequence(SAMPLES).apply(pipe._node)), list(pipe))


def made_of(fn, **attributes):
    return type("Mine", (sp.Transform,), {"__call__": fn, **attributes})()


def test_good_transforms_pass_and_leave_the_generators_alone():
    state, weights = random.getstate(), torch.linspace(0, 1, 12).reshape(4, 3)
    check_transform(made_of(lambda self, x, seeds: x @ weights + self.uniform(seeds, 3)), VECTORS)

    def cut(self, texts, counts, seeds):
        ends = [np.random.default_rng(seed).integers(9) for seed in seeds]
        return [text[:end] for text, end in zip(texts, ends, strict=True)], counts + 1

    rows = [{"text": "abcdefgh" * n, "n": n, "other": object()} for n in range(5)]
    check_transform(made_of(cut), rows, input_col=["text", "n"])
    assert random.getstate() == state


def reuses(self, x, seeds):
    return torch.add(x, 1, out=self.buffer[: len(x)])


def races(self, x, seeds):
    self.x = x
    time.sleep(0.002)
    return self.x + 1


class Forgets(sp.Transform):
    scale = 1

    def __init__(self):
        self.scale = 2

    def __getstate__(self):
        return {}

    def __call__(self, x, seeds):
        return x * self.scale


def locked():
    transform = made_of(lambda self, x, seeds: x)
    transform.lock = threading.Lock()
    return transform


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (made_of(lambda self, x, seeds: x + torch.rand(1)), "global random generator"),
        (made_of(lambda self, x, seeds: x + 0 * random.random()), "global random generator"),
        (made_of(lambda self, x, seeds: x + 0 * np.random.rand()), "global random generator"),
        (made_of(lambda self, x, seeds: x + np.random.default_rng().random()), "second call"),
        (made_of(lambda self, x, seeds: x + next(self.n), n=itertools.count()), "second call"),
        (made_of(lambda self, x, seeds: x + self.uniform(seeds[:1], 4)), "another order"),
        (made_of(lambda self, x, seeds: x - x.mean(0)), "cut into other blocks"),
        (made_of(lambda self, x, seeds: x.add_(1)), "in place"),
        (made_of(lambda self, x, seeds: x[:5]), "5 rows for 6"),
        (made_of(lambda self, x, seeds: x.squeeze()), r"rows \[0\].*4 rows for 1"),
        (made_of(lambda self, x, seeds: x if x[:, 0] > 0 else -x), "fails on the rows"),
        (made_of(reuses, buffer=torch.empty(6, 4)), "returned earlier"),
        (made_of(races), "threads share it"),
        (locked(), "cannot be pickled"),
        (Forgets(), "after pickling"),
    ],
)
def test_a_faulty_transform_is_told_its_fault(transform, message):
    with pytest.raises(AssertionError, match=f"{type(transform).__name__} .*{message}"):
        check_transform(transform, VECTORS)
    assert VECTORS[0].tolist() == [0, 1, 2, 3]


def test_one_row_proves_nothing():
    with pytest.raises(ValueError, match="at least 2 rows"):
        check_transform(Forgets(), VECTORS[:1])
