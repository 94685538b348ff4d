"""Keeping a pipe and Lightning's training loop at one place.

The loop tells no dataset the epoch, loads a loader's state only at times, and ends an epoch when
its own count of steps, which was saved in steps of the old size, reaches the loader's new `len`.
No hook runs between its restoring that count and its reading the first batch. So a pipe finds the
loop on the call stack as it is opened, and adds callbacks for whatever can wait for a hook.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from importlib import import_module
from operator import length_hint
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.utils.data import DataLoader

from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Transient
from shardpipe.execution.run import Pass
from shardpipe.integrations.callers import LIGHTNING, called_from, locals_of
from shardpipe.plan.bind import Binding
from shardpipe.plan.sharding import ShardSpec
from shardpipe.state.format import ResumePoint

if TYPE_CHECKING:
    from shardpipe.session import Session

_COMBINED = f"{LIGHTNING}.utilities.combined_loader"


def reads_ahead() -> bool:
    """Whether the consumer stays one output ahead of its steps, as Lightning does with no `len`."""
    found = locals_of(f"{LIGHTNING}.loops.fetchers", "__next__")
    fetcher: Any = found and found["self"]
    return bool(getattr(fetcher, "prefetch_batches", 0)) and fetcher.length is None


class Opening(NamedTuple):
    """Where a pipe that a user's dataset hides from the loop is to start, or why it cannot."""

    epoch: int
    objection: str | None = None


def find_opening() -> Opening | None:
    """If Lightning is opening a loader to train. A forked worker has its parent's call stack."""
    loop, _, run = _find_loop()
    if not (loop and locals_of(_COMBINED, "__iter__", "__next__")):
        return None
    batches, epoch, within, over = _find_progress(loop)
    stateful = any(hasattr(loader, "state_dict") for loader in loop._combined_loader.flattened)
    if not run and _has_checkpoint():
        cause = "estimated_stepping_batches has started the workers before the checkpoint's load"
    elif (
        loop.epoch_loop.restarting
        and within
        and batches.current.processed
        and not (over or stateful)
    ):
        cause = "this checkpoint is from inside an epoch"
    else:
        # After a batch's last hook, the loop opens the old epoch once more before it ends that.
        ended = within and over and batches.total.completed < batches.total.processed
        return Opening(epoch + ended)
    return Opening(
        0,
        f"{cause}, and a pipe within your own dataset has been given no state, so rows would be "
        "repeated. Give Lightning pipe.loader(), or save the pipe's state yourself; to go on from "
        "this checkpoint, call set_epoch() first",
    )


def _find_loop() -> tuple[Any, bool, bool]:
    """The training loop that is calling, and whether it is setting up its data, and running."""
    setup, run = (locals_of(f"{LIGHTNING}.loops.fit_loop", name) for name in ("setup_data", "run"))
    loop = (call := setup or run) and call["self"]
    return loop and not loop.trainer.validating and loop, bool(setup), bool(run)


def _find_progress(loop: Any) -> tuple[Any, int, bool, bool]:
    """Its counts of batches, its epoch, and whether that has begun, and has had its last batch."""
    batches, epochs = loop.epoch_loop.batch_progress, loop.epoch_progress.current
    return batches, epochs.processed, epochs.started > epochs.processed, batches.is_last_batch


def _has_checkpoint() -> bool:
    return bool((locals_of(f"{LIGHTNING}.trainer.trainer", "_run") or {}).get("ckpt_path"))


