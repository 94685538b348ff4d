"""Results as Markdown."""

import os
import platform
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

PACKAGES = ["shardpipe", "torch", "numpy", "torchdata", "webdataset", "grain", "turboloader"]
PACKAGES += ["pyarrow", "datasets", "litdata"]


@dataclass(frozen=True)
class Result:
    """One line of the table; `met` is None where there is no target."""

    name: str
    measured: str
    ratio: str = ""
    target: str = ""
    met: bool | None = None


def rate(per_second: float, unit: str) -> str:
    for scale, prefix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if per_second >= scale:
            return f"{per_second / scale:.4g} {prefix} {unit}/s"
    return f"{per_second:.4g} {unit}/s"


def table(results: dict[str, list[Result]]) -> str:
    verdicts = {True: "met", False: "MISSED", None: ""}
    rows = [["Workload", "Contender", "Measured", "To fastest peer", "Target", "Verdict"]]
    for workload, lines in results.items():
        rows += [[workload, r.name, r.measured, r.ratio, r.target, verdicts[r.met]] for r in lines]
    return markdown(rows)


def markdown(rows: list[list[str]]) -> str:
    """A table whose first row is its header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text() if info.exists() else "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    installed = (found for name in PACKAGES for found in [*metadata.distributions(name=name)][:1])
    versions = ", ".join(f"{found.name} {found.version}" for found in installed)
    return (
        f"Hardware: {model[1] if model else platform.machine()}, {cores} cores, {memory:.0f} GiB, "
        f"{platform.system()}.\nVersions: Python {platform.python_version()}, {versions}."
    )
