"""`check` passes sound plans, tells what they leave out, and fails the unsound."""

import itertools
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shardpipe as sp
from shardpipe.core.node import Traits, stage
from shardpipe.core.protocols import Indexed, Request
from shardpipe.formats.streamed.shares import Share
from shardpipe.plan.split import Shard, WorkerShard
from shardpipe.tools.audit import counts
from shardpipe.tools.audit.check import Check


def checked(pipe, ranks=3, workers=2, steps=None):
    job = Check(ranks, workers, 1, steps)
    for rank in range(ranks):
        if not job.add((pipe(rank) if callable(pipe) else pipe)._node, int):
            break
    return job.report()


def tallies(report):
    names = "delivered", "missing", "repeated", "left_out", "reused"
    return [tuple(source[name] for name in names) for source in report["sources"]]


def rows(n=100):
    return sp.arange(n).shuffle()


def split(pipe, **options):
    return pipe.sharding_filter(**options).batch(4)


@stage
class Stutter(Indexed):
    """Gives row 4 in the place of row 5."""

    traits = Traits("select")

    def locate(self, at):
        return [Request(at.moved(at.positions - (at.positions == 5).long()))]


def stuttering(pipe):
    return sp.Pipe(Stutter((pipe._node,)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("pipe", "expected"),
    [
        (split(rows()), [(100, 0, 0, 0, 0)]),
        (split(rows(), contiguous=True), [(100, 0, 0, 0, 0)]),
        (split(rows(), uneven="pad"), [(100, 0, 0, 0, 0)]),
        (split(rows(), uneven="drop"), [(99, 0, 0, 1, 0)]),
        (rows().sharding_filter().batch(4, drop_last=True), [(96, 0, 0, 4, 0)]),
        (split(rows().header(30)), [(30, 0, 0, 70, 0)]),
        (split(rows()).header(2), [(24, 0, 0, 76, 0)]),
        (split(rows().random_split({0: 3, 1: 1})[0]), [(75, 0, 0, 25, 0)]),
        (split(rows().cycle(3)), [(100, 0, 0, 0, 0)]),
        (split(rows(10).reindex([0, 0, 1] * 4)), [(2, 0, 0, 8, 10)]),
        (split(rows(20) + rows(30)), [(20, 0, 0, 0, 0), (30, 0, 0, 0, 0)]),
        (split(rows(20).zip(rows(30))), [(20, 0, 0, 0, 0), (20, 0, 0, 10, 0)]),
        (split(rows(20).mux(rows(30))), [(20, 0, 0, 0, 0), (20, 0, 0, 10, 0)]),
        (split(rows().enumerate()), [(100, 0, 0, 0, 0)]),
        (split(sp.arange(50).window(5).shuffle()), [(46, 0, 0, 0, 0)]),
        (rows().unsharded(), [(100, 0, 0, 0, 0)]),
        (rows(99).sharding_filter(2).sharding_filter(3).batch(4), [(99, 0, 0, 0, 0)]),
        (rows().sharding_filter(uneven="allow").filter(bool), [(100, 0, 0, 0, 0)]),
        (split(rows().filter(bool), uneven="allow"), [(100, 0, 0, 0, 0), (99, 0, 0, 0, 0)]),
        (split(sp.from_iterable(range(20)), uneven="drop"), [(18, 0, 0, 2, 0)]),
    ],
    ids=lambda value: repr(value)[:90] if isinstance(value, sp.Pipe) else "",
)
def test_a_sound_plan_passes(pipe, expected, workers):
    report = checked(pipe, workers=workers)
    assert (report["faults"], tallies(report)) == ([], expected)
    assert all(bool(s["because"]) == bool(s["left_out"]) for s in report["sources"])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("pipe", "expected"),
    [
        (split(stuttering(sp.arange(100)).shuffle()), (99, 1, 1, 0, 0)),
        (split(stuttering(rows(1000)).header(12)), (11, 1, 1, 988, 0)),
        (split(stuttering(rows()).cycle(2)), (99, 1, 1, 0, 0)),
        (stuttering(rows()).sharding_filter().batch(4, drop_last=True), (95, 1, 1, 4, 0)),
    ],
    ids=["plain", "header", "cycle", "drop_last"],
)
def test_one_wrong_row_is_a_fault_whatever_else_is_left_out(pipe, expected, sparse, monkeypatch):
    if sparse:
        monkeypatch.setattr(counts, "_SPARSE_FROM", 0)
    report = checked(pipe)
    assert not report["ok"] and tallies(report) == [expected]


def test_a_fault_names_a_row():
    assert checked(split(stuttering(sp.arange(12))), workers=0)["faults"] == [
        "1 rows of arange are missing, such as row 5",
        "1 rows of arange are repeated, such as row 4",
    ]


@pytest.mark.parametrize("kind", [Shard, WorkerShard])
def test_a_split_that_overlaps_is_found(kind, monkeypatch):
    monkeypatch.setattr(kind, "locate", lambda self, at: [Request(at)])
    ((_, missing, repeated, _, _),) = tallies(checked(split(rows(96))))
    assert missing == repeated == (64 if kind is Shard else 48)


