"""A torchrun job. Each rank writes what it saw to FOLDER/RANK.json, for the test to judge."""

import itertools
import json
import logging
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import shardpipe as sp
from jobs.parts import checkpointed


def training():
    return sp.arange(50).shuffle(seed=7).sharding_filter().batch(global_size=8)


def lockstep(batches):
    """The batches, with a collective in each step: one step too many on any rank would fail."""
    seen = []
    for batch in itertools.chain(batches, [None]):
        going = torch.tensor(int(batch is not None))
        dist.all_reduce(going)
        assert int(going) in (0, dist.get_world_size()), "a rank ran out before the others"
        seen.append(batch)
    return seen[:-1]


def refusal(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def workers(pipe, count=2, method="fork"):
    return DataLoader(pipe, batch_size=None, num_workers=count, multiprocessing_context=method)


def uneven_stream(uneven, **where):
    """The first rank's filter keeps 20 rows, and each later one's 7."""
    rows = sp.from_arrays(id=torch.arange(40)).sharding_filter(uneven=uneven, **where)
    return rows.filter(lambda i: i % 2 == 0 or i < 14, "id").batch(3).collate().prefetch()


def ids(batches):
    return [{name: column.tolist() for name, column in batch.items()} for batch in batches]


def data(batch):
    return [
        None if pad else i
        for i, pad in itertools.zip_longest(batch["id"], batch.get("__pad__", ()))
    ]


def evened_streams(seen, **where):
    for uneven in "drop", "pad":
        pipe, again = uneven_stream(uneven, **where), uneven_stream(uneven, **where)
        seen[f"stream {uneven}"] = ids(lockstep(pipe))
        first = ids(itertools.islice(pipe, 5 if uneven == "pad" else 2))
        again.load_state_dict(pipe.state_dict())
        assert list(map(data, first + ids(lockstep(again)))) == list(
            map(data, seen[f"stream {uneven}"])
        )


def two_ranks(seen, folder):
    evened_streams(seen)
    seen["stream in workers"] = refusal(lambda: list(workers(uneven_stream("drop"), 1)))
    failing = sp.arange(9).sharding_filter(uneven="drop").filter(lambda i: 1 / (i - 5))
    seen["stream failure"] = refusal(lambda: list(failing))
    seen["spawned"] = lockstep(workers(sp.arange(12).sharding_filter(), 1, "spawn"))
    pipe = training()
    pipe.load_state_dict(json.loads((folder / "state.json").read_text()))
    seen["resumed"] = [lockstep(pipe), lockstep(pipe)]
    pipes = {kind: checkpointed(kind) for kind in ("indexed", "streamed")}
    dcp.load(pipes, checkpoint_id=folder / "checkpoint")
    seen["loaded"] = {kind: list(pipe) for kind, pipe in pipes.items()}


def one_stage_reads(folder):
    """The batch after each of two resumes, on the first stage of a pipeline-parallel job."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    rows = sp.arange(99).sharding_filter(mesh=mesh["dp"], uneven="drop").filter(lambda n: n % 5)
    reads, pipe, seen = mesh.get_local_rank("pp") == 0, rows.batch(2), []
    for number in range(2):
        list(itertools.islice(pipe, 2 * reads))
        dcp.save({"data": pipe}, checkpoint_id=folder / f"stages {number}")
        pipe, probe = rows.batch(2), rows.batch(2)
        for each in pipe, probe:
            dcp.load({"data": each}, checkpoint_id=folder / f"stages {number}")
        seen += itertools.islice(probe, reads)
    dist.new_group([0, 3])  # it would hang if the readers alone had made a group
    return seen or None


def four_ranks(seen, folder):
    hybrid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
    seen["hybrid"] = list(sp.arange(8).sharding_filter(mesh=hybrid))
    seen["half a hybrid"] = refusal(lambda: sp.arange(8).sharding_filter(mesh=hybrid["dp_shard"]))
    seen["stages"] = one_stage_reads(folder)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    seen["mesh"] = lockstep(workers(sp.arange(8).sharding_filter(mesh=mesh["dp"])))
    evened_streams(seen, mesh=mesh["dp"])
    seen["whole mesh"] = refusal(lambda: sp.arange(8).sharding_filter(mesh=mesh))
    pipe = training()
    lockstep(pipe)
    seen["stopped"] = lockstep(itertools.islice(pipe, 2))
    seen["state"] = pipe.state_dict()
    pipes = {kind: checkpointed(kind, mesh=mesh["dp"]) for kind in ("indexed", "streamed")}
    seen["saved"] = {kind: list(itertools.islice(pipe, 3)) for kind, pipe in pipes.items()}
    dcp.async_save(pipes, checkpoint_id=folder / "checkpoint").result()
    for name, axis in ("by mesh", "tp"), ("in a mesh", "dp"):
        pipe = sp.arange(8).shuffle(seed=mesh.get_local_rank(axis)).sharding_filter(mesh=mesh["dp"])
        seen[f"other seed {name}"] = refusal(iter(pipe).__next__)


def main(folder):
    logged = []
    logger = logging.getLogger("shardpipe")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: logged.append(record.getMessage()))

    early = sp.arange(12).sharding_filter()
    seen = {"variables": list(early)}
    dist.init_process_group("gloo", timeout=timedelta(seconds=100))
    os.environ.update(RANK="0", WORLD_SIZE="1")  # from here on, only the group knows
    torch.manual_seed(dist.get_rank())

    seen["group"], seen["length"] = list(early), len(early)
    seen["shuffled"] = lockstep(workers(sp.arange(12).shuffle().sharding_filter()))
    seen["tails"] = [lockstep(sp.arange(n).sharding_filter().batch(3)) for n in range(4, 40)]
    seen["tail in workers"] = lockstep(workers(sp.arange(25).sharding_filter().batch(3)))
    seen["dropped"] = lockstep(sp.from_iterable(range(13)).sharding_filter(uneven="drop"))
    seen["unsharded"] = list(sp.arange(3).unsharded())
    seen["nested"] = list(sp.arange(4).sharding_filter().map(lambda _: sum(sp.arange(5))))
    seen["no filter"] = refusal(lambda: next(iter(sp.arange(12))))
    seen["tail"] = refusal(lambda: next(iter(sp.arange(13).sharding_filter())))
    seen["stream"] = refusal(lambda: next(iter(early.filter(lambda x: x > 2))))
    seen["logged"] = logged
    {2: two_ranks, 4: four_ranks}[dist.get_world_size()](seen, folder)
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
