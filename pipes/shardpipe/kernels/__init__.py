"""The hot loops, compiled by numba. They release the GIL and start no threads.

Loading numba takes about half a second, so a module here is imported on first use. Call a kernel
as `kernels.pixels.look_up(...)`, and never import its module by name. Kernels check no bounds.
"""

import os
import threading
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

# Held while numba loads or compiles, since the child of a fork could not finish that.
LOADING = threading.RLock()
os.register_at_fork(
    before=LOADING.acquire, after_in_parent=LOADING.release, after_in_child=LOADING.release
)

if TYPE_CHECKING:
    from shardpipe.kernels import packs, pixels, records

    __all__ = ["packs", "pixels", "records"]
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in ("packs", "pixels", "records"):
            raise AttributeError(name)
        with LOADING:
            return import_module(f"{__name__}.{name}")
