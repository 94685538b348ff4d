"""What every command shares: data alone on stdout, errors as one line, bars on a terminal."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import wraps
from typing import Any, BinaryIO

import click


def printable(text: str) -> str:
    """Escape what a terminal could take for a command. JSON stays JSON."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)


def nearby(path: str) -> str:
    """Without the current folder before it."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


class Console:
    def __init__(self, out: BinaryIO, as_json: bool | None) -> None:
        self._out, self.terminal, self.as_json = out, out.isatty(), as_json

    def write(self, data: bytes) -> bool:
        """False once the reader has left."""
        try:
            self._out.write(data)
            self._out.flush()
        except BrokenPipeError:
            return False
        return True

    def show(self, text: object) -> bool:
        return self.write("".join(f"{printable(x)}\n" for x in str(text).split("\n")).encode())

    def report(self, facts: Any, text: object) -> None:
        self.show(json.dumps(facts) if self.as_json else text)


def say(message: str) -> None:
    click.echo(printable(message), err=True)


@contextmanager
def progress(total: int | None, unit: str, shown: bool = True) -> Iterator[Callable[[int], object]]:
    if not (shown and sys.stderr.isatty()):
        yield int
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=f" {unit}", unit_scale=True, leave=False) as bar:
        yield bar.update


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a `Console` and the flag `--traceback`."""

    @click.option("--traceback", is_flag=True, help="Show where an error was raised.")
    @wraps(command)
    def run(traceback: bool, as_json: bool | None, **options: Any) -> None:
        if not sys.stderr.isatty():
            os.environ.setdefault("TQDM_DISABLE", "1")
        try:
            # What the user's code prints is not data, even from C or from another process.
            with _closed_quietly(os.dup(1)) as out, redirect_stdout(sys.stderr):
                os.dup2(2, 1)
                command(Console(out, as_json), **options)
        except click.ClickException:
            raise
        except Exception as error:
            if traceback:
                raise
            notes = [note for note in getattr(error, "__notes__", []) if "\n" not in note]
            words = " ".join([f"{type(error).__name__}: {error}", *notes]).split()
            raise click.ClickException(printable(" ".join(words))) from None

    return run


@contextmanager
def _closed_quietly(descriptor: int) -> Iterator[BinaryIO]:
    out = os.fdopen(descriptor, "wb")
    try:
        yield out
    finally:
        with suppress(BrokenPipeError):
            out.close()


class Commands(click.Group):
    """A mistake in the arguments is one line too."""

    def make_context(self, *args: Any, **options: Any) -> click.Context:
        with _without_usage():
            return super().make_context(*args, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with _without_usage():
            return super().invoke(ctx)


@contextmanager
def _without_usage() -> Iterator[None]:
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        raise click.UsageError(printable(error.format_message())) from None
