"""A StatefulDataLoader that runs its pipe in the parent, so that order and state are the pipe's."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from inspect import signature
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shardpipe.core.errors import integer
from shardpipe.execution.stalls import TimedPrefetch
from shardpipe.stages.device import check_on_host

if TYPE_CHECKING:
    from shardpipe.pipe import Pipe

T = TypeVar("T")
# Order and state are exact at every step whatever these say, and processes last for one pass.
_NEEDLESS = {"persistent_workers", "in_order", "snapshot_every_n_steps", "generator"}


class Loader(StatefulDataLoader):  # type: ignore[misc]
    """Its dataset has the processes. Trainers rebuild loaders, so it keeps the base's arguments."""

    dataset: Pipe[Any]

    def __iter__(self) -> Iterator[Any]:
        if not self.pin_memory:
            return iter(self.dataset)
        options: dict[str, Any] = {"collate_fn": _unchanged, "generator": torch.Generator()}
        return iter(DataLoader(self.dataset, None, pin_memory=True, **options))

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)

    def state_dict(self) -> Any:
        return self.dataset.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self.dataset.load_state_dict(state_dict)


def _unchanged(output: T) -> T:
    return output


def loader(pipe: Pipe[T], options: Mapping[str, Any]) -> DataLoader[T]:
    known = list(signature(_loader).parameters)[1:]
    if unknown := options.keys() - {*known, *_NEEDLESS}:
        raise TypeError(
            f"loader() takes {', '.join(known)}, and got {', '.join(sorted(unknown))}; "
            "the order is the pipe's, so shuffle and shard there"
        )
    return _loader(pipe, **{name: options[name] for name in options.keys() - _NEEDLESS})


def _loader(
    pipe: Pipe[Any],
    num_workers: int = 0,
    batch_size: int | None = None,
    drop_last: bool = False,
    collate_fn: Callable[[Any], Any] | None = None,
    pin_memory: bool = False,
    prefetch_factor: int | None = None,
    multiprocessing_context: Any = None,
    timeout: float = 0,
) -> DataLoader[Any]:
    whole, workers = pipe, integer(num_workers, "loader(num_workers)", 0)
    if not (isinstance(timeout, int | float) and 0 <= timeout < math.inf):
        raise ValueError(f"loader(timeout) must be seconds, or 0 for none, got {timeout!r}")
    if timeout and not workers:
        raise ValueError("loader(timeout) needs num_workers, as the caller's own work cannot stop")
    if batch_size is not None:
        whole = whole.batch(batch_size, drop_last).collate(collate_fn)
    elif drop_last:
        raise ValueError(
            "loader(drop_last=True) needs batch_size; or give it to the pipe's batch()"
        )
    elif collate_fn:
        whole = whole.map(collate_fn)
    node = whole._node
    if workers:
        method = multiprocessing_context
        if not isinstance(method, str | None):
            method = method.get_start_method()
        ahead = prefetch_factor and workers * integer(prefetch_factor, "loader(prefetch_factor)", 1)
        check_on_host(node := TimedPrefetch((node,), ahead, None, workers, method, timeout))
    dataset = copy.copy(pipe)
    dataset.__setstate__(pipe._session.running(node))
    return Loader(dataset, batch_size=None, num_workers=workers, pin_memory=pin_memory)
