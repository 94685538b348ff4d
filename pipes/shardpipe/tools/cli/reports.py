"""The commands that answer a question, in words or as JSON."""

from __future__ import annotations

import ast
import sys
from dataclasses import asdict
from typing import Any

import click
import torch

from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node
from shardpipe.core.protocols import preparing
from shardpipe.execution.ranks.simulate import alone, simulate_rank
from shardpipe.index import Layout
from shardpipe.pipe import Pipe
from shardpipe.plan.bind import Binding
from shardpipe.plan.sharding import WHOLE
from shardpipe.plan.topology import find_ranks
from shardpipe.pretty import Doc, vcat
from shardpipe.storage import cache
from shardpipe.storage.indexes import cached
from shardpipe.storage.indexes.building import building
from shardpipe.storage.remote import redacted
from shardpipe.tools.audit import find
from shardpipe.tools.audit.check import ENDLESS_STEPS, Check
from shardpipe.tools.cli.console import Console, nearby, progress
from shardpipe.tools.cli.target import Target
from shardpipe.tools.preview import Preview
from shardpipe.tools.tables import table

_LISTED_OFFSETS = 2**20


def _project(pipe: Pipe[Any], steps: int) -> dict[str, dict[str, Any]]:
    """`consumed()` after so many steps from the start of the run."""
    later: Pipe[Any] = Pipe(pipe._node)
    epochs, steps = divmod(steps, later._session.bound().info.size or ENDLESS)
    later.set_epoch(epochs)
    later.advance(steps)
    return later.consumed()


def _tabulate_use(used: dict[str, dict[str, Any]], steps: int) -> Doc:
    rows = [
        (
            name,
            f"{own['rows']:,}",
            f"{own.get('tokens', 0):,}" * ("tokens" in own),
            f"{own['epochs']:.3f}",
        )
        for name, own in used.items()
    ]
    return table((f"after {steps:,} steps", "rows", "tokens", "epochs"), rows, "<>>>")


def explain(console: Console, target: Target, steps: int | None) -> None:
    pipe = target.pipe(target.share)
    text = pipe.explain()
    used = None if steps is None else _project(pipe, steps)
    if not console.as_json:
        text += f"\n\n{_tabulate_use(used, steps or 0)}" if used else ""
        return console.report(None, text)
    plan, preview = pipe._session.bound(), Preview()

    def facts(node: Node) -> dict[str, Any]:
        return {
            "stage": repr(node),
            "site": node.site,
            "outputs": None if node.info.size == ENDLESS else node.info.size,
            "endless": node.info.size == ENDLESS,
            "indexed": node.info.indexed,
            "output": preview.describe(node)[0],
            "inputs": len(node.inputs),
        }

    notes = text.partition("\n\n")[2].replace("\n ", " ").splitlines()
    report = {
        "stages": list(map(facts, plan.walk())),
        "notes": [" ".join(n.split()) for n in notes],
    }
    console.report(report | ({"consumed": used} if used else {}), text)


def check(console: Console, target: Target, workers: int, steps: int | None) -> None:
    shares = target.ranks()
    job = Check(len(shares), workers, target.find_epoch(shares[0]), steps)
    with progress(None, "steps") as advance:
        for share in shares:
            if not job.add(target.unplaced(share)._node, advance):
                break
    report = job.report()
    console.report(report, _checked(report))
    if not report["ok"]:
        sys.exit(1)


def _checked(report: dict[str, Any]) -> Doc:
    doc, lines = Doc(), []
    if rows := report["sources"]:
        counts = "rows", "delivered", "missing", "repeated", "left_out"
        header = "source", *(name.replace("_", " ") for name in counts), "read factor"
        cells = (
            (row["source"], *(f"{row[name]:,}" for name in counts), f"{row['read_factor']:.2f}")
            for row in rows
        )
        doc = table(header, cells, "<>>>>>>") + ""
        least, most = min(report["steps"]), max(report["steps"])
        spread = f"{least:,}" if least == most else f"{least:,} to {most:,}"
        lines.append(f"steps: {spread} on each of {report['world_size']} ranks")
    for row in rows:
        if row["because"]:
            meant = [f"{row[k]:,} {k.replace('_', ' ')}" for k in ("left_out", "reused") if row[k]]
            stages = ", ".join(row["because"])
            lines.append(f"on purpose: {row['source']} has {' and '.join(meant)} by {stages}")
    lines += (
        "mix: {source} has {share:.2%}, from {least_on_a_rank:.2%} to {most_on_a_rank:.2%} "
        "on a rank".format(**part)
        for part in report["mixture"]
    )
    if report["padded_rows"]:
        lines.append(f"padding: {report['padded_rows']:,} rows, flagged")
    faults = [f"fault: {fault}" for fault in report["faults"]]
    return doc + vcat([*lines, *report["notes"], *(faults or ["no faults"])])


