"""The `dump` command."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from shardpipe.core.chunk import Chunk
from shardpipe.core.info import ENDLESS
from shardpipe.execution.ranks.simulate import alone, first_chunks
from shardpipe.execution.run import Pass
from shardpipe.execution.sections import converted
from shardpipe.formats.records.jsonl_writer import to_lines
from shardpipe.pipe import Pipe
from shardpipe.tools.audit.origins import with_origins
from shardpipe.tools.cli import view
from shardpipe.tools.cli.columns import Tokens
from shardpipe.tools.cli.console import Console, progress, say
from shardpipe.tools.cli.target import Target, extended, named_values, replanned
from shardpipe.vision import Normalize

_SHOWN_OUTPUTS = 20
_PAGE_LINES = 500


def dump(
    console: Console,
    target: Target,
    *,
    step: int | None,
    state: str | None,
    limit: int | None,
    origin: bool,
    tokenizer: str | None,
    output: str | None,
    rows_per_file: int | None,
    overwrite: bool,
    write_options: tuple[str, ...],
) -> None:
    if state and target.epoch is not None:
        raise click.UsageError("--state says which epoch; leave out --epoch")
    if not output and (rows_per_file or overwrite or write_options):
        raise click.UsageError("--rows-per-file, --overwrite and --write-option need -o")
    if rows_per_file and (step, state, limit) != (None, None, None):
        raise click.UsageError(
            "--rows-per-file writes a whole epoch: no --step, --state or --limit"
        )
    options = named_values("--write-option", write_options)
    pipe = _shaped(target.pipe(target.share), origin, tokenizer)
    if target.epoch is not None:
        pipe = Pipe(pipe._node)
        pipe.set_epoch(target.epoch)
    if output and rows_per_file:
        bar = replanned(pipe, pipe.progress(disable=None, leave=False)._node)
        console.show("\n".join(bar.write(output, rows_per_file, overwrite=overwrite, **options)))
        return

    run = _pass(pipe, step, state)
    if output and output.lower().endswith(".png"):  # a sheet shows what the model saw in one step
        limit = 1 if limit is None and (step is not None or state) else limit
        transforms = (getattr(node, "fn", None) for node in run.plan.walk())
        if len(scales := {(t.mean, t.std) for t in transforms if isinstance(t, Normalize)}) == 1:
            options = dict(zip(("mean", "std"), scales.pop(), strict=True)) | options
    as_table = not output and (console.terminal if console.as_json is None else not console.as_json)
    size = run.plan.info.size
    if output and size == ENDLESS and limit is None:
        raise click.UsageError("this pipe is endless; pass --limit")
    total = min((n for n in (limit, size) if n not in (None, ENDLESS)), default=None)
    if capped := as_table and limit is None:
        limit = _SHOWN_OUTPUTS
    with (
        progress(total, "outputs", shown=bool(output) or not console.terminal) as advance,
        closing(_limited(run, limit, step, advance)) as chunks,
    ):
        if output:
            from shardpipe.formats.writing import output as formats
            from shardpipe.formats.writing import write

            file = formats.OutputFile(output, options)
            write.check_not_input(run.plan, [file.path])
            file.write(chunks, overwrite)
        elif not as_table:
            _print_lines(console, chunks)
        else:
            shown = _print_table(console, chunks, run, step if state else step or run.start.steps)
            if capped and shown == limit != size:
                say(f"These are the first {limit} outputs; --limit shows more.")


def _shaped(pipe: Pipe[Any], origin: bool, tokenizer: str | None) -> Pipe[Any]:
    plan = (extended(pipe, pipe.map(Tokens(tokenizer))) if tokenizer else pipe)._node
    return replanned(pipe, with_origins(plan) if origin else plan)


def _pass(pipe: Pipe[Any], step: int | None, state: str | None) -> Pass:
    plan, evened = alone(pipe._node, pipe._session.find_ranks)
    if evened:
        say(f'uneven="{evened}" needs the other ranks, so this stream ends where its own rows do.')
    pipe = replanned(pipe, plan)
    if state:
        try:
            saved = json.loads(Path(state).read_bytes())
        except ValueError as error:
            raise ValueError(f"{state} is not Pipe.state_dict() as JSON: {error}") from None
        pipe.load_state_dict(saved)
    if step is not None:
        size = pipe._session.whole_run().info.size
        if step and size is not None and step >= size:
            raise IndexError(f"--step {step} is past the end: this rank has {size:,} steps")
        pipe.seek(step)
    return Pass(plan, pipe._session.epochs.peek(), pipe._session.find_ranks, None)


def _limited(
    run: Pass, limit: int | None, step: int | None, advance: Callable[[int], object]
) -> Generator[Chunk, None, None]:
    left, empty = ENDLESS if limit is None else limit, True
    with closing(first_chunks(run, limit)) as chunks:
        for chunk in chunks:
            yield (chunk := chunk.cut(0, min(len(chunk), left)))
            left, empty = left - len(chunk), False
            advance(len(chunk))
    if step and left and empty:
        raise IndexError(f"--step {step} is past the end of this rank's stream")


def _print_lines(console: Console, chunks: Iterable[Chunk]) -> None:
    def put(lines: bytes) -> bool:
        return console.show(lines.decode()[:-1]) if console.terminal else console.write(lines)

    for chunk in chunks:
        try:
            parts: Iterable[bytes] = [to_lines(chunk.block)]
        except (TypeError, ValueError):  # the rows before the bad one still come out
            rows = (chunk.cut(row, row + 1) for row in range(len(chunk)))
            parts = converted(rows, to_lines, 0, "dump")
        if not all(map(put, parts)):
            return


def _print_table(console: Console, chunks: Iterable[Chunk], run: Pass, first: int | None) -> int:
    """Returns the number of outputs shown."""
    batched = any(node.traits.kind == "batch" for node in run.plan.walk())
    width, count = shutil.get_terminal_size().columns, 0
    lines: list[dict[str, str]] = []
    try:
        for output in (row for chunk in chunks for row in chunk.block.rows()):
            step = f"+{count}" if first is None else str(first + count)
            lines += ({view.STEP: step, **line} for line in view.lines_of(output, batched))
            count += 1
            if len(lines) >= _PAGE_LINES:
                full, lines = lines, []
                if not console.show(view.page(full, width) + ""):
                    break
    finally:
        if lines:
            console.show(view.page(lines, width))
    return count
