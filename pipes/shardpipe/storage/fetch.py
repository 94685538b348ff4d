"""The files that a column names by path or URL. A missing one is its row's fault."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any
from urllib.parse import quote

from shardpipe.core.faults import blaming_the_store
from shardpipe.execution.cores import for_each
from shardpipe.storage.files import File, local_file, remote_file, version_of
from shardpipe.storage.paths import Options, suffixed
from shardpipe.storage.remote import Store, redacted

_WEB = "http://", "https://"
_WORTH_LISTING = 64  # files of one folder


@dataclass(frozen=True, repr=False)
class Fetcher:
    """Relative paths start at `root`, which is an absolute path or a URL."""

    root: str
    options: Options = field(default=None, compare=False)

    @staticmethod
    def at(root: str | os.PathLike[str] | None, options: Options = None) -> Fetcher:
        """With no `root`, paths start at the working folder of this moment."""
        if not isinstance(options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, got a {type(options).__name__}")
        root = os.fspath(root or "").removeprefix("file://")
        if "://" not in root and not os.path.isdir(root := _absolute(root)):
            raise FileNotFoundError(f"root={root!r} is no folder")
        return Fetcher(root, options)

    def __repr__(self) -> str:
        return repr(redacted(self.root))

    def resolve(self, path: Any) -> str:
        """An absolute path, or a URL."""
        if not isinstance(path, str | os.PathLike) or not (path := os.fspath(path)):
            raise TypeError(f"expected a path or a URL, got {path!r:.60}")
        name: str = path.removeprefix("file://")
        if "://" in name:
            return name
        if "://" not in self.root:
            return os.path.join(self.root, name)
        name = name.removeprefix("./").lstrip("/")
        name = quote(name) if self.root.startswith(_WEB) else name
        return suffixed(self.root, name if self.root.partition("?")[0][-1] == "/" else f"/{name}")

    def find(self, path: Any) -> File:
        """For reading parts of it. A remote one costs a request."""
        with _blaming_the_row(place := self.resolve(path)):
            if "://" not in place:
                return local_file(place)
            store = Store(place, self.options)
            return remote_file(store, store.name, store.info(store.name))

    def read(self, path: Any) -> bytes:
        """All its bytes, as stored. A remote one costs one request."""
        with _blaming_the_row(place := self.resolve(path)):
            if "://" not in place:
                with open(place, "rb", buffering=0) as handle:
                    return handle.readall()
            store = Store(place, self.options)
            return bytes(store.call(store.name, methodcaller("cat_file", store.name)))

    def any_remote(self, paths: Sequence[Any]) -> bool:
        return any("://" in self.resolve(path) for path in paths)

    def read_all(self, paths: Sequence[Any]) -> list[bytes]:
        """Remote files are fetched side by side."""
        return for_each(self.read, paths, self.any_remote(paths))

    def watch(self) -> Callable[[Sequence[Any]], list[str]]:
        """A function that gives each file's version, or "" if it is missing.

        It lists a store's folder that has many of the files, which takes far fewer requests.
        """
        listed: dict[str, dict[str, Any]] = {}
        asked = Counter[str]()

        def find(place: str) -> str:
            with suppress(FileNotFoundError):
                if "://" not in place:
                    return version_of([self.find(place)])
                name = (store := Store(place, self.options)).name
                info = listed.get(place.rpartition("/")[0], {}).get(name)
                file = remote_file(store, name, info) if info else self.find(place)
                return f"{file.size} " + file.version.partition("|")[0].replace('"', "")
            return ""

        def find_all(paths: Sequence[Any]) -> list[str]:
            places = list(map(self.resolve, paths))
            for folder in (own.rpartition("/")[0] for own in places if "://" in own):
                asked[folder] += 1
                if asked[folder] == _WORTH_LISTING and not folder.startswith(_WEB):
                    name = (store := Store(folder, self.options)).name
                    with suppress(PermissionError, FileNotFoundError):
                        infos = store.ask("ls", name, detail=True)
                        listed[folder] = {info["name"]: info for info in infos}
            return for_each(find, places, self.any_remote(places))

        return find_all


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


@contextmanager
def _blaming_the_row(place: str) -> Iterator[None]:
    """`skip_errors` passes over a path that leads nowhere, but never over a failing store."""
    try:
        with blaming_the_store():
            yield
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        hint = "" if "://" in place else "; a relative path starts at root="
        raise FileNotFoundError(f"there is no file at {redacted(place)}{hint}") from None
