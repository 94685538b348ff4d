"""The `shardpipe` command. It imports torch only once a command needs it."""

from __future__ import annotations

import os
import sys
from contextlib import redirect_stdout
from itertools import islice

import click


@click.group()
@click.version_option(package_name="shardpipe")
def main() -> None:
    """Look at what a pipeline delivers."""


@main.command()
@click.argument("target")
@click.option("--limit", type=click.IntRange(min=0), help="Stop after this many outputs.")
@click.option("--length", type=click.IntRange(min=1), help="Tokens in a row of a token file.")
@click.option("--dtype", default="uint16", show_default=True, help="The type of bare tokens.")
@click.option("--traceback", is_flag=True, help="Show where an error was raised.")
def dump(target: str, limit: int | None, length: int | None, dtype: str, traceback: bool) -> None:
    """Print each output of TARGET as a line of JSON.

    TARGET is a data path or pattern, or FILE.py:NAME or MODULE:NAME for a Pipe or a function
    that returns one.
    """
    from shardpipe.cli.jsonl import to_json
    from shardpipe.cli.target import load_target

    try:
        # What the user's code prints is not data, even from C or from another process.
        with open(os.dup(1), "wb") as out, redirect_stdout(sys.stderr):
            os.dup2(2, 1)
            for output in islice(load_target(target, length, dtype), limit):
                out.write(to_json(output) + b"\n")
    except BrokenPipeError:
        raise  # click ends quietly
    except Exception as error:
        if traceback:
            raise
        notes = [note for note in getattr(error, "__notes__", []) if "\n" not in note]
        lines = [f"{type(error).__name__}: {error}", *notes]
        raise click.ClickException(" ".join(" ".join(lines).split())) from None
