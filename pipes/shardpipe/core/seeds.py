"""The global generators of torch (on the CPU), NumPy and `random`."""

import ctypes
import os
import pickle
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")
_TWISTER_BYTES = 625 * 4  # 624 words, and a place among them
_busy: set[int] = set()  # the pools' threads that are running a user's code
_finished = [object()]  # a new object whenever one has
os.register_at_fork(after_in_child=_busy.clear)


class DrawError(RuntimeError):
    """The plan is at fault, and no row."""


def seed_generators(key: int) -> None:
    key %= 2**64
    torch.default_generator.manual_seed(key)
    # All three are Mersenne Twisters, and equal seeds would give some of them equal numbers.
    np.random.seed((key % 2**32, key >> 32, 1))
    random.seed(key)


@contextmanager
def kept_generators() -> Iterator[None]:
    """Leave the generators as they were found."""
    states = torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def may_draw(fn: Callable[..., T], *args: Any) -> T:
    """Call `fn` on a pool's thread, whose draws `drawing_nothing` must not blame on another."""
    _busy.add(thread := threading.get_ident())
    try:
        return fn(*args)
    finally:
        _finished[0] = object()
        _busy.discard(thread)


def generator_states() -> tuple[Any, ...]:
    """A value that changes whenever one of the generators is used."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is np.random.MT19937:  # its `state` is built a word at a time
        own = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
    else:
        own = pickle.dumps(np.random.get_state(legacy=False))
    return torch.get_rng_state().numpy().tobytes(), own, random.getstate()


@contextmanager
def drawing_nothing() -> Iterator[None]:
    """Raise if code that several pipes repeat draws from the generators."""
    finished, before = _finished[0], generator_states()
    yield
    # Beside a pool's thread, it may be the training loop that drew.
    drew = threading.current_thread() is threading.main_thread() and generator_states() != before
    if drew and not _busy and _finished[0] is finished:
        raise DrawError(
            "this draws random numbers, and each pipe of the fork, demux or unzip after it would "
            "draw its own, so their rows would not match. Use map(fn, seed=0) or random_map, "
            "split with random_split, or move it after the split"
        )
