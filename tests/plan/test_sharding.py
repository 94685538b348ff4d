import itertools

import pytest
import torch
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES as TORCH_GROUPS

import shardpipe as sp
from reference import assert_resumes, saved

DEFAULT, DISTRIBUTED, MULTIPROCESSING = sp.SHARDING_PRIORITIES


def ids(n):
    return sp.from_arrays(id=torch.arange(n))


def on_ranks(pipe, world_size, **options):
    return [
        pipe.sharding_filter(rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


@pytest.mark.parametrize("source", [sp.from_sequence, sp.from_iterable])
@pytest.mark.parametrize("only", [None, *TORCH_GROUPS])
def test_by_hand_as_torch(source, only):
    default, ranks, workers = TORCH_GROUPS
    settings = [[(3, i, default)] for i in range(3)]
    for r, k in itertools.product(range(2), range(3)):
        settings += [[(2, r, ranks), (3, k, workers)], [(3, k, workers), (2, r, ranks)]]
    for calls in settings:
        ours = source(range(20)).sharding_filter(only)
        theirs = IterableWrapper(range(20)).sharding_filter(only)
        derived = ours.map(lambda x: x)
        for call in calls:
            ours.apply_sharding(*call)
            theirs.apply_sharding(*call)
        assert list(ours) == list(derived) == list(theirs)
        assert len(ours) == len(theirs)


@pytest.mark.parametrize("groups", [(DEFAULT, DISTRIBUTED), (MULTIPROCESSING, DEFAULT)])
def test_default_mixes_with_no_other_group(groups):
    pipe = sp.arange(4).sharding_filter()
    pipe.apply_sharding(2, 0, groups[0])
    with pytest.raises(RuntimeError, match="DEFAULT"):
        pipe.apply_sharding(2, 0, groups[1])


@pytest.mark.parametrize("args", [(2, 2), (2, -1), (0, 0), (2, 0, 7)])
def test_bad_shards_by_hand(args):
    with pytest.raises(ValueError):
        sp.arange(4).sharding_filter().apply_sharding(*args)


def test_a_group_set_by_hand_is_not_found_again(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    pipe = sp.arange(6).sharding_filter()
    assert list(pipe) == [1, 3, 5]
    pipe.apply_sharding(3, 0, DISTRIBUTED)
    assert list(pipe) == [0, 3]


def test_every_path_needs_a_rank_filter(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    split, whole = sp.arange(4).sharding_filter(), sp.arange(2)
    for pipe in whole, split.concat(whole), whole.sharding_filter(MULTIPROCESSING):
        with pytest.raises(RuntimeError, match=r"sharding_filter\(\).*unsharded\(\)"):
            next(iter(pipe))
    assert list(split.concat(whole.unsharded())) == [1, 3, 0, 1]


def test_one_group_twice_is_refused():
    with pytest.raises(ValueError, match="already split"):
        sp.arange(4).sharding_filter().map(str).sharding_filter(DISTRIBUTED)


def test_skipped_rows_are_never_read():
    read = []
    pipe = sp.arange(12).map(read.append).shuffle().sharding_filter(rank=0, world_size=4)
    assert len(list(pipe)) == len(read) == 3


def test_batch_evens_the_steps():
    ranks = on_ranks(sp.arange(13), 2)
    assert [list(pipe.batch(3)) for pipe in ranks] == [
        [[0, 2, 4], [6, 8, 10], [12]],
        [[1, 3, 5], [7, 9], [11]],
    ]
    assert [len(list(pipe.batch(3, drop_last=True))) for pipe in ranks] == [2, 2]


@pytest.mark.parametrize(
    "finish",
    [
        lambda pipe: pipe,
        lambda pipe: pipe.batch(1),
        lambda pipe: pipe.filter(bool).batch(2),
        lambda pipe: pipe.skip(6).batch(2),
    ],
)
def test_a_tail_that_cannot_be_evened_is_refused_on_every_rank(finish):
    for pipe in map(finish, on_ranks(sp.arange(13), 2)):
        outputs = iter(pipe)
        with pytest.raises(ValueError, match=r'uneven="drop".*"pad".*"allow"'):
            next(outputs)
        assert pipe.state_dict()["epoch"] == 0


def test_an_endless_stream_needs_no_policy():
    pipe = sp.arange(5).cycle().sharding_filter(rank=1, world_size=2).filter(bool).header(4)
    assert list(pipe) == [1, 3, 2, 4]


@pytest.mark.parametrize(
    ("n", "size", "steps", "padded"), [(13, 3, 3, 5), (21, 1, 11, 1), (1, 4, 1, 7)]
)
def test_padding_fills_batches_and_is_flagged(n, size, steps, padded):
    ranks = [
        pipe.map(lambda row: {"x": row["id"]}).batch(size).collate()
        for pipe in on_ranks(ids(n).shuffle(), 2, uneven="pad")
    ]
    batches = [list(pipe) for pipe in ranks]
    assert [len(own) for own in batches] == [steps, steps]
    x, pad = (torch.stack([b[k] for own in batches for b in own]) for k in ("x", "__pad__"))
    assert pad.dtype == torch.bool and int(pad.sum()) == padded
    assert sorted(x[~pad].tolist()) == list(range(n))


def test_padded_and_contiguous_shards_resume():
    for options in {"uneven": "pad"}, {"contiguous": True}:
        assert_resumes(lambda: on_ranks(ids(13).shuffle(), 3, **options)[2].batch(2))  # noqa: B023


def test_padding_after_a_resize():
    first = on_ranks(ids(13), 2, uneven="pad")[0].batch(2)
    next(iter(first))
    rest = [pipe.batch(2) for pipe in on_ranks(ids(13), 4, uneven="pad")]
    for pipe in rest:
        pipe.load_state_dict(saved(first))
    rows = [row for pipe in rest for batch in pipe for row in batch]
    assert len(rows) == 16
    assert sorted(row["id"] for row in rows if not row["__pad__"]) == list(range(4, 13))


def test_padding_needs_a_place_for_its_flag():
    with pytest.raises(TypeError, match="must be dicts"):
        list(on_ranks(sp.arange(3), 2, uneven="pad")[0])


def test_contiguous_shards():
    ranks = on_ranks(sp.arange(8), 3, contiguous=True, uneven="allow")
    assert [list(pipe) for pipe in ranks] == [[0, 1, 2], [3, 4, 5], [6, 7]]


def test_global_size_is_divided_among_the_ranks():
    assert on_ranks(sp.arange(12), 3)[1].batch(global_size=6)[0] == [1, 4]
    assert on_ranks(sp.arange(12).batch(global_size=6), 3)[1][0] == [2, 3]
    with pytest.raises(ValueError, match="such as 6"):
        list(on_ranks(sp.arange(12), 3)[1].batch(global_size=4))