def locate(
    console: Console,
    target: Target,
    row: int,
    file: str | None,
    source: str | None,
    steps: int | None,
) -> None:
    shares = target.ranks()
    epoch = target.find_epoch(shares[0])
    plans = [alone(target.pipe(share)._node, simulate_rank(share))[0] for share in shares]
    bound = [Binding(p, simulate_rank(s), None).plan for p, s in zip(plans, shares, strict=True)]
    first = bound[0]
    wanted = find.wanted(first, row, source, file)
    if once := first.info.size == ENDLESS and not steps:
        far = find.ENDLESS_ROWS // (first.info.rows_per_output * len(shares)) + 1
        steps = far if first.info.indexed else 100 * ENDLESS_STEPS[False]
    whole = max(sys.maxsize if plan.info.size is None else plan.info.size for plan in bound)
    steps = min(steps or whole, whole)
    total = steps * len(shares) if first.info.indexed and first.info.size != ENDLESS else None
    with progress(total, "steps") as advance:
        search = find.search if first.info.indexed else find.search_streams
        hits = search(
            bound if first.info.indexed else plans, wanted, find.Span(epoch, steps, once), advance
        )
    if not hits:
        span = f"the first {steps:,} steps of " * (steps < whole)
        raise click.ClickException(f"no rank gets {wanted.place!r} in {span}epoch {epoch}")
    facts = {"place": wanted.place, "epoch": epoch, "hits": [hit._asdict() for hit in hits]}
    place = nearby(wanted.place)
    lines = (f"{place}: epoch {epoch}, step {step}, rank {rank}" for step, rank in hits)
    console.report(facts, vcat(lines))


def profile(console: Console, target: Target, steps: int) -> None:
    times = target.pipe(target.share).profile(steps)
    console.report({**asdict(times), "bottleneck": times.bottleneck.stage}, times)


def index(console: Console, target: Target | None, to: str | None, show: bool, clear: bool) -> None:
    if clear:
        cache.clear()
    if to:
        return _build_index(console, target, to)
    if target:
        _prepare(target)
    listed, usage = sorted(cached.listed()), cache.usage()
    facts = {
        "folder": str(cache.folder()),
        "bytes": usage,
        "indexes": [{"file": file, "kind": kind, "bytes": size} for file, kind, size in listed],
    }
    rows = [(file, kind.partition(" ")[0], f"{size:,}") for file, kind, size in listed]
    doc = table(("file", "kind", "bytes"), rows, "<<>") + "" if show and rows else Doc()
    doc += f"{cache.folder()} has the indexes of {len({own[0] for own in listed}):,} files"
    doc += ", ".join(f"{name}: {size:,} bytes" for name, size in usage.items())
    console.report(facts, doc)


def _prepare(target: Target) -> None:
    plan = target.pipe(WHOLE)._session.bound()
    with preparing(plan):
        _ = plan.info  # packs count their documents for it


def _build_index(console: Console, target: Target | None, url: str) -> None:
    if not target:
        raise click.UsageError("--to needs a TARGET")
    with building(url) as builds:
        _prepare(target.with_index(url))
    if len(builds) != 1:
        raise ValueError(
            f"{len(builds)} of the readers in {target.text} have index={redacted(url)!r}; "
            "give it to exactly one, whose index is then built"
        )
    (build,) = builds
    if find_ranks().share.id == 0:
        build.save()
    where = build.catalog.location.path.rstrip("/")
    facts = {"index": where, "files": len(build), "scans": build.scanned}
    doc = Doc() + f"{where} indexes {len(build):,} files; this process made {build.scanned:,} scans"
    console.report(facts, doc)


def layout(console: Console, text: str) -> None:
    try:
        shape, *stride = (ast.literal_eval(part.strip()) for part in text.split(":", 1))
    except (SyntaxError, ValueError):
        raise click.UsageError(f'a layout looks like "(4,3):(1,4)", got {text!r}') from None
    made = Layout(shape, *stride)
    facts = {"shape": made.shape, "stride": made.stride, "size": made.size()}
    if console.as_json and made.size() <= _LISTED_OFFSETS:
        facts["offsets"] = made(torch.arange(made.size(), device="cpu")).tolist()  # type: ignore[assignment]
    console.report(facts, made)
