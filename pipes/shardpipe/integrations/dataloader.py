"""What torch's DataLoader does not tell its dataset, and what it does not let one change."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakMethod, WeakSet

from torch.utils.data import DataLoader, default_convert, get_worker_info

from shardpipe.integrations.callers import frames
from shardpipe.state.epochs import Launch, LaunchId

_seen = WeakSet[Any]()  # the iterators whose first worker has been started


def report_passes(report: Callable[[Any, Launch, LaunchId, int], bool], name: LaunchId) -> None:
    """If a DataLoader is starting its first worker, report its dataset before each pass.

    `report` says whether the dataset is a pipe. No other loader is touched.
    """
    for module, frame in frames():
        if module.endswith("dataloader") and frame.f_code.co_name == "__init__":
            loader = frame.f_locals.get("loader")
            if isinstance(loader, DataLoader) and loader.num_workers:
                break
    else:
        return
    if (iterator := frame.f_locals["self"]) not in _seen:
        _seen.add(iterator)
        launch = Launch(loader.batch_size or 1, loader.collate_fn is default_convert)
        if report(loader.dataset, launch, name, 1) and loader.persistent_workers:
            _report_later_passes(iterator, partial(report, loader.dataset, launch, name))


def _report_later_passes(iterator: Any, report: Callable[[int], object]) -> None:
    """Persistent workers are sent into a pass by `_reset`, which calls nothing of the dataset's."""
    reset, numbers = WeakMethod(iterator._reset), count(2)  # a cycle would keep the workers alive

    def relaunch(loader: Any, first_iter: bool = False, **options: Any) -> None:
        if not first_iter:
            report(next(numbers))
        reset()(loader, first_iter, **options)  # type: ignore[misc]

    iterator._reset = relaunch


@contextmanager
def pose_as_only_worker() -> Iterator[None]:
    """Edit torch's read-only WorkerInfo in place, as users' code may already hold it."""
    info: Any = get_worker_info()
    own = info.id, info.num_workers, info.seed
    try:
        _overwrite(info, 0, 1, info.seed - info.id)
        yield
    finally:
        _overwrite(info, *own)


def _overwrite(info: object, *values: int) -> None:
    for name, value in zip(("id", "num_workers", "seed"), values, strict=True):
        object.__setattr__(info, name, value)
