"""Whether `write` has finished a data set, so that no reader takes some of its parts for all."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from shardpipe.storage.drafts import save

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
        except (FileNotFoundError, PermissionError):
            return Progress("", 0, [])

    def save(self, receipts: Path) -> None:
        if self != Progress.of(receipts):
            save(receipts / _NAME, json.dumps(self._asdict()).encode())


def check_finished(paths: Iterable[str]) -> None:
    for whole in {match[1] + match[2] for match in map(_PART.fullmatch, paths) if match}:
        _, ranks, left = Progress.of(receipts := receipts_of(Path(whole)))
        if left:
            raise OSError(
                f"{whole} lacks parts: rank {left[0]} of {ranks} has not finished writing it. Wait "
                f"for it or run the write again; to use the parts that are there, list them or "
                f"delete {receipts / _NAME}"
            )
