"""What the built-in sources over other libraries have in common."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from shardpipe.core.errors import add_context


class BuiltIn:
    """A `Source` that several threads may read, and whose `read` gives the columns `names`."""

    cost = "nogil"
    kind: str  # what errors call its data
    names: list[str]

    def select(self, columns: Sequence[str]) -> Self:
        (own := copy.copy(self)).names = list(columns)
        return own

    def version(self) -> str:
        return repr(self.names)

    def stamp(self, start: int, stop: int) -> str | None:
        """It changes whenever these rows may have. With none, workers do not share them."""
        return self.version()

    @contextmanager
    def blaming(self, place: Any) -> Iterator[None]:
        """Each library has its own errors for damaged data, and other readers give ValueError."""
        where = f"in {place.path}, which may be cut short, damaged or no {self.kind}"
        try:
            yield
        except (ImportError, MemoryError):
            raise
        except BaseException as error:
            panic = type(error).__name__ == "PanicException"  # each Rust library has its own
            if not (panic or isinstance(error, Exception)):
                raise
            if not panic and (place.remote or isinstance(error, OSError | ValueError)):
                add_context(error, where)
                raise
            raise ValueError(f"{type(error).__name__}: {error}\n  {where}") from error
