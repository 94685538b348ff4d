"""The global generators of torch (on the CPU), NumPy and `random`."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_generators(key: int) -> None:
    key %= 2**64
    torch.default_generator.manual_seed(key)
    # All three are Mersenne Twisters, and equal seeds would give some of them equal numbers.
    np.random.seed((key % 2**32, key >> 32, 1))
    random.seed(key)


@contextmanager
def kept_generators() -> Iterator[None]:
    """Leave the generators as they were found."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
