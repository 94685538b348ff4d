"""How a file spells its fields: what the user has stated, and what its first lines show."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from shardpipe.core.errors import integer
from shardpipe.formats.records.spans import chosen
from shardpipe.storage.files import File
from shardpipe.storage.streams import encoding_named

DELIMITERS = ",\t;|"
_BY_SUFFIX = {"tsv": "\t", "tab": "\t", "psv": "|"}
_SNIFFED_LINES = 20


@dataclass(frozen=True)
class Dialect:
    """`read_csv`'s options. In the one that `sniff` gives for a file, none is left open."""

    names: Sequence[str] | None
    delimiter: str | None
    quote: str | None
    skip: int
    encoding: str
    # The repr is part of the version of cached rows, which these change only in some files.
    header: bool | str = field(repr=False)
    unescape: bool = field(repr=False)
    escape: str | None = field(repr=False)
    decimal: str | None = field(repr=False)
    skip_spaces: bool | None = field(repr=False)
    quote_stated: bool = field(default=False, repr=False)
    delimiter_stated: bool = field(default=False, repr=False)

    def checked(self) -> Dialect:
        """The options as the user gave them, each in one spelling."""
        if self.header != "auto" and self.header is not (self.names is None):
            raise ValueError(
                f"read_csv(header) is True for a first line of names, or False with names=, got "
                f"{self.header!r}. To replace a header, pass names= and skip=1"
            )
        quote = '"' if self.quote == "auto" else self.quote
        for name, value in ("delimiter", self.delimiter), ("quote", quote), ("escape", self.escape):
            plain = isinstance(value, str) and re.fullmatch(r"[\x01-\t\x0b\x0c\x0e-\x7f]", value)
            if value is not None and not plain:
                raise ValueError(f"read_csv({name}) must be one ASCII character, got {value!r}")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'read_csv(decimal) must be "." or ",", got {self.decimal!r}')
        return replace(
            self,
            names=chosen("read_csv", self.names, "names"),
            quote=quote,
            skip=integer(self.skip, "read_csv(skip)", 0),
            encoding=encoding_named(self.encoding),
            escape=self.escape if quote not in (None, self.escape) else None,  # "" needs no saying
            quote_stated=self.quote != "auto",
            delimiter_stated=self.delimiter is not None,
        )

    def sniff(self, file: File, head: bytes) -> Dialect:
        """The dialect of a file that starts so. The suffix's delimiter wins wherever it fits."""
        own = self.delimiter or _BY_SUFFIX.get(file.plain_path.lower().rpartition(".")[2], ",")
        others = "" if self.delimiter or len(self.names or ()) == 1 else DELIMITERS
        # Without quotes to guess at, the sniffer only asks which character all lines have equally.
        quoted = rf"(?<![^ \r\n{re.escape(own + others)}]){self._quoted}|['\"]"
        lines = [line for line in re.sub(quoted.encode(), b"x", head).splitlines() if line.strip()]
        sample = [line.decode("latin-1") for line in lines[:_SNIFFED_LINES]]
        sniffer, spaced = csv.Sniffer(), False
        sniffer.preferred = [each for each in own + others if each in "".join(sample[:1])]
        with suppress(csv.Error):
            found = sniffer.sniff("\n".join(sample), "".join(sniffer.preferred))
            # Only a header shows that the spaces are no part of the values.
            own, spaced = found.delimiter, bool(found.skipinitialspace and not self.names)
        if own == "," and others:
            self._check_commas(file, sample)
        spaced = spaced if self.skip_spaces is None else self.skip_spaces
        return replace(self, delimiter=own, skip_spaces=spaced)

    def _check_commas(self, file: File, lines: list[str]) -> None:
        """Raise if another delimiter fits too. Commas are usual in names and numbers."""
        if not lines or "," not in lines[0]:
            return
        for other in DELIMITERS[1:]:
            counts = [line.count(other) for line in lines]
            fits = [n == len(self.names) - 1 if self.names else n > 0 for n in counts]
            if fits[0] and 2 * sum(fits) > len(lines):
                raise ValueError(
                    f"{file.path} can be split at ',' or at {other!r}, since both are in its first "
                    f"line, {lines[0][:80]!r}, and in those below. Pass delimiter={other!r} or "
                    "delimiter=','"
                )

    @property
    def _quoted(self) -> str:
        """A pattern for a field in quotes."""
        if not self.quote:
            return "(?!)"
        quote, escape = re.escape(self.quote), re.escape(self.escape or "")
        plain, pair = f"[^{quote}{escape}]*+", quote * 2 + (f"|{escape}(?s:.)" if escape else "")
        return f"{quote}{plain}(?:(?:{pair}){plain})*+{quote}"

    def records(self, count: str = "*+") -> re.Pattern[bytes]:
        """Matches whole records. A quote opens a field only at its start, and must end it."""
        sep, quote = re.escape(self.delimiter or ""), re.escape(self.quote or "\n")
        edge = f"{sep}\r\n"
        whole, parts = f"{self._quoted}(?=[{edge}])", [f"[^{quote}\r\n]++"]
        if self.quote:
            if self.skip_spaces:
                parts = [f"[^{quote}{edge}]++", f"{sep} *+(?:{whole}|(?!{quote}))"]
            parts += f"(?<![^{edge}]){whole}", f"(?<=[^{edge}]){quote}"
        return re.compile(f"(?:(?:{'|'.join(parts)})*+[\r\n]){count}".encode())

    def for_arrow(self, data: bytes) -> bytes:
        """Whole records in the terms of Arrow's parser, which skips no spaces."""
        sep = re.escape(self.delimiter or "")
        quoted = f"(?<![^{sep}\r\n]){self._quoted}"
        if self.skip_spaces:
            data = re.sub(f"({quoted})|({sep}) ++({self._quoted})?".encode(), rb"\1\2\3", data)
        if self.escape and self.escape.encode() in data:
            # Arrow drops an escape before any character. Spark leaves those in C:\data alone.
            quote, escape = re.escape(self.quote or ""), re.escape(self.escape)
            inside = re.compile(f"({escape}[{quote}{escape}])|({escape})".encode())
            data = re.sub(
                f"({quoted})|{escape}(?!{quote})".encode(),
                lambda found: inside.sub(rb"\1\2\2", found[1]) if found[1] else found[0] * 2,
                data,
            )
        return data
