"""Beginning the next epoch's pass while the loop uses the last outputs of this one."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from shardpipe.core.protocols import readers_of
from shardpipe.execution.run import Pass, prepare
from shardpipe.state.format import layout_of

# In seconds. A quicker loop is seldom one that trains for epochs.
_LEAST_STEP, _LEAST_TOTAL = 5e-4, 0.1


class NextEpoch:
    """A guess at the coming pass. It is used only if that turns out to be the same in every way."""

    def __init__(self) -> None:
        self._guess: tuple[Pass, Any, weakref.finalize[..., Any]] | None = None
        self._tried = False

    def consider(self, run: Pass, make_pass: Callable[[], Pass]) -> None:
        """Begin the pass after `run`, once that has made all its outputs."""
        if self._tried or run.timing.step < _LEAST_STEP or run.timing.total < _LEAST_TOTAL:
            return
        own, info = run.overlap, run.plan.info
        if not (own and info.indexed and (own.ended or own.made == info.size)):
            return
        self._tried = True
        # A user's object, or an array in memory, may be changed between epochs without a sign.
        if any(node.traits.calls_user for node in run.plan.walk()):
            return
        with suppress(Exception):  # the real pass will meet it too
            guess = make_pass()
            if all(source.read_version() for source in readers_of(guess.plan)):
                facts = _collect_facts(guess)
                guess.begin()
                assert guess.overlap
                self._guess = guess, facts, weakref.finalize(self, guess.overlap.close)

    def replace(self, run: Pass) -> Pass:
        """The pass that is under way if it is the same as `run`, which has not begun; else that."""
        held, self._guess, self._tried = self._guess, None, False
        if not held:
            return run
        guess, facts, discard = held
        with suppress(Exception):
            if guess.overlap and not guess.overlap.error and facts == _collect_facts(run):
                discard.detach()
                return guess
        discard()
        return run


def _collect_facts(run: Pass) -> Any:
    """All that decides a pass's outputs, beyond the pipe itself."""
    prepare(run.plan)  # which notices changed files
    return (
        run.start,
        layout_of(run.plan, elastic=False),
        [(repr(node), node.info) for node in run.plan.walk()],
        [source.read_version() for source in readers_of(run.plan)],
        torch.cuda.is_initialized() and torch.cuda.current_device(),
        os.getpid(),
    )
