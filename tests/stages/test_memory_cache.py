"""`in_memory_cache`."""

import itertools
import pickle

import pytest
import torch

import shardpipe as sp
from reference import assert_resumes
from shardpipe.stages import memory_cache as keep

both = pytest.mark.parametrize(
    "rows", [sp.arange, lambda n: sp.arange(n).filter(lambda x: True)], ids=["indexed", "streamed"]
)


@both
def test_later_epochs_repeat_the_first_without_running_it(rows):
    calls = []
    pipe = rows(300).shuffle().map(lambda x: calls.append(x) or x).in_memory_cache()
    list(itertools.islice(pipe, 50))
    assert list(pipe) == list(pipe) == list(rows(300).shuffle())
    assert sorted(calls) == list(range(300))


@both
def test_what_follows_is_new_in_each_epoch(rows):
    pipe = rows(50).in_memory_cache().random_map(lambda x, rng: (x, rng.random())).shuffle()
    first, second = list(pipe), list(pipe)
    assert sorted(x for x, _ in first) == sorted(x for x, _ in second) == list(range(50))
    assert not {*first} & {*second}


def test_it_stays_indexed():
    pipe, plain = (
        p.shuffle().batch(7) for p in (sp.arange(5000).in_memory_cache(), sp.arange(5000))
    )
    assert pipe[3] == plain[3]
    for _ in range(2):
        assert list(pipe) == list(plain)


def test_rows_are_found_in_blocks_that_are_too_large_to_merge(monkeypatch):
    monkeypatch.setattr(keep, "_MERGED_BYTES", 2**10)
    pipe, plain = (
        p.shuffle().map(int) for p in (sp.arange(5000).in_memory_cache(), sp.arange(5000))
    )
    for _ in range(2):
        assert list(pipe) == list(plain)


@both
def test_rows_beyond_the_size_are_made_again_alike(rows):
    calls = []

    def heavy(x, rng):
        calls.append(x)
        return rng.bytes(2**16)

    pipe = rows(64).random_map(heavy).in_memory_cache(2)
    assert list(pipe) == list(pipe)
    assert 64 + 32 <= len(calls) < 128


@both
def test_changing_a_row_changes_no_epoch(rows):
    pipe = rows(3).map(lambda x: {"t": torch.zeros(2), "l": [[x]], "s": {x}}).in_memory_cache()
    for _ in range(3):
        for x, row in enumerate(pipe):
            assert (row["t"].tolist(), row["l"], row["s"]) == ([0, 0], [[x]], {x})
            row["t"] += 1
            row["l"][0].clear()
            row["s"].clear()


@both
@pytest.mark.parametrize("size", [None, 0])
def test_it_resumes(rows, size):
    assert_resumes(lambda: rows(9).shuffle().map(str).in_memory_cache(size).shuffle().batch(2))


@both
def test_each_rank_keeps_its_own(rows):
    pipe = rows(6).sharding_filter().in_memory_cache()
    for rank in 0, 1:
        pipe.apply_sharding(2, rank)
        assert list(pipe) == list(range(rank, 6, 2))


@both
def test_unlike_rows_keep_their_order(rows):
    kinds = [str, float, lambda x: b"%d" % x, lambda x: None, lambda x: [x, str(x), b"", {x}]]
    pipe = rows(200).map(lambda x: kinds[x * x % 7 % 5](x))
    kept, plain = (p.batch(7).unbatch() for p in (pipe.in_memory_cache(), pipe))
    assert list(kept) == list(kept) == list(plain)


def test_an_iterator_serves_many_epochs():
    pipe = sp.from_iterable(iter(range(5))).in_memory_cache().cycle(2)
    assert list(pipe) == list(pipe) == [*range(5)] * 2


def test_errors_and_skipped_rows():
    pipe = sp.arange(6).map(lambda x: 6 // (x - 3)).in_memory_cache()
    for _ in range(2):
        assert list(pipe.skip_errors(1)) == [-2, -3, -6, 6, 3]
        with pytest.raises(ZeroDivisionError, match="row 3"):
            list(pipe)


def test_other_processes_get_the_same_rows():
    pipe = sp.arange(50_000).map(str).in_memory_cache()
    rows = list(pipe)
    assert len(pickle.dumps(pipe)) < 10_000
    assert list(pipe.prefetch(processes=1)) == rows


def test_bad_arguments():
    with pytest.raises(ValueError, match="a pipe that ends"):
        sp.arange(3).cycle().in_memory_cache()
    with pytest.raises(ValueError, match="at least 0"):
        sp.arange(3).in_memory_cache(-1)
