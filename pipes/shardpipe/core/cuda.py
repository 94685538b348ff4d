"""All that is special to CUDA: the copy stream, and handing outputs to the consumer's stream.

Stages launch their kernels on the device's default stream, which is also every new thread's.
Only copies from the host use another.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info


@cache
def _copy_stream(index: int, pid: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


@contextmanager
def _on(stream: torch.cuda.Stream) -> Iterator[None]:
    """`torch.cuda.stream` alone restores a stream of this thread's GPU, making a context there."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def on_default_stream() -> bool:
    """Whether another thread's kernels would be queued behind this one's."""
    idle = not torch.cuda.is_initialized()
    return idle or torch.cuda.current_stream() == torch.cuda.default_stream()


def pinned(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A page-locked buffer. torch reuses it only once the copies that read it are done."""
    with torch.cuda.device(device):  # or a new thread would make a context on the first GPU
        return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)


def uploaded(buffer: Tensor, device: torch.device) -> Tensor:
    """Start a copy that waits for no kernel. The kernels launched after it wait for the copy."""
    compute = torch.cuda.current_stream(device)
    copies = _copy_stream(compute.device.index, os.getpid())
    with _on(copies):
        result = buffer.to(compute.device, non_blocking=True)
    compute.wait_stream(copies)
    result.record_stream(compute)  # or the next copy could reuse memory that kernels still read
    return result


def handed_over(
    outputs: Generator[Any, None, None],
    device: torch.device,
    tensors_in: Callable[[Any], Iterable[Tensor]],
) -> Generator[Any, None, None]:
    """Make each output safe on the stream that is current when it is asked for."""
    if get_worker_info():  # `to` is about to refuse, and CUDA's own error would come first
        yield from outputs
        return
    default, end = torch.cuda.default_stream(device), object()
    default.wait_stream(torch.cuda.current_stream(default.device))  # it may be writing the source
    index, default_id = default.device.index, default.stream_id
    with closing(outputs):
        while True:
            if torch.accelerator.current_stream(index).stream_id == default_id:  # the quickest way
                output = next(outputs, end)
            else:
                current = torch.cuda.current_stream(default.device)
                with _on(default):
                    output = next(outputs, end)
                current.wait_stream(default)
                for tensor in tensors_in(output):
                    if tensor.device == default.device:
                        tensor.record_stream(current)
            if output is end:
                return
            yield output
