"""Argument checks, and calls to users' functions that keep the results before a failure."""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from types import FunctionType
from typing import Any

from shardpipe.core.block import Block, Objects
from shardpipe.core.faults import store_fault

# Where stages are being built, if that is no line of Python.
SITE: ContextVar[str | None] = ContextVar("site", default=None)


class Interrupted(Exception):
    """A row failed with `cause`; `done` holds the results of the rows before it.

    The fault is that of the stage `fused` places before the raising one, which does its work.
    """

    def __init__(self, done: Block, cause: Exception, fused: int = 0) -> None:
        self.done, self.cause, self.fused = done, cause, fused


class Where(str):
    """A row's place as an error shows it, with the parts that `with_origin` gives."""

    origin: dict[str, Any]

    @staticmethod
    def of(text: str, source: str, file: str | None, row: int) -> "Where":
        place = Where(text)
        place.origin = {"source": source, "file": file or "", "row": row}
        return place

    @staticmethod
    def like(text: str, other: str, **changes: Any) -> "Where":
        place = Where(text)
        place.origin = {**getattr(other, "origin", {}), **changes}
        return place

    @staticmethod
    def within(place: str, source: str) -> "Where":
        return Where.like(f"{place} of source {source!r}", place, source=source)


def each(fn: Callable[..., Any], first: Sequence[Any], *others: Iterable[Any]) -> list[Any]:
    """`list(map(fn, ...))`, raising `Interrupted` on a failure."""
    done: list[Any] = []
    try:
        if others or type(fn) is not FunctionType:
            done.extend(map(fn, first, *others))
        else:  # Python calls its own functions faster than `map` can
            for item in first:
                done.append(fn(item))
    except Exception as error:
        raise Interrupted(Objects(done), error) from None
    if len(done) < len(first):
        # `map` takes that for the end of its input, and so would the user's loop.
        raise Interrupted(Objects(done), RuntimeError("the function raised StopIteration"))
    return done


def add_context(error: BaseException, context: str) -> None:
    """Put `context` where people will see it, leaving the error's type and data as they are."""
    if len(error.args) == 1 and isinstance(error.args[0], str):
        plain = error.args
        error.args = (f"{plain[0]}\n  {context}",)
        if str(error) == error.args[0]:
            return
        error.args = plain
    error.add_note(f"  {context}")


@contextmanager
def blaming(stage: str = "", where: Callable[[int], str] | None = None) -> Iterator[None]:
    """Raise a failure as itself, without the rows before it. With `where`, say where it was."""
    try:
        yield
    except Interrupted as stop:
        if where:
            add_context(stop.cause, f"in {stage}, on {where(len(stop.done))}")
        raise stop.cause from None
    except Exception as error:
        if where:
            add_context(error, f"in {stage}, on {where(0)}")
        raise


def call_site() -> str:
    """The file and line of the nearest caller outside this package."""
    if site := SITE.get():
        return site
    frame = sys._getframe(1)
    # Going by module covers a dataclass's generated __init__, which has no file.
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("shardpipe."):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def name_of(fn: Any) -> str:
    """A short name for a user's function."""
    fn = fn.func if isinstance(fn, partial) else fn
    return getattr(fn, "__name__", None) or type(fn).__name__


def integer(value: Any, name: str, least: int | None = None) -> int:
    """`value` as a plain int. `name` reads like "batch(batch_size)"."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return operator.index(value)


def function(value: Any, name: str) -> Callable[..., Any]:
    """`value`, if it can be called."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {value!r}; pass it without calling it")
    return value  # type: ignore[no-any-return]


def import_extra(module: str, extra: str) -> Any:
    """An optional package, which that extra of shardpipe installs."""
    try:
        return import_module(module)
    except ImportError as error:
        # Marked, so that `skip_errors` does not take it for a bad row.
        raise store_fault(ImportError(f"{error}; run pip install 'shardpipe[{extra}]'")) from None
