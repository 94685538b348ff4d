from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import default_collate

import shardpipe as sp

Point = namedtuple("Point", "x y")


@pytest.mark.parametrize(
    "row",
    [
        lambda i: i,
        lambda i: i / 3,
        lambda i: i > 1,
        lambda i: np.float32(i),
        lambda i: np.full((2, 3), i, np.uint8),
        lambda i: (torch.full((2,), i), [i, -i]),
        lambda i: Point(i, {"deep": i / 2}),
        lambda i: OrderedDict(a=i),
    ],
)
def test_python_rows_collate_as_torch(row):
    rows = [row(i) for i in range(5)]
    for source in sp.from_sequence(rows), sp.from_iterable(rows):
        batches = list(source.batch(3).collate())
        expected = [default_collate(rows[:3]), default_collate(rows[3:])]
        assert_close(batches, expected, rtol=0, atol=0)
        assert type(batches[0]) is type(expected[0])


def test_text_stays_in_lists():
    assert sp.from_sequence([("a", b"x"), ("b", b"y")]).batch(2).collate()[0] == [
        ["a", "b"],
        [b"x", b"y"],
    ]


def test_typed_columns_keep_their_dtype_past_other_stages():
    source = sp.from_arrays(x=torch.arange(40, dtype=torch.int16), y=torch.ones(40, 2).half())
    pipe = source.map(lambda x: x / 2, "x", "z").filter(lambda x: x > 3, "x").shuffle()
    for batch in pipe.batch(5).collate():
        assert [column.dtype for column in batch.values()] == [
            torch.int16,
            torch.half,
            torch.double,
        ]
        assert_close(batch["z"] * 2, batch["x"].double())


def test_a_batch_does_not_depend_on_its_neighbours():
    typed = sp.from_arrays(x=torch.arange(30, dtype=torch.int8), y=torch.zeros(30))
    plain = sp.from_sequence([{"x": i, "y": 0.0} for i in range(30, 60)])
    pipe = (typed + plain).shuffle().map(abs, "y").batch(2).collate()
    alone = [pipe[i] for i in range(len(pipe))]
    assert_close(list(pipe), alone)
    assert {batch["x"].dtype for batch in alone} == {torch.int8, torch.int64}


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"a": 1, "b": torch.zeros(3)}, r"column 'b' is ragged, with shapes \(2,\) and \(3,\)"),
        ({"a": None, "b": torch.zeros(2)}, "column 'a' has a None"),
        ({"a": 1, "b": torch.zeros(2), "c": 0}, r"rows with \['a', 'b', 'c'\]"),
    ],
)
def test_what_cannot_be_stacked_is_named(bad, words):
    rows = [{"a": 1, "b": torch.zeros(2)}] * 5 + [bad]
    outputs = iter(sp.from_sequence(rows).batch(2).collate())
    assert next(outputs)["a"].tolist() == next(outputs)["a"].tolist() == [1, 1]
    with pytest.raises(ValueError, match=words):
        next(outputs)


def test_an_int_among_floats_is_not_rounded():
    assert sp.from_sequence([2**40 + 1, 0.5]).batch(2).collate()[0].tolist() == [2**40 + 1, 0.5]


def test_a_function_of_ones_own():
    batches = sp.arange(4).batch(2)
    assert list(batches.collate(sum)) == list(batches.collate(collate_fn=sum)) == [1, 5]


def test_collate_needs_batches():
    with pytest.raises(TypeError, match=r"add batch\(\)"):
        list(sp.arange(4).collate())


def test_writing_to_a_batch_harms_nothing_else():
    data, weight = torch.ones(8, 2), torch.ones(2, requires_grad=True)
    *_, before, last = sp.from_arrays(data).batch(2).collate()
    loss = (before * weight).sum()
    last.zero_()
    loss.backward()
    assert weight.grad.tolist() == [2, 2] and data.all()
