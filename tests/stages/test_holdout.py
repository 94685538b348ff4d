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


@pytest.mark.parametrize("seed", [0, 1, None])
def test_the_ends_of_pipes_that_were_built_apart_are_refused(tmp_path, seed):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "rows.txt").write_text("row\n" * 50)
    rows = sp.read_text(tmp_path / "a")
    assert len(list((rows if seed is None else rows.shuffle(seed=seed)).header(10))) == 10
    with pytest.raises(ValueError, match=r"skip\(10\) and header\(10\) at .* random_split"):
        sp.read_text(tmp_path / "a").shuffle().map(str).skip(10)
    assert len(sp.read_text(tmp_path / "b").shuffle().skip(10)) == 40
    assert len(sp.read_text(tmp_path / "a").shuffle().skip(3)) == 47


def test_an_end_of_data_in_memory_counts_while_it_is_in_use():
    valid = sp.arange(77).shuffle().header(10).batch(2)
    with pytest.raises(ValueError, match="random_split"):
        sp.arange(77).shuffle().skip(10)
    del valid
    assert len(sp.arange(77).shuffle().skip(10)) == 67


def test_one_end_may_be_taken_again_and_again():
    rows = sp.arange(100).shuffle()
    assert list(rows.header(3)) == list(rows.header(5))[:3] == list(rows.skip(0))[:3]
