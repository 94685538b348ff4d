import gc
import random
import weakref

import pytest

import shardpipe as sp
from reference import assert_resumes


def halve(row):
    if row == 7:
        raise KeyError("halve")
    return row // 2


def is_odd(row):
    if row == 5:
        raise ZeroDivisionError("is_odd")
    return row % 2


def streamed(count):
    return sp.from_iterable(range(count))


@pytest.mark.parametrize("source", [sp.arange, streamed])
@pytest.mark.parametrize("after", [lambda p: p, lambda p: p.prefetch(processes=1)])
def test_a_map_and_the_filter_after_it_each_answer_for_their_own_errors(source, after):
    for pipe, error, stage, before in [
        (source(20).map(halve).filter(is_odd), KeyError, r"map\(halve\).* 7\b", [1, 1, 3]),
        (source(20).map(abs).filter(is_odd), ZeroDivisionError, r"filter\(is_odd\).* 5\b", [1, 3]),
    ]:
        rows = []
        with pytest.raises(error, match=stage):
            rows.extend(after(pipe))
        assert rows == before


@pytest.mark.parametrize("source", [sp.arange, streamed])
def test_skipped_and_dropped_rows_keep_the_others_in_their_places(source):
    def make():
        return source(16).map(halve).filter(is_odd).skip_errors(3).batch(2)

    assert assert_resumes(make)[0] == [[1, 1], [3, 7], [7]]


def test_a_profile_times_a_map_apart_from_its_filter():
    stages = sp.arange(1000).map(abs).filter(bool).profile(None).stages
    assert [own.outputs for own in stages if own.stage == "map(abs)"] == [1000]


def test_large_rows_stay_few_after_a_stretch_in_which_none_is_kept():
    made = []

    def large(row):
        made.append(row)
        return row, bytes(2**20)

    next(iter(sp.arange(10**5).map(large).filter(lambda pair: pair[0] >= 5000)))
    assert len(made) < 5010


def test_a_place_to_resume_from_holds_no_row():
    class Row:
        pass

    pipe = sp.arange(10).map(lambda _: Row()).filter(bool).batch(3)
    rows = [weakref.ref(row) for batch in pipe for row in batch]
    gc.collect()
    assert len(rows) == 10 and not any(row() for row in rows)


def test_a_forked_map_answers_for_its_own_draws():
    first, _ = sp.arange(9).map(lambda _: random.random()).filter(bool).fork(2)
    with pytest.raises(RuntimeError, match=r"(?s)draws random numbers.*in map\("):
        list(first)
