"""A job for `torch.multiprocessing.spawn`, which sets no variable that names the rank."""

import json
from datetime import timedelta
from itertools import islice

import torch.distributed as dist

import shardpipe as sp
from jobs.parts import loader
from shardpipe.execution.ranks.exchange import Exchange


def stream():
    return sp.arange(8).sharding_filter(uneven="drop").filter(lambda n: n not in (0, 6))


def saved_by_fabric(rank, folder):
    from lightning_fabric import Fabric

    old, new = (sp.arange(8).sharding_filter(uneven="allow").filter(lambda n: True) for _ in "ab")
    list(islice(old, 2))
    fabric = Fabric(accelerator="cpu", devices=1)
    fabric.strategy.barrier = lambda name=None: dist.barrier()
    fabric.save(folder / f"{rank}.ckpt", {"data": old})
    fabric.load(folder / "0.ckpt", {"data": new})
    return list(new)


def main(rank, folder, pipe):
    wait = timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", wait, world_size=2, rank=rank)
    seen = {"forked": list(loader(pipe, 1))}
    dist.new_group([0])
    seen["evened"] = list(stream())
    # As after torchrun's restarts, the store still has the keys of the exchanges before.
    store = dist.group.WORLD.get_group_store()
    seen["restarted"] = [Exchange(store, (0, 1)).bounds(n + rank) for n in (0, 5, 7)]
    seen["fabric"] = saved_by_fabric(rank, folder)
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    dist.barrier()
