"""Who is running a pipe: which rank, and which DataLoader worker."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from shardpipe.core.seeds import kept_generators, seed_generators
from shardpipe.plan.sharding import WHOLE, ShardSpec, share_of

# True while a pipe runs its user's code. A pipe used there is part of one row, and is not split.
NESTED = ContextVar("nested", default=False)
# A DataLoader may be started from such code, and its workers must still split their own pipe.
os.register_at_fork(after_in_child=lambda: NESTED.set(False))
# What makes a worker look like the only one. The session adds the integration that can do so.
WORKER_POSES: list[Callable[[], AbstractContextManager[None]]] = []
# The number of tasks under srun, Open MPI, MPICH or Intel MPI, and MVAPICH.
_TASKS = "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"


def nested() -> Callable[..., Any]:
    """A function that makes calls in which other pipes know that they are nested."""
    context = copy_context()
    context.run(NESTED.set, True)
    return context.run


class Ranks(NamedTuple):
    share: ShardSpec
    source: str
    accelerate: bool  # whether Accelerate would split a loader again
    doubt: str | None = None  # a sign of other tasks, which may be ranks or separate runs


def find_ranks() -> Ranks:
    state = sys.modules.get("accelerate.state")
    accelerate = state is not None and state.is_initialized()
    if dist.is_available() and dist.is_initialized():
        return Ranks(
            ShardSpec(dist.get_world_size(), dist.get_rank()), "torch.distributed", accelerate
        )
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if world_size in ("", "1"):
        counts = (f"{n}={os.environ[n]}" for n in _TASKS if os.environ.get(n, "1") not in ("", "1"))
        doubt = None if world_size else next(counts, None)
        return Ranks(WHOLE, "a single process", accelerate, doubt)
    if not (rank.isdecimal() and world_size.isdecimal()):
        raise ValueError(
            f"cannot tell the rank from RANK={rank!r} and WORLD_SIZE={world_size!r}; start the "
            "process group first, or pass sharding_filter(rank=..., world_size=...)"
        )
    share = share_of(int(world_size), int(rank), "WORLD_SIZE", "RANK")
    return Ranks(share, "RANK and WORLD_SIZE", accelerate)


def find_worker() -> ShardSpec | None:
    """This process's share, if it is one of several copies that a DataLoader iterates."""
    info = get_worker_info()
    if info is None or NESTED.get() or not isinstance(info.dataset, IterableDataset):
        return None
    return ShardSpec(info.num_workers, info.id)


@contextmanager
def as_every_worker(key: int) -> Iterator[None]:
    """Make user code that all workers repeat do the same in each.

    Otherwise an iterable that shuffles or splits itself would be split again, and lose rows.
    """
    with ExitStack() as stack:
        for pose in WORKER_POSES:
            stack.enter_context(pose())
        stack.enter_context(kept_generators())
        seed_generators(key ^ get_worker_info().seed)  # type: ignore[union-attr]
        yield
