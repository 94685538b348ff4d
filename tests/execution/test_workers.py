"""Pipes under real DataLoader workers."""

import copy
import itertools
import multiprocessing
import pickle
import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipe as sp
from jobs import parts
from jobs.parts import START_METHODS, loader

GROUPS = sp.SHARDING_PRIORITIES


def shuffled(n=100):
    return sp.arange(n).shuffle(seed=3)


def epochs(pipe, count):
    return [list(pipe) for _ in range(count)]


def streams():
    """Streamed pipes, each of the ids 0 to 149."""
    ids = sp.arange(150)
    return {
        "filter": sp.arange(300).shuffle().filter(lambda x: x < 150),
        "flatmap": sp.arange(50).flatmap(lambda x: range(3 * x, 3 * x + 3)).shuffle(buffer_size=8),
        "iterable": sp.from_iterable(range(150)).shuffle(buffer_size=20),
        "transform": ids.shuffle().transform(lambda rows: reversed(list(rows))),
        "splits itself": sp.from_iterable(parts.SplitsItself(150)),
        "shuffles itself": sp.from_iterable(parts.ShufflesItself(150)).map(lambda x: x),
        "batches": ids.filter(lambda x: True).batch(7).unbatch(),
        "concat": ids[:70].concat(sp.from_iterable(range(70, 150))),
        "header": sp.from_iterable(range(150)).cycle().header(150),
        "prefetch": sp.from_iterable(parts.ShufflesItself(150)).prefetch(threads=2),
    }


@pytest.mark.parametrize("method", START_METHODS)
def test_every_start_method_carries_lambdas_epochs_and_streams(method):
    tensor, factor = torch.arange(12), multiprocessing.get_context(method).Value("i", 2)
    doubled = sp.from_arrays(tensor).map(lambda x: factor.value * x)
    sharer = sp.from_arrays(tensor[6:]).map(lambda x: factor.value + x)
    order = shuffled()
    dataset = parts.Several(order=order, doubled=doubled, sharer=sharer, **streams())
    batches = loader(dataset, 2, method, persistent_workers=True)
    expected = epochs(shuffled(), 6)
    for epoch in 0, 1, 5:
        if epoch == 5:
            order.set_epoch(5)
        rows = parts.by_name(batches)
        assert rows.pop("order") == expected[epoch]
        assert rows.pop("doubled") == list(range(0, 24, 2))
        assert rows.pop("sharer") == list(range(8, 14))
        for name in streams():
            assert sorted(rows[name]) == list(range(150)), name


def test_workers_that_start_anew_without_fork_advance_the_epoch():
    batches = loader(shuffled(), 2, "forkserver")
    assert epochs(batches, 2) == epochs(shuffled(), 2)


def test_ranks_seeded_apart_still_split_one_order():
    seen = []
    for rank in range(2):
        torch.manual_seed(rank)
        seen.append(list(loader(sp.arange(12).shuffle().sharding_filter(rank=rank, world_size=2))))
    assert [len(ids) for ids in seen] == [6, 6]
    assert sorted(seen[0] + seen[1]) == list(range(12))


def by_worker(pipe, workers=2, **options):
    return parts.by_name(parts.drain(loader(pipe.map(parts.with_worker), workers, **options)))


def test_a_worker_filter_splits_what_the_rank_filter_left():
    seen = [
        by_worker(
            sp.arange(12)
            .sharding_filter(GROUPS.DISTRIBUTED, rank=rank, world_size=2)
            .sharding_filter(GROUPS.MULTIPROCESSING)
        )
        for rank in range(2)
    ]
    assert seen == [{0: [0, 4, 8], 1: [2, 6, 10]}, {0: [1, 5, 9], 1: [3, 7, 11]}]


def test_one_file_keeps_every_worker_busy_and_a_tiny_one_hangs_nobody(tmp_path):
    for n in 24, 3:
        (tmp_path / f"{n}.bin").write_bytes(bytes(range(n)))

    def rows(n, rank, **options):
        pipe = sp.read_tokens(tmp_path / f"{n}.bin", 1, "uint8").map(lambda r: int(r["input_ids"]))
        return by_worker(pipe.sharding_filter(rank=rank, world_size=4, **options), 3)

    for rank in range(4):
        assert rows(24, rank) == {k: [rank + 4 * k, rank + 4 * k + 12] for k in range(3)}
    assert [rows(3, rank, uneven="allow") for rank in (2, 3)] == [{0: [2]}, {}]
    with pytest.raises(ValueError, match='uneven="drop"'):
        rows(3, 3)


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_indexed_batches_do_not_depend_on_the_workers(workers):
    def build():
        rows = shuffled(53).concat(sp.arange(4)).sharding_filter(rank=1, world_size=2)
        return rows.random_map(lambda x, rng: x + int(rng.integers(1000))).batch(4)

    assert list(loader(build(), workers)) == list(build())


