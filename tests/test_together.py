"""Features where they meet, against plain loops."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import default_collate

import shardpipe as sp
from shardpipe.stages.packing.pack import Pack

IMAGES = torch.arange(7 * 16.0).reshape(7, 4, 4) ** 2
DOCUMENTS = [{"input_ids": list(range(10 * n, 11 * n))} for n in (3, 1, 7, 2, 2, 5, 4)]


def alone(pipe):
    return pipe.sharding_filter(rank=0, world_size=1, uneven="pad")


@pytest.mark.parametrize(
    "stage",
    [
        lambda pipe: pipe.pack(8),
        lambda pipe: pipe.shuffle().pack(8, method="best_fit"),
        lambda pipe: pipe.batch_by_length(8, "input_ids"),
        lambda pipe: alone(pipe).pack(8).batch(2).collate(),
        lambda pipe: alone(pipe.filter(bool)),
    ],
)
def test_an_empty_file_gives_no_output(tmp_path, stage):
    empty = pa.table({"input_ids": pa.array([], pa.list_(pa.int32()))})
    with pq.ParquetWriter(tmp_path / "a.parquet", empty.schema):
        pass
    assert list(stage(sp.read_parquet(tmp_path / "a.parquet"))) == []


def test_kept_rows_keep_their_origin():
    pipe = sp.arange(5).in_memory_cache().with_origin()
    for _ in range(2):
        assert [row["__origin__"]["row"] for row in pipe] == list(range(5))


def test_streamed_batches_by_length_flag_each_row():
    batches = alone(sp.from_sequence(DOCUMENTS)).filter(bool).batch_by_length(8, "input_ids")
    assert [row["__pad__"] for batch in batches for row in batch] == [False] * 7
    for batch in batches.collate(ragged="pad"):
        assert batch["__pad__"].tolist() == [False] * len(batch["input_ids"])


@pytest.mark.parametrize("stored", [False, True])
def test_tiles_of_a_padded_shard(tmp_path, stored):
    np.save(tmp_path / "x.npy", IMAGES.numpy())
    source = sp.read_npy(x=tmp_path / "x.npy") if stored else sp.from_arrays(x=IMAGES)
    tiles = list(source.sharding_filter(rank=1, world_size=2, uneven="pad").tile((2, None)))
    assert [tile["__pad__"] for tile in tiles] == [False] * 6 + [True] * 2
    assert torch.equal(torch.cat([tile["x"] for tile in tiles[:6]]), IMAGES[1::2].flatten(0, 1))


@pytest.mark.parametrize(
    "collated",
    [
        lambda lists: lists.collate().filter(bool).in_memory_cache(),
        lambda lists: lists.collate().cache("stored", "key"),
        lambda lists: lists.collate().enumerate().map(lambda pair: pair[1]),
        lambda lists: lists.map(default_collate),
    ],
)
def test_samples_never_mix_in_a_batch(collated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    batches = collated(sp.from_arrays(x=IMAGES).batch(3))
    got = torch.cat([batch["x"] for batch in batches.broadcast_map(lambda x: x - x.max(), "x")])
    assert torch.equal(got, torch.stack([x - x.max() for x in IMAGES]))


def test_a_shape_stage_names_the_remedy_for_jagged_tensors():
    pipe = sp.from_sequence(DOCUMENTS).batch(3).collate(ragged="jagged")
    with pytest.raises(TypeError, match="jagged tensors; put it before batch"):
        list(pipe.broadcast_map(torch.neg, "input_ids"))


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_online_packs_after_skipped_rows_survive_resizes(method):
    def checked(row):
        if len(row["input_ids"]) == 2:
            raise ValueError("bad")
        return row

    tokens, states = [], None
    for ranks, steps in (2, 1), (3, 1), (1, None):
        pipes = [
            sp.from_sequence(DOCUMENTS * 4)
            .shuffle()
            .sharding_filter(rank=rank, world_size=ranks, uneven="allow")
            .map(checked)
            .skip_errors(8)
            .pack(8, method=method)
            for rank in range(ranks)
        ]
        for pipe in pipes:
            if states:
                pipe.load_state_dict(states)
            for pack in itertools.islice(pipe, steps):
                tokens += pack["input_ids"][pack["segment_ids"] > 0].tolist()
        states = [pipe.state_dict() for pipe in pipes]
    good = [row["input_ids"] for row in DOCUMENTS * 4 if len(row["input_ids"]) != 2]
    assert sorted(tokens) == sorted(itertools.chain(*good))


def test_a_tiny_cycled_pack_is_not_planned_far_ahead(monkeypatch):
    plans, plan = [], Pack.plan
    monkeypatch.setattr(Pack, "plan", lambda *args: plans.append(0) or plan(*args))
    next(iter(sp.from_sequence(DOCUMENTS).shuffle().pack(8).cycle()))
    assert 0 < len(plans) < 30
