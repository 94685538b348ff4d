"""A torchrun job of two ranks with checkpoints and trainers. It reports as `ranks.py` does."""

import copy
import io
import itertools
import json
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipe as sp
from jobs.parts import KINDS, checkpointed, drain, example
from jobs.ranks import lockstep, refusal, workers
from shardpipe.state import agreement


def disagreements(folder, rank):
    """Rank 1 begins each pass after rank 0, and so is the one that finds the difference."""

    def run(batches):
        if rank:
            dist.barrier()
        result = refusal(lambda: drain(batches))
        if not rank:
            dist.barrier()
        return result

    def rows(seed=0, **options):
        return sp.arange(12).shuffle(seed=seed).sharding_filter(**options)

    def peeked(batches):
        if rank == 0:
            next(iter(batches))
        return batches

    (files := folder / f"files{rank}").mkdir()
    for name in "ab"[: rank + 1]:
        (files / f"{name}.txt").write_text("x\ny\n")
    late, reset, looked, begun = rows(), peeked(rows()), rows(), rows()
    late.set_epoch(rank), reset.set_epoch(0)
    next(iter(saver := rows()))
    if rank:
        begun.load_state_dict(saver.state_dict())
        looked[0]
    caught = {
        "seed": rows(rank),
        "seed in workers": workers(rows(rank)),
        "seed in a loader": rows(rank).loader(num_workers=1),
        "files": sp.read_text(files).sharding_filter(),
        "epoch": late,
        "look": peeked(rows()),
        "look in workers": peeked(workers(rows())),
        "load": begun,
        "iterable": sp.from_iterable(range(12)[:: 1 - 2 * rank]).sharding_filter(),
        "iterable in workers": workers(sp.from_iterable(range(rank, rank + 12)).sharding_filter()),
    }
    if rank == 0:
        for seed in 5, 6:
            list(rows(seed))
    fine = {
        "after passes of one rank": rows(),
        "unsharded": sp.arange(5 + rank).shuffle(seed=rank).unsharded(),
        "given": rows(rank, rank=rank, world_size=2),
        "shuffled afterwards": peeked(sp.arange(12).sharding_filter().shuffle(seed=rank)),
        "reset": reset,
        "one iterable": sp.from_iterable(range(12)).sharding_filter(),
        "one iterable in workers": workers(sp.from_iterable(range(12)).sharding_filter()),
        "own iterables": sp.from_iterable(range(rank, 12)).unsharded(),
        "indexing": looked,
    }
    idle = workers(rows())
    iter(idle), iter(idle)
    fine["unused iterators"] = idle

    def kept():
        return DataLoader(rows(), None, num_workers=2, persistent_workers=True)

    def passes(batches, skip):
        for epoch in range(3):
            batches.dataset.set_epoch(epoch + skip * (epoch == 2))
            yield from batches

    caught["look in persistent workers"] = peeked(kept())
    fine["persistent workers"] = passes(kept(), 0)
    caught["later in persistent workers"] = passes(kept(), rank)
    caught, fine = ({name: run(each) for name, each in pipes.items()} for pipes in (caught, fine))

    def restarted():
        """To rank 1, what rank 0 has posted is now from before its job began."""
        agreement.STARTED = time.time()
        yield from rows(rank)

    fine["restarted"] = run(restarted())
    return caught, fine


def loader_batches():
    def run(n, **options):
        pipe = sp.arange(n).shuffle().sharding_filter(**options)
        return lockstep(batch.tolist() for batch in DataLoader(pipe, 4, num_workers=2))

    odd = DataLoader(sp.arange(21).sharding_filter(), 4, num_workers=2)
    return {"even": run(22), "drop": run(21, uneven="drop"), "odd": refusal(lambda: drain(odd))}


class App:
    """The wrapper that the checkpoint tutorial advises."""

    def __init__(self, pipe):
        self.pipe = pipe

    def state_dict(self):
        return {"data": self.pipe.state_dict()}

    def load_state_dict(self, state):
        self.pipe.load_state_dict(state["data"])


