"""From outputs to rows of the data, and back."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipe as sp
from shardpipe.execution.ranks.simulate import on_rank
from shardpipe.plan.sharding import ShardSpec
from shardpipe.tools.audit import find
from shardpipe.tools.audit.origins import with_origins


def traced(pipe):
    return list(sp.Pipe(with_origins(pipe._node)))


def rows():
    return sp.arange(20).shuffle().map(lambda x: {"x": x})


@pytest.mark.parametrize(
    "before",
    [
        rows(),
        sp.mix({"a": rows(), "b": rows()}, {"a": 1, "b": 2}).header(10),
        rows() + rows(),
        rows().filter(lambda x: x % 2, "x"),
        rows().map(lambda x: 1 // (x % 5), "x").skip_errors(4),
    ],
    ids=["plain", "mix", "concat", "streamed", "skipping"],
)
def test_it_is_as_with_origin_before_the_batches(before):
    assert traced(before.batch(3)) == list(before.with_origin().batch(3))


def test_an_indexed_pipes_functions_see_no_origin():
    pipe = sp.arange(4).map(lambda x: x * 10).batch(2).map(sum)
    origin = {"source": ["arange"] * 2, "file": [""] * 2, "row": [2, 3]}
    assert traced(pipe)[1] == {"value": 50, "__origin__": origin}


@pytest.fixture
def packs(tmp_path):
    """Each token is its document's number."""
    for name, numbers in ("a", range(30)), ("b", range(30, 50)):
        ids = [[number] * (1 + number % 11) for number in numbers]
        pq.write_table(pa.table({"input_ids": ids}), tmp_path / f"{name}.parquet", 10)
    return sp.read_parquet(tmp_path).shuffle().pack(8).sharding_filter().batch(2).collate()


def documents(batch):
    pairs = zip(batch["input_ids"], batch["segment_ids"], strict=True)
    return [list(dict.fromkeys(ids[segments > 0].tolist())) for ids, segments in pairs]


def test_a_pack_names_all_its_documents(packs):
    for batch in traced(packs):
        origin = batch["__origin__"]
        assert documents(batch) == [
            [row + 30 * file.endswith("b.parquet") for file, row in zip(*pack, strict=True)]
            for pack in zip(origin["file"], origin["row"], strict=True)
        ]


def test_a_search_finds_every_step_that_has_the_row(packs):
    pipes = [sp.Pipe(on_rank(packs._node, ShardSpec(3, rank))) for rank in range(3)]
    plans, expected = [pipe._session.bound() for pipe in pipes], {}
    for rank, pipe in enumerate(pipes):
        pipe.set_epoch(2)
        for step, batch in enumerate(pipe):
            for number in {number for pack in documents(batch) for number in pack}:
                expected.setdefault(number, []).append((step, rank))
    for number in range(50):
        row = find.wanted(plans[0], number, None, None)
        assert find.search(plans, row, find.Span(2, 99, False), int) == sorted(expected[number])


def test_a_row_must_name_one_place():
    plan = sp.mix({"a": sp.arange(5), "b": sp.arange(6)}, {"a": 1, "b": 1})._node
    with pytest.raises(ValueError, match=r"0 \(a\), 1 \(b\)"):
        find.wanted(plan, 0, None, None)
    with pytest.raises(ValueError, match="no source is called 'c'"):
        find.wanted(plan, 0, "c", None)
    ((step, _),) = find.search([plan], find.wanted(plan, 5, "b", None), find.Span(0, 99, True), int)
    assert sp.Pipe(plan)[step] == 5


def test_a_search_refuses_a_stream_that_loses_its_rows_places():
    plan = sp.arange(9).map_batches(list, 3)._node
    with pytest.raises(ValueError, match="cannot be followed"):
        find.search_streams([plan], find.wanted(plan, 1, None, None), find.Span(0, 9, False), int)


def test_rows_that_are_kept_in_memory_keep_their_origins():
    pipe = sp.arange(6).shuffle().map(abs).in_memory_cache().cycle(3)
    assert len(list(pipe)) == 18
    assert all(row["value"] == row["__origin__"]["row"] for row in traced(pipe))


def test_each_row_of_a_streamed_bucket_has_its_own_origin():
    pipe = sp.arange(4).map(lambda n: {"b": n % 2}).filter(bool).batch(2, by="b")
    batches = sp.Pipe(with_origins(pipe._node))
    assert [[row["__origin__"]["row"] for row in own] for own in batches] == [[0, 2], [1, 3]]
