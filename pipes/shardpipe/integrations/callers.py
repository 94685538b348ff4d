"""What loaders and trainers do not tell a dataset, read from the call stack.

None of them has a hook for these things, and without them each would lose rows in silence.
"""

from __future__ import annotations

import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.utils.data import Sampler

_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
DCP, LIGHTNING = "torch.distributed.checkpoint", "lightning.pytorch"
_PACKAGES = {"pytorch_lightning": LIGHTNING, "lightning_fabric": "lightning.fabric"}


def frames() -> Iterator[tuple[str, FrameType]]:
    """The callers outside this package and their modules, nearest first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("shardpipe."):
            package, dot, rest = module.partition(".")
            yield _PACKAGES.get(package, package) + dot + rest, frame
        frame = frame.f_back


def locals_of(module: str, *functions: str) -> dict[str, Any] | None:
    for name, frame in frames():
        if name == module and frame.f_code.co_name in functions:
            return frame.f_locals
    return None


def called_from(*packages: str) -> bool:
    return any(module.startswith(packages) for module, _ in frames())


def trail() -> tuple[tuple[str, int], ...]:
    """The lines that led here. A library's are left out if possible, as they may differ by rank."""
    stack = [frame for _, frame in frames()]
    own = [f for f in stack if not f.f_code.co_filename.startswith((*_LIBRARIES, "<frozen"))]
    return tuple((frame.f_code.co_name, frame.f_lineno) for frame in own or stack)


def split_by_accelerate() -> bool:
    return locals_of("accelerate.data_loader", "__iter__", "_fetch_batches") is not None


def find_fetcher() -> Any:
    """What is reading a map-style dataset for a DataLoader. Each pass has one in each process."""
    return (locals_of("torch.utils.data._utils.fetch", "fetch") or {}).get("self")


def samplers_epoch() -> int | None:
    """The epoch of the sampler that is calling as it begins a pass, if it has one."""
    _, frame = next(frames())
    sampler = frame.f_locals.get("self") if frame.f_code.co_name == "__iter__" else None
    epoch = getattr(sampler, "epoch", None) if isinstance(sampler, Sampler) else None
    return epoch if isinstance(epoch, int) else None
