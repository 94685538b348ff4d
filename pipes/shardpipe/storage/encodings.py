"""Text in other encodings than UTF-8."""

from __future__ import annotations

import codecs


def encoding_named(name: str) -> str:
    """Python's name for it. Readers drop a byte-order mark anyway."""
    return codecs.lookup(name).name.removesuffix("-sig")
