"""Pipes whose states, orders and cache folders release 0.1.0 made, and later ones must keep."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipe as sp


def plain(value):
    """As it comes back from JSON."""
    return json.loads(json.dumps(value, default=lambda each: each.tolist()))


def documents(count=300):
    return [{"id": i, "input_ids": [i % 250 + 1] * (i * 7 % 11 + 1)} for i in range(count)]


def ids(batch):
    return [row["id"] for row in batch]


def tokens(n):
    return {"input_ids": [n + 1] * 3}


def packs(pipe, **options):
    return pipe.pack(8, **options).map(lambda row: row["input_ids"])


def kept(n):
    return n % 3 > 0


def shard(pipe, rank=1, world_size=2):
    return pipe.sharding_filter(rank=rank, world_size=world_size, uneven="allow")


def streams(rank=1, world_size=2):
    """Streams after the rank split, with a stage that 0.1.0 could not resize."""

    def rows(count=400):
        return shard(sp.arange(count).shuffle(), rank, world_size)

    return {
        "mix, pack": packs(
            sp.mix([rows().filter(kept), rows(90).filter(kept)], [1, 1]).map(tokens)
        ),
        "stream and shard": sp.mix([rows().filter(kept), rows(90)], [1, 1]),
        "cycle, pack": packs(rows().cycle().map(tokens)),
        "shuffle, filter": rows().shuffle().filter(kept),
        "cycle, shuffle": rows().filter(kept).cycle().shuffle(buffer_size=6),
    }


def orders(folder):
    # `documents()` in row groups of 20. States hold the file's size, which varies with pyarrow.
    shutil.copy(Path(__file__).parent / "state" / "documents.parquet", folder / "a.parquet")
    table, grid = sp.read_parquet(folder / "a.parquet"), np.arange(960).reshape(60, 4, 4)
    listed = sp.from_sequence(documents())
    return {
        "lanes": shard(table.shuffle(seed=1, lanes=4)).batch(3).map(ids),
        "block split": shard(table.random_split({"a": 1, "b": 2})[1]).batch(3).map(ids),
        "pack": shard(packs(table.shuffle(seed=2))),
        "pack in memory": shard(packs(listed.shuffle(seed=2))),
        "best fit": shard(packs(table.shuffle(), method="best_fit", overflow="split")),
        "streamed pack": packs(shard(listed).filter(bool)),
        "length batch": shard(listed.shuffle().batch_by_length(24, "input_ids")).map(ids),
        "streamed length batch": shard(listed).batch_by_length(24, "input_ids").map(ids),
        "tile": shard(sp.from_arrays(x=grid).tile((2, 2), input_col="x").shuffle()),
        "window": shard(sp.from_arrays(np.arange(99)).window(3, 2).shuffle()).batch(2),
        "workers": StatefulDataLoader(sp.arange(99).shuffle().batch(2), None, num_workers=2),
        "streamed workers": StatefulDataLoader(
            sp.arange(99).filter(kept).shuffle(buffer_size=4), None, num_workers=2
        ),
        **streams(),
    }


def cached():
    """One pipe for each kind of stage. A file's times are in a folder's name, so none is read."""
    rows, docs = sp.arange(12), sp.from_sequence(documents(12))
    grids = sp.from_arrays(x=np.arange(96, dtype=np.float32).reshape(6, 4, 4))
    return {
        "order": rows.shuffle(seed=3).skip(1)[::2].cycle(2).concat(rows).reindex([3, 1, 2]),
        "layout": rows.reindex(sp.Layout((3, 4), (1, 3))).zip(rows).mux(rows).enumerate(2),
        "split": rows.shuffle().random_split({"a": 1, "b": 1})[0].set_length(6).unsharded(),
        "maps": docs.map(len, "input_ids", "n").map(dict, seed=1).random_map(lambda row, _: row),
        "streams": sp.from_iterable([1, 2]).filter(bool).flatmap(range).shuffle().transform(iter),
        "batches": rows.map_batches(list, 3).batch(2).unbatch().batch(2, True).collate(),
        "mix": sp.mix({"a": rows, "b": rows.shuffle()}, {0: [1, 2], 5: [2, 1]}, seed=1).header(9),
        "pack": docs.shuffle().pack(8, pad=1, shift=True),
        "best fit": docs.pack(16, method="best_fit"),
        "streamed pack": docs.map(dict).pack(8),
        "lengths": docs.batch_by_length(24, "input_ids").collate(ragged="pad"),
        "streamed lengths": docs.filter(bool).batch_by_length(24, "input_ids"),
        "shapes": grids.rearrange("h w -> w h", "x")
        .reindex_axis(sp.Layout((2, 2), (1, 2)), "x")
        .broadcast_map(torch.add, "x", torch.ones(4), dims="h w, w -> h w")
        .context_parallel(rank=0, world_size=2, columns="x"),
        "tiles": grids.tile((2, 2), input_col="x").window(2),
        "running": sp.from_sequence([{"txt": b"a"}]).decode().with_origin().skip_errors(1),
        "kept": rows.map(abs).prefetch().in_memory_cache(1).to("cpu").fork(2)[0],
    }