@pytest.mark.parametrize("persistent", [False, True])
def test_epochs_advance_by_themselves(persistent):
    expected, generator = epochs(shuffled(), 5), torch.Generator()
    assert len({tuple(order) for order in expected}) == 5
    pipe = shuffled()
    batches = loader(pipe, persistent_workers=persistent, generator=generator)
    for epoch in range(4):
        generator.manual_seed(0)  # the workers' own seeds then repeat
        count = 1 if epoch == 2 else 100
        assert list(itertools.islice(batches, count)) == expected[epoch][:count]
    assert list(pipe) == expected[4]


@pytest.mark.parametrize("persistent", [False, True])
def test_two_loaders_alive_at_once_keep_their_passes_apart(persistent):
    expected, pipe = epochs(shuffled(), 4), shuffled()
    loaders = [loader(pipe, k, persistent_workers=persistent) for k in (2, 3)]
    for epoch in 0, 2:
        begun = [itertools.chain([next(it)], it) for it in map(iter, loaders)]
        rows = list(zip(*begun, strict=True))
        assert rows == list(zip(expected[epoch], expected[epoch + 1], strict=True))


@pytest.mark.parametrize("persistent", [False, True])
def test_the_parent_steers_its_workers(persistent):
    expected, pipe, saver = epochs(shuffled(), 9), shuffled(), shuffled()
    batches = loader(pipe, persistent_workers=persistent)
    assert list(batches) == expected[0]
    for _ in range(2):
        pipe.set_epoch(4)
        assert list(batches) == expected[4]
    pipe.seek(33)
    assert epochs(batches, 2) == [expected[5][33:], expected[6]]
    saver.set_epoch(2)
    list(itertools.islice(saver, 41))
    pipe.load_state_dict(saver.state_dict())
    assert epochs(batches, 2) == [expected[2][41:], expected[3]]


def test_workers_go_on_from_a_stream_that_one_process_saved():
    def build():
        return shuffled().filter(lambda x: x % 3 > 0).shuffle(buffer_size=10).batch(4)

    saver, pipe = build(), build()
    rest = iter(saver)
    list(itertools.islice(rest, 5))
    pipe.load_state_dict(saver.state_dict())
    assert sorted(itertools.chain(*loader(pipe))) == sorted(itertools.chain(*rest))


def test_the_parent_of_workers_says_that_it_has_no_position():
    pipe = shuffled()
    next(iter(loader(pipe)))
    with pytest.raises(RuntimeError, match=r"no position.*StatefulDataLoader"):
        pipe.state_dict()
    next(iter(pipe))
    assert pipe.state_dict()["epoch"] == 1


def stateful(kind, workers, rank=0, **options):
    pipe = shuffled(38).sharding_filter(rank=rank, world_size=2, uneven="allow")
    if kind == "streamed":
        pipe = pipe.filter(lambda x: x % 5 > 0).shuffle(buffer_size=4)
    return StatefulDataLoader(pipe.batch(4), batch_size=None, num_workers=workers, **options)


@pytest.mark.parametrize("kind", ["indexed", "streamed"])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_stateful_loader_resumes_exactly(kind, workers, persistent):
    unbroken = stateful(kind, workers, persistent_workers=persistent)
    list(unbroken)
    batches, states = [], []
    for batch in unbroken:
        batches.append(batch)
        states.append(copy.deepcopy(unbroken.state_dict()))
    ended = copy.deepcopy(unbroken.state_dict())
    later = epochs(unbroken, 2)
    assert batches != later[0] != later[1]

    def resumed(state):
        fresh = stateful(kind, workers, persistent_workers=persistent)
        fresh.load_state_dict(state)
        return epochs(fresh, 2)

    for step in 1, 2, len(batches) - 1, len(batches):
        assert resumed(states[step - 1]) == [batches[step:], later[0]], step
    assert resumed(ended) == later


@pytest.mark.parametrize("workers", [0, 2])
def test_asking_a_stateful_loader_for_its_state_costs_no_epoch(workers):
    asked = stateful("indexed", workers)
    state = copy.deepcopy(asked.state_dict())
    fresh = stateful("indexed", workers)
    fresh.load_state_dict(state)
    assert epochs(asked, 2) == epochs(fresh, 2) == epochs(stateful("indexed", 0), 2)


