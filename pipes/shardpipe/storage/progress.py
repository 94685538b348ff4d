"""Whether `write` has finished a data set, so that no reader takes some of its parts for all."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from shardpipe.storage.atomic import save

_PART = re.compile(r"(.*)-\d{5,}(\.[^-/]+)", re.DOTALL)
_NAME = "progress"


def receipts_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.parts")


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


def check_finished(paths: Iterable[str]) -> None:
    wholes = {Path(match[1] + match[2]) for match in map(_PART.fullmatch, paths) if match}
    unfinished = sorted(whole for whole in wholes if Progress.of(receipts_of(whole)).left)
    # Ranks may each write under a name of their own, and then none of those is ever finished.
    lacking: dict[tuple[str, int], set[int]] = {}
    for folder in {whole.parent for whole in unfinished}:
        for plan, ranks, own in map(Progress.of, folder.glob(".*.parts")):
            if own:
                lacking.setdefault((plan, ranks), set(own)).intersection_update(own)
    for whole in unfinished:
        plan, ranks, own = Progress.of(receipts := receipts_of(whole))
        if left := lacking.get((plan, ranks), set(own)).intersection(own):
            raise OSError(
                f"{whole} lacks parts: rank {min(left)} of {ranks} has not finished writing it. "
                f"Wait for it or run the write again; to use the parts that are there, list them "
                f"or delete {receipts / _NAME}"
            )
