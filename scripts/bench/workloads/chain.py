"""Ten million shuffled ints for rank 0 of 2, through a Python map and filter, in lists of 64."""

import itertools
from functools import partial
from pathlib import Path

import grain
import numpy as np
import webdataset as wds
from absl import flags
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.graph_settings import apply_sharding

import shardpipe as sp
from bench.harness import Batches, Contender, Job, epochs, our_ways, race, require, with_workers
from bench.report import Result

ROWS, RANKS, BATCH = 10**7, 2, 64


def scale(row: int) -> int:
    return 3 * row + 1


def keep(value: int) -> bool:
    return value % 5 != 0


def check(batches: Batches) -> None:
    some = list(itertools.islice(batches, 200))
    require(all(isinstance(b, list) and len(b) == BATCH for b in some), f"lists of {BATCH}")
    values = list(itertools.chain.from_iterable(some))
    mapped = range(scale(0), scale(ROWS), scale(1) - scale(0))
    require(all(type(value) is int and value in mapped for value in values), "mapped ints")
    require(all(map(keep, values)), "filtered rows")
    require(len(set(values)) == len(values), "no row twice")
    require(all(batch != sorted(batch) for batch in some), "a shuffle")


def plan(source: "sp.Pipe[int]") -> "sp.Pipe[list[int]]":
    pipe = source.shuffle().sharding_filter(rank=0, world_size=RANKS, uneven="allow")
    return pipe.map(scale).filter(keep).batch(BATCH)


def from_range() -> "sp.Pipe[list[int]]":
    return plan(sp.arange(ROWS))


def bare(order: np.ndarray) -> Batches:
    """The least that Python can do: the two functions, on rows that are shuffled already."""
    for rows in itertools.cycle(np.array_split(order, len(order) // 2560)):
        values = list(filter(keep, map(scale, rows.tolist())))
        yield from (values[i : i + BATCH] for i in range(0, len(values) - BATCH + 1, BATCH))


def webdataset(workers: int) -> Batches:
    pipeline = wds.DataPipeline(
        partial(iter, range(0, ROWS, RANKS)),  # it splits by rank first, and shuffles in a buffer
        wds.split_by_worker,
        wds.shuffle(1000),
        wds.map(scale),
        wds.select(keep),
        wds.batched(BATCH, collation_fn=None),
    )
    if workers:
        return epochs(DataLoader(pipeline, None, num_workers=workers, collate_fn=list))
    return epochs(pipeline)


def grain_dataset(workers: int) -> Batches:
    flags.FLAGS.mark_as_parsed()  # its workers read absl's flags
    rows = grain.MapDataset.range(ROWS).shuffle(seed=0)[::RANKS].map(scale).filter(keep)
    in_memory = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)  # threads only slow it
    batches = rows.to_iter_dataset(in_memory).batch(BATCH, batch_fn=list)
    return epochs(batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers)))


def shard_datapipe(worker: int) -> None:
    info = get_worker_info()
    apply_sharding(info.dataset, RANKS * info.num_workers, RANKS * worker)


def datapipes(workers: int) -> Batches:
    rows = IterableWrapper(range(ROWS), deepcopy=False).shuffle().sharding_filter()
    pipe = rows.map(scale).filter(keep).batch(BATCH, wrapper_class=list)
    if workers:
        return epochs(
            DataLoader(
                pipe, None, num_workers=workers, collate_fn=list, worker_init_fn=shard_datapipe
            )
        )
    return epochs(apply_sharding(pipe, RANKS, 0))


def prepare(folder: Path) -> Job:
    return Job(from_range, epochs, check)


def run(folder: Path) -> list[Result]:
    order = np.random.default_rng(0).permutation(ROWS)[::RANKS].copy()
    return race(
        [
            *our_ways(from_range, epochs, collate_fn=list),
            Contender("shardpipe", lambda: epochs(plan(sp.from_iterable(range(ROWS)))), "iterable"),
            Contender("a bare loop", partial(bare, order), "no shuffle, outside the target"),
        ],
        [
            *with_workers("WebDataset", webdataset),
            *with_workers("Grain", grain_dataset),
            *with_workers("DataPipes", datapipes),
        ],
        check=check,
        target=None,
    )
