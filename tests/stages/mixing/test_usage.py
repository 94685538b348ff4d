"""`consumed()` counts the tokens that were delivered, whatever picked their rows."""

from itertools import islice

import pytest

import shardpipe as sp

ORDERS = {
    "sample": lambda rows: rows.sample([1] * 40, 40),
    "header": lambda rows: rows.shuffle().header(8),
    "in memory": lambda rows: rows.in_memory_cache().shuffle(),
    "shuffle in memory": lambda rows: rows.shuffle().in_memory_cache().header(8),
}


def documents():
    return sp.from_sequence([{"input_ids": [1] * (1 + n * n % 37)} for n in range(40)])


def tokens(pipe):
    return sum(own["tokens"] for own in pipe.consumed().values())


@pytest.mark.parametrize("order", ORDERS)
def test_tokens_add_up_over_epochs(order):
    pipe, total = ORDERS[order](documents()), 0
    for _ in range(3):
        for row in pipe:
            total += len(row["input_ids"])
            assert tokens(pipe) == total
    resumed = ORDERS[order](documents())
    resumed.load_state_dict(pipe.state_dict())
    assert tokens(resumed) == total


@pytest.mark.parametrize("order", ORDERS)
def test_tokens_add_up_over_a_mixs_rounds(order):
    pipe = sp.mix([ORDERS[order](documents()), documents()], [3, 1])
    total = sum(len(row["input_ids"]) for row in islice(pipe, 900))
    assert tokens(pipe) == total


def test_a_cut_of_a_mix_is_counted_by_source():
    mixed = sp.mix({"a": documents(), "b": documents()}, {"a": 3, "b": 1})
    cut = mixed.skip(8).header(90).sharding_filter().batch(4)
    assert cut.seek(10).consumed() == mixed.seek(48).consumed()
    assert list(mixed.header(90).shuffle().consumed()) == ["mix"]