def test_counts_agree_with_running_the_ranks():
    def pipe(rank):
        return split(sp.arange(90).shuffle(seed=rank), rank=rank, world_size=3)

    for each in (pipes := [pipe(rank) for rank in range(3)]):
        each.set_epoch(1)
    distinct = len({row for each in pipes for batch in each for row in batch})
    report = checked(pipe)
    assert tallies(report) == [(distinct, 90 - distinct, 90 - distinct, 0, 0)]
    assert report["steps"] == list(map(len, pipes))


@pytest.mark.parametrize(
    ("pipe", "words"),
    [
        (rows(), "add sharding_filter()"),
        (rows().sharding_filter(), "from 33 to 34 steps"),
        (rows().sharding_filter().batch(global_size=8), "does not divide"),
        (rows().sharding_filter(uneven="drop").filter(bool), "process group"),
        (split(rows()).to("cpu"), "DataLoader's worker"),
        (lambda rank: split(rows(100 + 12 * rank)), "hangs a job"),
        (
            lambda rank: split(sp.from_iterable([0, 1, rank]), uneven="allow"),
            "item 2 of from_iterable",
        ),
        (split(rows().filter(lambda _: random.random() < 0.5), uneven="allow"), "the stream from"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_faults(pipe, words):
    random.seed(0)
    assert words in " ".join(checked(pipe)["faults"])


def test_an_evened_stream_takes_the_steps_that_the_ranks_would_agree_on():
    for uneven, steps in ("drop", 2), ("pad", 4):
        pipe = sp.arange(8).sharding_filter(uneven=uneven).filter(lambda x: x < 4 or x % 2)
        assert checked(pipe, ranks=2, workers=0)["steps"] == [steps] * 2


def test_an_indexed_plan_reads_no_row_and_counts_its_mixture_and_padding():
    class Untouchable:
        def __len__(self):
            return 1000

        def __getitem__(self, row):
            raise AssertionError

    blend = sp.mix({"a": sp.from_sequence(Untouchable()).shuffle(), "b": rows()}, {"a": 3, "b": 1})
    report = checked(split(blend), steps=50)
    assert report["ok"] and report["steps"] == [50] * 3
    assert [(part["source"], part["rows"]) for part in report["mixture"]] == [
        ("a", 450),
        ("b", 150),
    ]
    assert tallies(report) == [(450, 0, 0, 550, 0), (100, 0, 0, 0, 0)]
    assert checked(split(rows(), uneven="pad"))["padded_rows"] == 8


def test_an_endless_stream_is_checked_for_a_while():
    report = checked(lambda _: split(sp.from_iterable(itertools.count()), uneven="drop"), steps=5)
    assert report["ok"] and report["steps"] == [5] * 3


@pytest.fixture
def documents(tmp_path):
    ids = [torch.arange(number % 23).tolist() for number in range(460)]
    pq.write_table(pa.table({"input_ids": ids}), tmp_path / "a.parquet", row_group_size=23)
    return sp.read_parquet(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({}, 440),
        ({"method": "best_fit", "overflow": "split"}, 440),
        ({"method": "best_fit", "overflow": "drop"}, 320),
    ],
)
def test_packs_hold_each_document_once(documents, options, least):
    packs = documents.shuffle().pack(16, **options)
    report = checked(split(packs))
    assert report["ok"] and least <= report["sources"][0]["delivered"] <= least + 20
    assert "of padding" in report["notes"][0]
    assert not checked(split(stuttering(packs)))["ok"]


def test_the_read_factor_is_counted(documents):
    def factor(pipe):
        return checked(pipe, ranks=4)["sources"][0]["read_factor"]

    assert factor(split(documents)) == 4
    assert factor(split(documents, contiguous=True)) == 1


@pytest.mark.parametrize("files", [2, 7])  # fewer than the ranks, and more
def test_a_stream_of_files_is_counted_in_rows(tmp_path, files, monkeypatch):
    for number in range(files):
        (tmp_path / f"{number}.txt").write_text("row\n" * 10)
    stream = sp.read_text(tmp_path, index=False).shuffle(buffer_size=4)
    pipe = split(stream, uneven="allow")
    for sound in pipe, stream.unsharded(), split(stream.cycle(2), uneven="allow"):
        assert (report := checked(sound))["ok"]
        assert tallies(report) == [(10 * files, 0, 0, 0, 0)]
    assert checked(pipe, steps=1)["ok"]

    divide = Share.split
    monkeypatch.setattr(Share, "split", lambda own, part: divide(own, part._replace(id=0)))
    ((delivered, missing, repeated, _, _),) = tallies(checked(pipe))
    assert (missing, repeated) == (10 * files - delivered, 2 * delivered)
    assert missing


def test_what_caps_buckets_and_an_eos_leave_out_is_no_fault():
    def counted(pipe):
        report = checked(pipe.sharding_filter(uneven="allow"))
        assert report["ok"]
        return tallies(report)

    capped = sp.mix([rows(), rows(), rows()], [1, 1, 0], max_epochs={0: 0.3, 1: 1.5})
    assert counted(capped) == [(30, 0, 0, 70, 0), (100, 0, 0, 0, 0), (0, 0, 0, 100, 0)]
    documents = sp.from_sequence([{"input_ids": [1] * n, "odd": n % 2} for n in range(1, 11)])
    assert counted(documents.batch(3, True, by="odd")) == [(6, 0, 0, 4, 0)]
    packs = documents.pack(8, method="best_fit", overflow="drop", eos=2)
    assert counted(packs) == [(7, 0, 0, 3, 0)]
