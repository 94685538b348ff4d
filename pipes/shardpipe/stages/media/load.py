"""`load`: the bytes of the files that a column names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from shardpipe.media.decoders import IMAGE_EXTENSIONS, ImageFile, split_extension
from shardpipe.stages.media.handles import Loader


class Load(Loader):
    """A value is a path, a URL, a Hugging Face struct, a list of those, or None."""

    def __call__(self, values: Any, seeds: Any) -> list[Any]:
        paths: list[Any] = []
        _replace_paths(list(values), paths.append)
        contents = iter(self.fetcher.read_all(paths))
        return _replace_paths(list(values), lambda path: _tag(next(contents), path))  # type: ignore[no-any-return]


def _replace_paths(value: Any, load: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_replace_paths(item, load) for item in value]
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:
        # It stays a struct, so that `decode` treats it as Hugging Face would.
        return value if value["bytes"] is not None else {**value, "bytes": load(value["path"])}
    return None if value is None else load(value)


def _tag(data: bytes, path: Any) -> bytes:
    """So that `decode` knows an image under any column's name, and refuses a damaged one."""
    extension, packed = split_extension(str(path))
    return ImageFile(data) if extension in IMAGE_EXTENSIONS and not packed else data
