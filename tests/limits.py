"""Running a test's code within one of the system's limits."""

import gc
import resource
from contextlib import contextmanager

import psutil


@contextmanager
def _limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def full_after(size):
    """Writes past this size are short, and then fail."""
    return _limited(resource.RLIMIT_FSIZE, size)


def few_descriptors():
    """200 more than are open, since earlier tests' idle connections take a while to close."""
    gc.collect()
    return _limited(resource.RLIMIT_NOFILE, psutil.Process().num_fds() + 200)