def catch_up(session: Session) -> str | None:
    """If Lightning is opening this pipe to train, agree with it on the place, or say why not."""
    (loop, setup, run), tracker = _find_loop(), session.epochs
    if not (loop and (opening := find_opening())):
        return None
    (key, loader), objection = _find_loader(loop, session), None
    if run and loader is None and opening.objection and not tracker.steered:
        return opening.objection
    # A dataset whose `__iter__` is a generator opens the pipe only for its first batch.
    if not (tracker.untouched or locals_of(_COMBINED, "__iter__")):
        return None
    if not run:
        # `estimated_stepping_batches` opens the loaders too early to be given a state.
        if _has_checkpoint():
            _add_callback(
                loop, "on_train_start", "set up", partial(_set_up_again, loop), first=True
            )
            _add_callback(loop, "on_train_start", session, tracker.bookmark(), first=True)
    elif setup and loop.restarting:
        objection = _resume(loop, session, key, loader)
    else:
        tracker.begin_at(loop.epoch_progress.current.processed)
    if loader is not None and not hasattr(loader, "state_dict"):
        _add_to_checkpoints(loop, session, key, loader)
    return objection or _check_read_ahead(loop, session, loader, setup and run and loop.restarting)


def _resume(loop: Any, session: Session, key: str, loader: Any) -> str | None:
    tracker, combined = session.epochs, loop._combined_loader
    batches, epoch, within, over = _find_progress(loop)
    if unloaded := tracker.untouched:
        if over or loader is None:
            tracker.put(ResumePoint(epoch + (within and over)))
        elif objection := _restore(loop, session, key, loader):
            return objection
    if length_hint(loader, -1) != (min if combined._mode == "min_size" else max)(combined.limits):
        loader = None  # something else decides where the loop's epochs end
    if not over:
        counts = loader is not None and tracker.peek().begun
        return _recount(batches, loader, session) if counts else None
    after_batch = batches.total.completed == batches.total.processed
    if after_batch and within:
        # The loop has the old epoch to end, and then drops this pass, which may be read ahead.
        _add_callback(loop, "on_train_epoch_end", session, tracker.bookmark(), first=True)
    elif unloaded and hasattr(loader, "state_dict"):
        # Its workers resume at the old epoch's end, which the loop would take for the new epoch.
        _add_callback(loop, "on_train_start", session, tracker.bookmark(), first=True)
        _add_callback(loop, "on_train_start", "reopen", lambda: iter(loop._data_fetcher))
    if after_batch and not within:
        batches.reset_on_run()  # or under `max_steps` the new epoch would end after one batch
    elif loader is not None:
        batches.current.increment_by(len(loader) - batches.current.ready)
    return None


def _recount(batches: Any, loader: Any, session: Session) -> str | None:
    """Make the loop's count of this epoch's steps leave room for those that remain."""
    if (left := session.left()) is not None:
        rows = _rows(loader)
        steps = left // rows if getattr(loader, "drop_last", False) else -(-left // rows)
        batches.current.increment_by(len(loader) - steps - batches.current.ready)
    elif session.saved_length not in (None, session.length()):
        return (
            f"this stream had {session.saved_length} outputs an epoch when Lightning saved it and "
            f"has {session.length()} now, so Lightning would end the epoch at the wrong step. "
            "Resume with those ranks and batch sizes, or from the end of an epoch"
        )
    return None


def _restore(loop: Any, session: Session, key: str, loader: Any) -> str | None:
    """Go on inside an epoch, of which no loader has given the pipe a state."""
    batches, epoch, within, _ = _find_progress(loop)
    steps, noted = batches.current.processed * within, hasattr(batches.current, key)
    try:
        if state := vars(batches.current).pop(key, None):
            session.load_state_dict(state)
        elif not steps or (hasattr(loader, "state_dict") and not noted):
            session.epochs.put(ResumePoint(epoch))
        elif not noted and _in_order(session, loader):  # the count is all that was saved
            session.epochs.put(ResumePoint(epoch, steps=steps * _rows(loader)))
        else:
            return (
                f"this checkpoint is from step {steps} of an epoch, and its DataLoader could not "
                "tell how far the pipe had come, so rows would be repeated. Give Lightning "
                "pipe.loader(), which can; to go on from this checkpoint, call set_epoch() first"
            )
    except ValueError as error:  # as workers are being started, nobody would hear it
        return str(error)
    return None


