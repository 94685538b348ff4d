"""Folders to write into, local or in a store. A file appears there whole or not at all."""

from __future__ import annotations

import os
import posixpath
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Self, TypeVar

from filelock import FileLock, Timeout

from shardpipe.storage import cache
from shardpipe.storage.atomic import atomic_write, remove_stale_temps, synced
from shardpipe.storage.files import File, local_file, remote_file
from shardpipe.storage.paths import Options
from shardpipe.storage.remote import Store, redacted

T = TypeVar("T")
# These show an object only once its upload is complete. In others, an upload is renamed.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci", "hf"}


@dataclass(frozen=True)
class Destination(ABC):
    """A folder that need not exist yet. Errors show it as `str` does."""

    path: str
    remote: ClassVar[bool]

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return replace(self, path=posixpath.dirname(self.path))

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path

    def absolute(self) -> Self:
        return self if self.remote else replace(self, path=str(Path(self.path).absolute()))

    @abstractmethod
    def list(self) -> list[str]:
        """The names of its files and folders."""

    @abstractmethod
    def find(self, name: str) -> File | None: ...

    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def writing(self, name: str, keep: bool = False) -> AbstractContextManager[BinaryIO]:
        """A local file to fill. With `keep`, one that has the name already wins.

        On a disk that is up to the caller, who holds a lock.
        """

    @abstractmethod
    def remove(self, name: str) -> None: ...

    @abstractmethod
    def remove_drafts(self, stem: str = "") -> None:
        """Remove what killed writers left."""

    def lock(self, name: str, wait: bool = True) -> AbstractContextManager[bool]:
        """False if it would have to wait. A store has no locks, so there everyone gets one."""
        return nullcontext(True)

    def save(self, name: str, data: bytes, keep: bool = False) -> None:
        with self.writing(name, keep) as handle:
            handle.write(data)


class LocalFolder(Destination):
    remote = False

    def list(self) -> list[str]:
        return os.listdir(self.path or ".") if Path(self.path).is_dir() else []

    def find(self, name: str) -> File | None:
        with suppress(FileNotFoundError):
            return local_file(os.path.abspath(Path(self.path, name)))
        return None

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return Path(self.path, name).read_bytes()
        return None

    @contextmanager
    def writing(self, name: str, keep: bool = False) -> Iterator[BinaryIO]:
        Path(self.path).mkdir(parents=True, exist_ok=True)
        with atomic_write(Path(self.path, name)) as handle:
            yield handle
            synced(handle)

    def remove(self, name: str) -> None:
        Path(self.path, name).unlink(missing_ok=True)

    def remove_drafts(self, stem: str = "") -> None:
        remove_stale_temps(Path(self.path), stem)

    @contextmanager
    def lock(self, name: str, wait: bool = True) -> Iterator[bool]:
        Path(self.path).mkdir(parents=True, exist_ok=True)
        try:
            turn = FileLock(Path(self.path, name)).acquire(-1 if wait else 0)
        except Timeout:
            turn = None
        with turn or nullcontext():
            yield turn is not None


@dataclass(frozen=True)
class RemoteFolder(Destination):
    store: Store

    remote = True

    def __str__(self) -> str:
        return self.store.shown(self.path)

    def _call(self, name: str, request: Callable[[Any, str], T], verb: str = "read") -> T | None:
        """`request(file system, path)`, or None if there is no such file to read."""
        path = (self / name).path

        def fresh(system: Any) -> T | None:
            system.invalidate_cache()
            with suppress(FileNotFoundError) if verb != "write" else nullcontext():
                return request(system, path)
            return None

        return self.store.call(path, fresh, verb)

    def _list(self) -> dict[str, Any]:
        found = self._call("", lambda system, path: system.ls(path, detail=True)) or []
        inside = (info for info in found if info["name"].strip("/") != self.path.strip("/"))
        return {posixpath.basename(info["name"].rstrip("/")): info for info in inside}

    def list(self) -> list[str]:
        return [*self._list()]

    def files(self) -> dict[str, File]:
        """By name, from one listing."""
        found = self._list().items()
        return {name: remote_file(self.store, (self / name).path, info) for name, info in found}

    def find(self, name: str) -> File | None:
        info = self._call(name, lambda system, path: system.info(path))
        return info and remote_file(self.store, (self / name).path, info)

    def read(self, name: str) -> bytes | None:
        return self._call(name, lambda system, path: system.cat_file(path))

    @contextmanager
    def writing(self, name: str, keep: bool = False) -> Iterator[BinaryIO]:
        """Formats seek in their files, and an upload may be tried again, so it is made on disk."""
        cache.folder().mkdir(0o700, parents=True, exist_ok=True)
        (spool := cache.folder() / "uploads").mkdir(exist_ok=True)
        with atomic_write(local := spool / uuid.uuid4().hex, cache.PRIVATE) as handle:
            yield handle
            handle.flush()
            self._call(name, lambda fs, path: self._upload(fs, handle.name, path, keep), "write")
            handle.truncate(0)
        local.unlink()

    def _upload(self, system: Any, local: str, path: str, keep: bool) -> None:
        if self.store.url.partition("://")[0] in _OBJECT_STORES:
            try:
                system.put_file(local, path, **{"mode": "create"} if keep else {})
            except Exception:
                system.invalidate_cache()
                if not (keep and system.exists(path)):
                    raise
            return
        system.makedirs(self.path, exist_ok=True)
        system.put_file(local, draft := (self / f".{uuid.uuid4().hex}.draft").path)
        if keep and system.exists(path):
            system.rm_file(draft)
        else:
            system.mv(draft, path)

    def remove(self, name: str) -> None:
        self._call(name, lambda system, path: system.rm_file(path), "delete")

    def remove_drafts(self, stem: str = "") -> None:
        remove_stale_temps(cache.folder() / "uploads")


def find_destination(path: str | os.PathLike[str], options: Options) -> Destination:
    """A path or a URL, with fsspec's `storage_options`."""
    if "://" not in (text := os.fspath(path).removeprefix("file://")):
        return LocalFolder(str(Path(text).expanduser()))
    store = Store(text, options)
    if store.web or "::" in store.url:
        raise ValueError(
            f"{redacted(text)} is on a web server or in an archive, which have no folders to write "
            "in; give a path, or a URL such as s3://bucket/folder"
        )
    return RemoteFolder(store.name, store)
