"""A `cached_property` that is safe to fork beside.

Before Python 3.12 the library's has one lock for all instances. A DataLoader's worker that is
forked while a thread holds it waits for ever.
"""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            # Threads that race all get the value that was stored first.
            return vars(instance).setdefault(self.attrname, self.func(instance))
