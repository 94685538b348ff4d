"""The apostrophe that keeps text from being taken for a formula, a number or a date."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardpipe.formats.tables.csv.records import Text

# What may stand beside the digits of a number, an amount, a date or a time.
_BESIDE = r"""
    [-+\s.,:/%()'$¢-¥\u20a0-\u20c0\u2212] | usd | eur | gbp
    | jan(?:uary)? | feb(?:ruary)? | mar(?:ch)? | apr(?:il)? | may | june? | july?
    | aug(?:ust)? | sep(?:tember|t)? | oct(?:ober)? | (?:nov|dec)(?:ember)?
    | (?:mon|tues|wednes|thurs|fri|satur|sun)day | mon | tue | wed | thu | fri | sat | sun
"""
# Apostrophes that are there already count, so that dropping the first always undoes the escape.
NO_TEXT = re.compile(
    rf"""
    '*[\t\r\n] | ['\s]*+ (?:
        [-+=@]
        | (?: true | false | \#n/a | \#[a-z/0_]+[!?] ) \s*$
        | (?:{_BESIDE})*+ \d (?: \d | {_BESIDE} | [ap]m?\b | [et](?=[-+\s]*\d) | z\b )*+ $
    )
    """,
    re.IGNORECASE | re.VERBOSE,
)


def escapes(text: Text) -> list[int]:
    """The offsets in the file of the apostrophes that `write` would have added."""
    dialect = text.dialect
    written = dialect.quote == '"' and not (dialect.escape or dialect.skip_spaces)
    if not dialect.unescape or not written or b"\"'" not in text.data:
        return []
    edge, body = re.escape(dialect.delimiter or "") + "\r\n", '[^"]*+(?:""[^"]*+)*+'
    others = f"""(?:[^"]++|(?<=[^{edge}])"|"(?!'){body}")*+"""
    cells = re.finditer(f"""{others}(?:"('{body})"|\\Z)""".encode(), text.data)
    return [text.start + c.start(1) for c in cells if c[1] and NO_TEXT.match(c[1].decode())]
