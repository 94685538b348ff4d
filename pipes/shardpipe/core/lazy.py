"""A `cached_property` that runs once among threads, and is safe to fork beside.

From Python 3.12 the library's has no lock. Before that, a DataLoader's worker that is forked
while a thread holds its lock waits for ever.
"""

import functools
import os
import threading
from typing import TYPE_CHECKING, Any

_locks: dict[object, Any] = {}  # of the values that are being made
os.register_at_fork(after_in_child=_locks.clear)

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            values, key = vars(instance), (id(instance), self)
            with _locks.setdefault(key, threading.RLock()):
                try:
                    if self.attrname not in values:
                        values[self.attrname] = self.func(instance)
                finally:
                    _locks.pop(key, None)
            return values[self.attrname]
