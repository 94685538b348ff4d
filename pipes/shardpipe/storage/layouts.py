"""Names that are in `paths`."""

from shardpipe.storage.paths import entries, for_each, suffixed

__all__ = ["entries", "for_each", "suffixed"]
