"""Whether `write` has finished a data set, so that no reader takes some of its parts for all."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from shardpipe.storage.atomic import save

_PART = re.compile(r"(.*)-\d{5,}(\.[^-/]+)", re.DOTALL)
_NAME = "progress"
_MARK = re.compile(r"(\w+)-(\d+)-ranks-(\d+)\.(begun|done)")
MARKS = ".*.parts/*-ranks-*"  # a pattern for all those in a folder


def receipts_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.parts")


def index_beside(path: str) -> str | None:
    """If this is a part, the way from its folder to the index of all the parts."""
    if not (match := _PART.fullmatch(path.rpartition("/")[2])) or match[1].endswith("-of"):
        return None
    return f"{receipts_of(Path(match[1] + match[2].replace('.bin', '.idx')))}/index"


class Progress(NamedTuple):
    plan: str
    ranks: int
    left: list[int]  # the ranks that have not finished

    @staticmethod
    def of(receipts: Path) -> Progress:
        try:
            return Progress(**json.loads((receipts / _NAME).read_bytes()))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return Progress("", 0, [])

    def save(self, receipts: Path) -> None:
        if self != Progress.of(receipts):
            save(receipts / _NAME, json.dumps(self._asdict()).encode())


class Mark(NamedTuple):
    """An empty file that stands for a rank's part in `Progress`, in a store, which has no locks."""

    plan: str
    ranks: int
    rank: int
    done: bool

    def __str__(self) -> str:
        return f"{self.plan}-{self.ranks}-ranks-{self.rank}.{'done' if self.done else 'begun'}"

    @staticmethod
    def find(names: Iterable[str]) -> list[Mark]:
        matches = filter(None, map(_MARK.fullmatch, names))
        return [Mark(m[1], int(m[2]), int(m[3]), m[4] == "done") for m in matches]


def _read_local(wholes: set[Path]) -> dict[Path, Progress]:
    folders = {whole.parent for whole in wholes if Progress.of(receipts_of(whole)).left}
    return {own: Progress.of(own) for folder in folders for own in folder.glob(".*.parts")}


def _read_marks(paths: Iterable[str]) -> dict[Path, Progress]:
    done: dict[tuple[Path, str, int], set[int]] = {}
    for path in map(Path, paths):
        for plan, ranks, rank, ended in Mark.find([path.name]):
            done.setdefault((path.parent, plan, ranks), set()).update([rank] * ended)
    return {
        receipts: Progress(plan, ranks, left)
        for (receipts, plan, ranks), own in done.items()
        if (left := sorted({*range(ranks)} - own))
    }


def check_finished(paths: Iterable[str], marks: Callable[[], Iterable[str]] | None = None) -> None:
    """For paths in a store, `marks` lists the `MARKS` beside them."""
    wholes = {Path(match[1] + match[2]) for match in map(_PART.fullmatch, paths) if match}
    wholes = {whole for whole in wholes if not marks or not whole.stem.endswith("-of")}
    found = _read_marks(marks()) if marks and wholes else _read_local(wholes)
    # Ranks may each write under a name of their own, and then none of those is ever finished.
    lacking: dict[tuple[str, int], set[int]] = {}
    for plan, ranks, own in found.values():
        if own:
            lacking.setdefault((plan, ranks), set(own)).intersection_update(own)
    for whole in sorted(wholes):
        plan, ranks, own = found.get(receipts := receipts_of(whole), Progress("", 0, []))
        if left := lacking.get((plan, ranks), set()).intersection(own):
            raise OSError(
                f"{whole} lacks parts: rank {min(left)} of {ranks} has not finished writing it. "
                f"Wait for it or run the write again; to use the parts that are there, list them "
                f"or delete {receipts if marks else receipts / _NAME}"
            )
