"""A pipe as a source for `torchdata.nodes`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torchdata.nodes import BaseNode

if TYPE_CHECKING:
    from shardpipe.pipe import Pipe


class PipeNode(BaseNode):  # type: ignore[misc]
    def __init__(self, pipe: Pipe[Any]) -> None:
        super().__init__()
        self._pipe = pipe
        self._outputs: Iterator[Any] = iter(())

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        super().reset(initial_state)
        if initial_state is not None:
            self._pipe.load_state_dict(initial_state)
        self._outputs = iter(self._pipe)

    def next(self) -> Any:
        return next(self._outputs)

    def get_state(self) -> dict[str, Any]:
        # A node stays at its end until it is reset: those after it may still hold its outputs.
        return self._pipe._session.state_dict(linger=True)