def checkpoints(folder, rank):
    seen = {}
    for kind in KINDS:
        pipe = checkpointed(kind)
        outputs = iter(pipe)
        first = list(itertools.islice(outputs, 3))
        if kind == "ended" and rank:
            first += outputs
        ways = {"pipe": pipe, "app": App(pipe), "dict": pipe.state_dict(), "loader": pipe.loader()}
        if kind == "own rows":
            del ways["dict"]  # `mixtures` has it
        dcp.save({**ways, "model": torch.ones(2)}, checkpoint_id=folder / kind)
        new = {way: checkpointed(kind) for way in ways}
        ways = {**new, "app": App(new["app"]), "loader": new["loader"].loader(num_workers=1)}
        if "dict" in new:
            ways["dict"] = new["dict"].state_dict()
        dcp.load(ways, checkpoint_id=folder / kind)
        if "dict" in new:
            new["dict"].load_state_dict(ways["dict"])
        rest = {way: list(itertools.islice(each, 40)) for way, each in new.items()}
        later = pipe if kind == "ended" and rank else outputs
        seen[kind] = {"first": first, "unbroken": list(itertools.islice(later, 40)), **rest}

    saver, again = (StatefulDataLoader(checkpointed("indexed"), None, num_workers=2) for _ in "ab")
    next(outputs := iter(saver))
    dcp.save({"data": saver}, checkpoint_id=folder / "plain")
    dcp.load({"data": again}, checkpoint_id=folder / "plain")
    assert drain(again) == list(outputs)
    return seen


def mixtures(folder, rank):
    """What each way of saving says to ranks whose places differ, and to some that are fine."""

    def after(steps, kind="indexed", wrap=lambda pipe: pipe):
        list(itertools.islice(batches := wrap(checkpointed(kind)), steps))
        return batches

    def save(data, saver=dcp.save, **options):
        try:
            done = saver({"model": torch.ones(9), "data": data}, checkpoint_id=folder, **options)
            getattr(done, "result", list)()
        except dcp.CheckpointException as error:
            return str(error)
        return "no error"

    def plain(count):
        return lambda pipe: StatefulDataLoader(pipe, None, num_workers=count)

    pipe = after(2 + rank)
    if rank == 0:
        torch.save(pipe.state_dict(), file := io.BytesIO())
        stored = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert stored == json.loads(json.dumps(pipe.state_dict()))
        assert type(stored["place"]) is str and b"shardpipe" not in file.getvalue()
    state, staging = pipe.state_dict(), dcp.FileSystemWriter(folder)
    mixed = {
        "pipe": save(pipe),
        "loader": save(pipe.loader()),
        "app": save(App(pipe)),
        "dict": save(state),
        "nested": save([{"train": {**copy.deepcopy(state), "step": 1}}]),
        "async": save(state, dcp.async_save),
        "async pipe": save(pipe, dcp.async_save, storage_writer=staging),
        "nodes": save(after(2 + rank, wrap=lambda pipe: nodes.Loader(pipe.to_node()))),
        "plain": save(after(2 + rank, wrap=plain(0))),
        "plain workers": save(after(2 + rank, wrap=plain(2))),
        "plain stream": save(after(2, "streamed", plain(2))),
        "own rows": save(after(2, "own rows").state_dict()),
    }
    # Such a loader's state holds a seed that it need not use.
    torch.manual_seed(rank)
    inner = sp.from_iterable(StatefulDataLoader(range(40), None, num_workers=1)).sharding_filter()
    next(outputs := iter(inner))
    fine = {
        "stateful source": save(inner),
        "by rank": save({f"rank {rank}": state}),
        "in step": [save(after(steps).state_dict()) for steps in (4, 5)][-1],
        "one rank's": save(after(1).state_dict() if rank else {}),
    }
    outputs.close()
    return mixed, fine


