"""Keeping a pipe and Lightning's training loop at one place. Lightning has no hook for it.

The loop tells no dataset the epoch, loads a loader's state only at times, and ends an epoch when
its own count of steps, which was saved in steps of the old size, reaches the loader's new `len`.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import length_hint
from typing import TYPE_CHECKING, Any

from shardpipe.runtime.callers import LIGHTNING, locals_of
from shardpipe.runtime.state import Place

if TYPE_CHECKING:
    from shardpipe.runtime.session import Session


def catch_up(session: Session) -> str | None:
    """If Lightning is opening this pipe to train, agree with it on the place, or say why not."""
    setup, run = (locals_of(f"{LIGHTNING}.loops.fit_loop", name) for name in ("setup_data", "run"))
    call = setup or run
    if not (call and locals_of(f"{LIGHTNING}.utilities.combined_loader", "__iter__")):
        return None
    loop, ledger = call["self"], session._ledger
    if loop.trainer.validating:
        return None
    if not run:
        # `estimated_stepping_batches` opens the loaders too early to be given a state.
        if (locals_of(f"{LIGHTNING}.trainer.trainer", "_run") or {}).get("ckpt_path"):
            _before(loop, "run", ledger.bookmark(), lambda: setattr(loop, "_combined_loader", None))
    elif setup and loop.restarting:
        return _resume(loop, session)
    elif ledger.untouched and (epoch := loop.epoch_progress.current.processed):
        ledger.put(Place(epoch))
    return None


def _resume(loop: Any, session: Session) -> str | None:
    ledger, loader = session._ledger, _loader(loop, session)
    batches, epochs = loop.epoch_loop.batch_progress, loop.epoch_progress.current
    within, over = epochs.started > epochs.processed, batches.is_last_batch
    rows, stateful = getattr(loader, "batch_size", None) or 1, hasattr(loader, "state_dict")
    if unloaded := ledger.untouched:
        seeks = within and not over and loader is not None and not stateful and session.plan.indexed
        steps = batches.current.processed * rows if seeks else 0
        ledger.put(Place(epochs.processed + (within and over), steps=steps))
    if not over:
        counts = loader is not None and ledger.peek().begun
        return _recount(batches, loader, session) if counts else None
    after_batch = batches.total.completed == batches.total.processed
    if after_batch and within:
        # The loop has the old epoch to end, and then drops this pass, which may be read ahead.
        _before(loop, "on_advance_end", ledger.bookmark())
    elif stateful and unloaded:
        # Its workers resume at the old epoch's end, which the loop would take for the new epoch.
        _before(loop, "on_run_start", ledger.bookmark(), lambda: iter(loop._data_fetcher))
    if after_batch and not within:
        batches.reset_on_run()  # or under `max_steps` the new epoch would end after one batch
    elif loader is not None:
        batches.current.increment_by(len(loader) - batches.current.ready)
    return None


def _recount(batches: Any, loader: Any, session: Session) -> str | None:
    """Make the loop's count of this epoch's steps leave room for those that remain."""
    if (left := session.left()) is not None:
        rows = getattr(loader, "batch_size", None) or 1
        steps = left // rows if getattr(loader, "drop_last", False) else -(-left // rows)
        batches.current.increment_by(len(loader) - steps - batches.current.ready)
    elif session.saved_length not in (None, session.length()):
        return (
            f"this stream had {session.saved_length} outputs an epoch when Lightning saved it and "
            f"has {session.length()} now, so Lightning would end the epoch at the wrong step. "
            "Resume with those ranks and batch sizes, or from the end of an epoch"
        )
    return None


def _loader(loop: Any, session: Session) -> Any:
    """The loader of the session's pipe, if its length is that of the loop's epochs."""
    combined = loop._combined_loader
    steps = (min if combined._mode == "min_size" else max)(combined.limits)
    for loader in combined.flattened:
        pipe = getattr(loader, "dataset", loader)
        if getattr(pipe, "_session", None) is session:
            return loader if length_hint(loader, -1) == steps else None
    return None


def _before(loop: Any, method: str, *actions: Callable[[], object]) -> None:
    call = getattr(loop, method)

    def once() -> None:
        vars(loop).pop(method, None)
        for action in actions:
            action()
        call()

    setattr(loop, method, once)
