import pytest

import shardpipe as sp

SPLITS = [
    lambda rows: (rows.skip(10), rows.header(10)),
    lambda rows: (rows.header(10), rows.skip(10)),
    lambda rows: (rows[:-10], rows[-10:]),
]


@pytest.mark.parametrize("split", SPLITS)
def test_both_ends_of_a_reshuffled_pipe_are_refused(split):
    with pytest.raises(ValueError, match=r"test_holdout.py:\d+ split .* random_split"):
        split(sp.arange(100).shuffle().map(str))


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    "make",
    [
        lambda: sp.arange(100),
        lambda: sp.arange(100).shuffle().in_memory_cache(),
        lambda: sp.arange(100).random_split({"all": 1})[0],
    ],
)
def test_both_ends_of_a_fixed_order_stay_apart(make, split):
    one, other = ({row for _ in range(3) for row in side} for side in split(make()))
    assert sorted(map(len, (one, other))) == [10, 90]


def test_one_end_may_be_taken_again_and_again():
    rows = sp.arange(100).shuffle()
    assert list(rows.header(3)) == list(rows.header(5))[:3] == list(rows.skip(0))[:3]