def lightning_fits(folder):
    import lightning

    from jobs.fits import fit, rows, saves

    fit = partial(fit, devices=2, strategy="ddp")
    makers = {
        "indexed": lambda: rows().loader(batch_size=3, num_workers=1),
        "streamed": lambda: (
            rows().flatmap(lambda x: [x]).shuffle(buffer_size=4).loader(batch_size=3)
        ),
        "plain": lambda: StatefulDataLoader(rows(), 3, num_workers=2),
    }
    seen = {}
    for kind, make in makers.items():
        seen[kind] = {"unbroken": fit(make(), callbacks=saves(folder / kind))[1]}
        for name in "step=6", "step=4", "epoch=0":
            seen[kind][name] = fit(make(), folder / kind / f"{name}.ckpt")[1]
        if kind != "plain":
            fit(make(), max_steps=6)[0].save_checkpoint(folder / kind / "after.ckpt")
            seen[kind]["after"] = fit(make(), folder / kind / "after.ckpt", max_steps=8)[1]
    between = folder / "indexed" / "epoch=0.ckpt"
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    saver, again = checkpointed("streamed"), checkpointed("streamed")
    next(outputs := iter(saver))
    fabric.save(folder / "fabric.ckpt", {"data": saver})
    fabric.load(folder / "fabric.ckpt", {"data": again})
    assert list(again) == list(outputs)
    alone = folder / "alone" / "step=4.ckpt"
    seen["from one rank"] = fit(rows().loader(batch_size=3), alone, validate=True)[1]
    seen["reloaded"] = fit(None, reload_dataloaders_every_n_epochs=1)[1]
    seen["stateless"] = fit(DataLoader(rows(), 3, num_workers=2), between)[1]
    seen["torch"] = fit(DataLoader(rows(), 3), callbacks=saves(folder / "torch"))[1]
    own = sp.arange(12).shuffle(seed=dist.get_rank()).unsharded  # its states are gathered
    unbroken = fit(DataLoader(own(), 3), max_epochs=1, callbacks=saves(folder / "own"))[1]
    assert (
        fit(DataLoader(own(), 3), folder / "own" / "step=2.ckpt", max_epochs=1)[1] == unbroken[2:]
    )
    return seen


def hugging_face(folder, rank):
    from accelerate import Accelerator, DataLoaderConfiguration
    from transformers import Trainer, TrainingArguments

    def ids():
        return sp.from_arrays(id=torch.arange(16)).shuffle()

    def prepared(dataset, dispatch, num_workers=0):
        config = DataLoaderConfiguration(dispatch_batches=dispatch)
        loader = DataLoader(dataset, 2, num_workers=num_workers)
        batches = Accelerator(cpu=True, dataloader_config=config).prepare(loader)
        return [i for batch in batches for i in batch["id"].tolist()]

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def forward(self, id):
            self.seen += id.tolist()
            return {"loss": self.weight * id.sum()}

    def trained(dataset, checkpoint=None, steps=4, **options):
        options |= {"use_cpu": True, "per_device_train_batch_size": 2, "disable_tqdm": True}
        arguments = TrainingArguments(
            folder / "trainer", max_steps=steps, save_steps=2, ddp_backend="gloo", **options
        )
        Trainer(model := Model(), arguments, train_dataset=dataset).train(checkpoint)
        dist.barrier()
        return model.seen

    given = ids().sharding_filter(rank=rank, world_size=2)
    each_rank = {"accelerator_config": {"dispatch_batches": False}}
    whole = {
        "dispatched": prepared(ids().unsharded(), True),
        "split": prepared(ids().unsharded(), False),
        "view": prepared(ids().sharding_filter().as_dataset(), False, 1),
        "trainer": trained(ids().unsharded()),
        "trainer view": trained(ids().sharding_filter().as_dataset()),
    }
    resumed = trained(ids().as_dataset(), str(folder / "trainer" / "checkpoint-2"))
    noise = ids().random_map(lambda _, rng: {"id": int(rng.integers(2**40))})
    drawn = [None, None]
    dist.all_gather_object(drawn, trained(noise.as_dataset(), steps=8, save_strategy="no"))
    assert len({*drawn[0], *drawn[1]}) == 32, "the second epoch repeats the first's draws"
    refused = [
        refusal(lambda: prepared(ids().sharding_filter(), False)),
        refusal(lambda: prepared(given, False)),
        refusal(lambda: prepared(given, False, 1)),
        refusal(lambda: trained(ids().sharding_filter(), **each_rank)),
        refusal(lambda: trained(given, **each_rank)),
    ]
    return whole, resumed, refused, [row["id"] for row in given]


def main(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=100))
    rank, seen = dist.get_rank(), {}
    seen["caught"], seen["fine"] = disagreements(folder, rank)
    seen["batches"] = loader_batches()
    seen["checkpoints"] = checkpoints(folder, rank)
    seen["mixed"], seen["unmixed"] = mixtures(folder / "mixtures", rank)
    seen["examples"] = example("images") + example("language_model")
    seen["lightning"] = lightning_fits(folder / "lightning")
    seen["whole"], seen["resumed"], seen["refused"], seen["given"] = hugging_face(folder, rank)
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
