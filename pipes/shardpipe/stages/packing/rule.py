"""How documents are dealt to packs, which indexed and streamed packs have in common."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import cast

from shardpipe.core.block import Ints
from shardpipe.core.node import format_call
from shardpipe.plan.changes import Cutting
from shardpipe.stages.packing.fitting import Plan, best_fit, end_to_end


@dataclass(frozen=True)
class Rule:
    length: int
    column: str
    method: str
    overflow: str | None
    eos = cast(int | None, None)

    def __str__(self) -> str:
        method = self.method != "concat" and self.method
        options = {"method": method, "overflow": self.overflow, "eos": self.eos}
        return format_call("pack", self.length, repr(self.column), **options)

    def ended(self, lengths: Ints) -> Ints:
        """The documents' lengths in a pack."""
        return lengths if self.eos is None else lengths + (lengths > 0)

    def plan(self, lengths: Ints, before: int = 0) -> Plan:
        """For `ended` lengths."""
        if self.method == "concat":
            return end_to_end(lengths, self.length, before)
        return best_fit(lengths, self.length, self.overflow)

    def summary(self, packs: int, packed: int, tokens: int) -> str:
        slots = packs * self.length
        return (
            f"pack: {packs:,} packs hold {packed:,} tokens and {slots - packed:,} of padding "
            f"({1 - packed / slots if slots else 0:.2%}); {tokens - packed:,} tokens dropped"
        )


@dataclass(frozen=True)
class EndedRule(Rule):
    """With one more token at the end of each document. A new field would rename caches."""

    eos: int = 0


class Packing(Cutting):
    """A stage that follows a rule."""

    rule: Rule

    @property
    def pack_length(self) -> int:
        return self.rule.length

    @property
    def splits(self) -> bool:
        return self.rule.method == "concat"

    def parse_length(self, fingerprint: str) -> int | None:
        rest = re.escape(str(self.fingerprint()).removeprefix(f"pack({self.rule.length}"))
        found = re.fullmatch(rf"pack\((\d+){rest}", fingerprint)
        return int(found[1]) if found else None
