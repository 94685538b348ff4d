"""What the built-in sources over other libraries have in common."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Self


class BuiltIn:
    """A `Source` that several threads may read, and whose `read` gives the columns `names`."""

    cost = "nogil"
    names: list[str]

    def select(self, columns: Sequence[str]) -> Self:
        (own := copy.copy(self)).names = list(columns)
        return own

    def version(self) -> str:
        return repr(self.names)

    def stamp(self, start: int, stop: int) -> str | None:
        """It changes whenever these rows may have. With none, workers do not share them."""
        return self.version()