@pytest.mark.parametrize("workers", [0, 2])
def test_one_ranks_indexed_state_serves_another_and_a_streamed_one_is_refused(workers):
    def moved(kind):
        saver, other = stateful(kind, workers), stateful(kind, workers, rank=1)
        next(iter(saver))
        other.load_state_dict(saver.state_dict())
        return list(other)

    assert moved("indexed") == list(stateful("indexed", 0, rank=1))[1:]
    with pytest.raises(ValueError, match="every rank's state"):
        moved("streamed")


def test_apply_sharding_in_worker_init_fn_is_not_split_again():
    def by_groups(worker):
        get_worker_info().dataset.apply_sharding(2, 1, GROUPS.DISTRIBUTED)
        get_worker_info().dataset.apply_sharding(2, worker, GROUPS.MULTIPROCESSING)

    def by_default(worker):
        get_worker_info().dataset.apply_sharding(4, 2 + worker)

    for init in by_groups, by_default:
        seen = by_worker(sp.arange(12).sharding_filter(), worker_init_fn=init)
        assert seen == {0: [2, 6, 10], 1: [3, 7, 11]}


def test_a_pipe_inside_one_row_is_not_split():
    inner = sp.arange(10)

    class Sums(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return sum(inner)

    assert list(loader(Sums())) == [45] * 4
    assert list(loader(sp.from_sequence(Sums()))) == [45] * 4
    assert list(loader(sp.arange(4).map(lambda _: sum(inner)).prefetch(threads=2))) == [45] * 4
    assert sorted(loader(sp.arange(3).flatmap(lambda _: inner))) == sorted([*range(10)] * 3)


def test_a_loader_inside_a_pipe_still_splits_its_own():
    assert list(sp.from_iterable(loader(sp.arange(6)))) == list(range(6))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("source", [shuffled, lambda: sp.from_iterable(range(100)).shuffle()])
def test_the_loader_may_do_the_batching(source, drop_last):
    options = {"drop_last": drop_last, "num_workers": 3, "persistent_workers": True}
    batches, expected = DataLoader(source(), 40, **options), source().batch(40, drop_last)
    assert len(batches) == len(expected)
    for _ in range(2):
        assert [batch.tolist() for batch in batches] == list(expected)


def test_a_stateful_loader_that_batches_resumes_with_its_batch_size_only():
    saver, same, other = (StatefulDataLoader(shuffled(), n, num_workers=2) for n in (8, 8, 5))
    rest = iter(saver)
    list(itertools.islice(rest, 3))
    for each in same, other:
        each.load_state_dict(copy.deepcopy(saver.state_dict()))
    assert torch.cat(list(same)).tolist() == torch.cat(list(rest)).tolist() == list(shuffled())[24:]
    with pytest.raises(ValueError, match="batch_size=8"):
        parts.drain(other)


def slow_start(worker):
    time.sleep(0.3)


def test_an_unused_iterator_costs_one_epoch_however_slow_its_workers_are():
    expected, pipe = epochs(shuffled(), 8), shuffled()
    unused = iter(loader(pipe, worker_init_fn=slow_start))
    assert list(loader(pipe)) == expected[1]
    unused = iter(loader(pipe, worker_init_fn=slow_start))
    pipe.set_epoch(7)
    assert list(unused) == expected[2]
    assert list(loader(pipe)) == expected[7]


def test_an_error_in_a_persistent_worker_keeps_its_type_and_place():
    pipe = sp.arange(8).map(lambda x: 1 // (x - 5))
    batches, seen = loader(pipe, persistent_workers=True), []
    for _ in range(2):
        with pytest.raises(ZeroDivisionError, match=r"test_workers.py:\d+, on row 5"):
            seen.extend(batches)
    batches._iterator._shutdown_workers()  # left to the collector, torch waits 5 s for each
    assert seen == [-1] * 10


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_a_copy_starts_where_its_original_would_and_goes_its_own_way(clone):
    expected = epochs(shuffled(), 3)
    pipe = shuffled().sharding_filter().map(lambda x: x)
    list(loader(pipe))
    other = clone(pipe.seek(10))
    assert epochs(loader(other), 2) == [expected[1][10:], expected[2]]
    other.apply_sharding(2, 0)
    assert list(pipe) == expected[1][10:]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ranks_started_with_a_pipe_do_not_share_its_epoch(method):
    expected, pipe = epochs(shuffled(), 4), shuffled()
    list(loader(pipe))
    context = multiprocessing.get_context(method)
    queue = context.Queue()
    ranks = [context.Process(target=parts.rank_epochs, args=(pipe, queue)) for _ in range(2)]
    for rank in ranks:
        rank.start()
    seen = [queue.get(timeout=100) for _ in ranks]
    for rank in ranks:
        rank.join()
    assert seen == [expected[1:]] * 2
    assert list(pipe) == expected[1]