def _add_to_checkpoints(loop: Any, session: Session, key: str, loader: Any) -> None:
    """Save the place of a loader that has no state among the loop's counts, which restores it."""
    start, batches = session.epochs.peek(), loop.epoch_loop.batch_progress
    first = batches.current.processed if start.begun else 0

    def save(checkpoint: dict[str, Any]) -> None:
        counts = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
        counts[key] = None
        if _in_order(session, loader):
            run, rows = Pass(session.plan, start, session.find_ranks, None), _rows(loader)
            outputs, size = (counts["processed"] - first) * rows, run.plan.info.size or 0
            run.cursor, run.used = int, min(outputs, size)
            state = session.state_at(run)  # on every rank, as it may gather
            counts[key] = state if outputs < size + rows else None  # or the loop has cycled it

    _add_callback(loop, "on_save_checkpoint", key, save)


def _in_order(session: Session, loader: Any) -> bool:
    """Whether the loader's steps are the pipe's outputs in turn, so that their count is a place."""
    if not isinstance(loader, DataLoader):
        return False
    worker = ShardSpec(loader.num_workers or 1, 0)
    ordered = session.plan.info.indexed and (worker.total == 1 or loader.in_order)
    return ordered and not Binding(session.plan, session.find_ranks, worker).dealt


def _check_read_ahead(loop: Any, session: Session, loader: Any, resuming: bool) -> str | None:
    """The loop reads a batch ahead of a loader with no `len`, which torchdata's counts as used."""
    fetcher, (_, epoch, within, over) = loop._data_fetcher, _find_progress(loop)
    hidden = getattr(loader, "num_workers", 0) or _rows(loader) > 1  # the pipe cannot take it back
    ahead = hidden and getattr(fetcher, "prefetch_batches", 0) and called_from("torchdata")
    if not ahead or length_hint(loader, -1) >= 0:
        return None
    if session.plan.info.size == ENDLESS:  # it has no last batch to look out for
        fetcher.prefetch_batches = 0
        return None
    problem = (
        "Lightning reads a batch ahead of a StatefulDataLoader that has no len(), so a resume "
        "inside an epoch would lose that batch. Give it pipe.loader(...), with the same arguments"
    )
    if resuming and within and not over:
        return f"{problem}, and start from the end of an epoch"
    if not epoch and loop.trainer.checkpoint_callbacks:
        logging.getLogger("shardpipe").warning("%s", problem)
    return None


def _find_loader(loop: Any, session: Session) -> tuple[str, Any]:
    """The loader of the session's pipe, unless another dataset hides it, and a name for it."""
    for number, loader in enumerate(loop._combined_loader.flattened):
        if getattr(getattr(loader, "dataset", loader), "_session", None) is session:
            return f"shardpipe {number}", loader
    return "", None


def _rows(loader: Any) -> int:
    return getattr(loader, "batch_size", None) or 1


def _add_callback(
    loop: Any, hook: str, key: object, action: Callable[..., object], first: bool = False
) -> None:
    """Call `action` at every save, or once at another hook. It replaces any of the same key."""
    trainer, name = loop.trainer, (hook, key)
    package = import_module(type(trainer.state).__module__.partition(".trainer")[0])
    held = Transient({name: action})  # a trainer must still pickle
    callback = package.callbacks.LambdaCallback(**{hook: partial(_call_held, held)})
    callback.shardpipe = held
    others = [each for each in trainer.callbacks if name not in getattr(each, "shardpipe", ())]
    trainer.callbacks = [callback, *others] if first else [*others, callback]


def _call_held(held: Transient, trainer: Any, module: Any, *arguments: Any) -> None:
    for (hook, _), action in list(held.items()):
        if hook != "on_save_checkpoint":
            held.clear()
        action(*arguments)


def _set_up_again(loop: Any) -> None:
    """The callbacks that this adds are too late for the hook that is running, so it calls them."""
    loop._combined_loader = None
    loop.setup_data()
    for callback in loop.trainer.callbacks:
        if hasattr(callback, "shardpipe"):
            callback.on_train_start(loop.trainer, None)
