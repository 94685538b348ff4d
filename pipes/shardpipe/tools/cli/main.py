"""The `shardpipe` command's arguments. It imports torch only once a command needs it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from importlib import import_module
from typing import Any

import click

from shardpipe.tools.cli.console import Commands, Console, guarded

Command = Callable[..., None]
COUNT, POSITIVE = click.IntRange(min=0), click.IntRange(min=1)
_TARGET = """TARGET is a data path, pattern or URL; a recipe in TOML, YAML or JSON; or FILE.py:NAME
or MODULE:NAME for a Pipe or for a function that returns one."""


def option(
    name: str, kind: Any, metavar: str, help: str, **more: Any
) -> Callable[[Command], Command]:
    return click.option(*name.split(), type=kind, metavar=metavar, help=help, **more)


def _load(module: str) -> Any:
    return import_module(f"shardpipe.tools.cli.{module}")


WORLD_SIZE = option("--world-size", POSITIVE, "W", "Ranks, in place of what the pipe would find.")
RANK = option("--rank", COUNT, "R", "The rank to be; 0 by default.")
EPOCH = option("--epoch", COUNT, "E", "The epoch, from 0; by default the pipe's own.")
JSON = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_READING = [
    option("--columns", str, "A,B", "Keep only these columns.", multiple=True),
    option("--shuffle", int, "SEED", "Shuffle the target."),
    option("--batch-size", POSITIVE, "B", "Batch the target."),
    option("--length", POSITIVE, "N", "Tokens in a row of a token file."),
    option("--dtype", str, "TYPE", "The type of bare tokens; uint16 by default."),
    option("--option options", str, "NAME=VALUE", "For the reader; JSON or text.", multiple=True),
]


def targeted(required: bool = True) -> Callable[[Command], Command]:
    """Turn TARGET and the options that shape it into one `Target`."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(console: Console, target: str | None, **options: Any) -> None:
            from shardpipe.tools.cli.target import Target

            names = {own.name for own in fields(Target)} & options.keys()
            reading = {name: options.pop(name) for name in names}
            command(console, None if target is None else Target(target, **reading), **options)

        whole = guarded(run)
        for add in reversed(_READING):
            whole = add(whole)
        return click.argument("target", type=click.Path(readable=False), required=required)(whole)

    return decorate


@click.group(cls=Commands, epilog=_TARGET, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="shardpipe")
def main() -> None:
    """Look at what a pipeline delivers."""


@main.command(epilog=_TARGET)
@WORLD_SIZE
@RANK
@EPOCH
@option("--step", COUNT, "S", "Start at this output; the first is 0.")
@option("--state", click.Path(exists=True, dir_okay=False), "FILE", "Start at this JSON state.")
@option("--limit", COUNT, "N", "Stop after this many outputs.")
@click.option("--origin", is_flag=True, help="Add the files and rows that each came from.")
@option("--tokenizer", str, "NAME", "Add the text of input_ids, or the input_ids of text.")
@click.option("--json/--table", "as_json", default=None, help="By default a terminal gets a table.")
@option("-o --output", click.Path(readable=False), "OUT", "Write in the format of OUT's suffix.")
@option("--rows-per-file", POSITIVE, "N", "Write OUT in numbered parts.")
@click.option("--overwrite", is_flag=True, help="Replace what is at OUT.")
@option("--write-option write_options", str, "NAME=VALUE", "For OUT's format.", multiple=True)
@targeted()
def dump(*args: Any, **options: Any) -> None:
    """Print or write the outputs of any rank, from any step."""
    _load("dumping").dump(*args, **options)


@main.command(epilog=_TARGET)
@WORLD_SIZE
@RANK
@option("--steps", COUNT, "N", "Add each source's rows, tokens and epochs after this many steps.")
@JSON
@targeted()
def explain(*args: Any, **options: Any) -> None:
    """Show the stages, their lengths and shapes, and the guarantees."""
    _load("reports").explain(*args, **options)


@main.command(epilog=_TARGET)
@WORLD_SIZE
@option("--workers", COUNT, "K", "A DataLoader's workers on each rank.", default=0)
@EPOCH
@option("--steps", POSITIVE, "N", "Check only this many steps.")
@JSON
@targeted()
def check(*args: Any, **options: Any) -> None:
    """Count the rows and steps of all ranks; exit with 1 on a fault."""
    _load("reports").check(*args, **options)


@main.command(epilog=_TARGET)
@option("--row", COUNT, "N", "The row's number in its source; the first is 0.", required=True)
@option("--file", str, "PATH", "Count --row within the file whose path ends so.")
@option("--source", str, "NAME", "Its name in a mix, or its number, if there are several.")
@WORLD_SIZE
@EPOCH
@option("--steps", POSITIVE, "N", "Search only this many steps.")
@JSON
@targeted()
def locate(*args: Any, **options: Any) -> None:
    """Find the step and the rank that get a row."""
    _load("reports").locate(*args, **options)


@main.command(epilog=_TARGET)
@WORLD_SIZE
@RANK
@option("--steps", POSITIVE, "N", "Outputs to time; 100 by default.", default=100)
@JSON
@targeted()
def profile(*args: Any, **options: Any) -> None:
    """Time each stage, and name the slowest."""
    _load("reports").profile(*args, **options)


@main.command(epilog=_TARGET)
@option("--to", str, "URL", "Build a portable index in this folder, for index=URL.")
@click.option("--show", is_flag=True, help="List each file's index.")
@click.option("--clear", is_flag=True, help="Empty the cache first.")
@JSON
@targeted(required=False)
def index(*args: Any, **options: Any) -> None:
    """Build TARGET's indexes, and show or clear the cache."""
    _load("reports").index(*args, **options)


@main.command()
@click.argument("text", metavar="SHAPE[:STRIDE]")
@JSON
@guarded
def layout(*args: Any, **options: Any) -> None:
    """Print a layout such as "(4,3):(1,4)" as a grid."""
    _load("reports").layout(*args, **options)
