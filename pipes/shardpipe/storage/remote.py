"""Requests to fsspec's file systems: retried, safe after a fork, and with no secret in an error."""

from __future__ import annotations

import logging
import os
import random
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any, TypeVar

from shardpipe.core.errors import import_extra
from shardpipe.core.faults import changed, store_fault
from shardpipe.core.lazy import cached_property
from shardpipe.execution.cores import REQUESTS
from shardpipe.execution.threads import pause
from shardpipe.storage.conditional import READS, Reply, is_etag, read_gcs

T = TypeVar("T")

WAITS = (0.1, 0.2, 0.5, 1, 2, 4, 8, 16)  # seconds before each retry, at most
SILENT_SECONDS = 30  # without a byte, after which a request has failed
RETRY_SECONDS = 120  # from a request's first failure to its last try
MOST_RETRY_AFTER = 60  # seconds

_CACHES = "simplecache", "filecache", "blockcache", "cached"
_STAMPS = "ETag etag generation blob_id md5Hash Last-Modified LastModified mtime created"
_LASTING = FileNotFoundError, PermissionError, ImportError, ValueError, TypeError, RuntimeError
# People paste URLs with spaces, and passwords with slashes.
_USER = re.compile(
    r"""(://|\b(?:https?|s3|ftp):/(?!/))  # a `Path` leaves one slash of the two
        (?![^/?:@\n]*(?::\d+)?\?\w+=)  # a host, and straight away its query
        (?:[^/?:\[\n]*:(?![:\s]|\d*/)[^/@?\n]*/[^@?\n]*|[^/\n]*)@""",
    re.I | re.X,
)
_QUERY = re.compile(r"(https?:/[^?\n]*)\?.*|\?\w[\w.-]*=.*", re.I)
_HUB = re.compile("hf://(?!buckets/)")
_PINNED = re.compile(r"^(hf://[^@]*)@[0-9a-f]{40}(?=/|$)")
_log = logging.getLogger("shardpipe")

# A parent's entries stay in a forked child, where closing them would wait for a dead thread.
_systems: dict[tuple[int, str], Any] = {}


def redacted(text: str) -> str:
    """`text` without the users and passwords of its URLs. A query takes the rest of its line."""
    return _QUERY.sub(r"\1", _USER.sub(r"\1", text))


def _redact(record: logging.LogRecord) -> bool:
    record.msg, record.args, record.exc_info = redacted(record.getMessage()), (), None
    return True


logging.getLogger("fsspec.http").addFilter(_redact)  # it logs each URL whole


def _stamp(info: Mapping[str, Any]) -> str:
    value = next(filter(None, map(info.get, _STAMPS.split())), "")
    # A store may give a time in one form when listing, and in the other for a single object.
    return str(value.timestamp() if isinstance(value, datetime) else value)


def same_version(one: str, other: str) -> bool:
    """A store may quote an ETag in one reply and not in another. What follows a | says nothing."""
    first, second = (v.partition("|")[0].removeprefix("W/").replace('"', "") for v in (one, other))
    return first == second


def pin_revisions(urls: list[str], options: Mapping[str, Any] | None) -> list[str]:
    """Each Hub URL with the commit that its branch is at, so that a push changes no run."""
    commits: dict[str, str] = {}

    def pin(url: str) -> str:
        return Store(url, options).call(url, lambda system: str(system.pin(url, commits)))

    return [pin(url) if _HUB.match(url) else url for url in urls]


def _protocol(link: str) -> str:
    return link.partition("://")[0] if "://" in link or link in _CACHES else "file"


def _rest(links: list[str], options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """A chain without its first link. In a chain, options go by protocol."""
    own = {name: options[name] for name in map(_protocol, links[1:]) if name in options}
    return "::".join(links[1:]), own if links[2:] else own.get(_protocol(links[1]), {})


def _tuned(protocol: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, over defaults that limit a request's silence and not its length."""
    defaults: dict[str, dict[str, Any]] = {}
    if protocol in ("http", "https"):
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(None, sock_connect=SILENT_SECONDS, sock_read=SILENT_SECONDS)
        defaults["client_kwargs"] = {"timeout": timeout}
        defaults["headers"] = {"Accept-Encoding": "identity"}  # offsets count the bytes as stored
    elif protocol in ("s3", "s3a"):  # botocore's tries would multiply those of `Store.call`
        once = {"total_max_attempts": 1}
        defaults["config_kwargs"] = {"read_timeout": SILENT_SECONDS, "retries": once}
        defaults["config_kwargs"]["max_pool_connections"] = 2 * REQUESTS  # botocore allows 10
    return {**options, **{key: own | (options.get(key) or {}) for key, own in defaults.items()}}


class Store:
    """The file system of a URL, which may be a chain. It pickles as that URL and the options."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        options = dict(options or {})
        while (links := url.split("::"))[1:] and _protocol(links[0]) in _CACHES:
            url, options = _rest(links, options)  # blocks are cached anyway, and never stale
        self.web = url.startswith(("http://", "https://"))
        self._archive: Store | None = None
        if links[1:] and not self.web:
            if _protocol(links[-1]) == "file":
                links[-1] = os.path.abspath(os.path.expanduser(links[-1].removeprefix("file://")))
            url, self._archive = "::".join(links), Store(*_rest(links, options))
        self.url, self._options = url, options
        self._key = repr((url.split("/")[:3], url.partition("::")[2], options))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @cached_property
    def _identity(self) -> tuple[str, str]:
        """What it opens, and which version of the archive, if it is in one."""
        return self._key, self._archive._own_version() if self._archive else ""

    def _own_version(self) -> str:
        info = self.info(self.name)
        return f"{info.get('size')} {self.version(info)}"

    @cached_property
    def name(self) -> str:
        """What its file system calls the URL."""
        link = self.url.partition("::")[0]
        return self.url if self.web else self.call(link, lambda fs: fs._strip_protocol(link))

    def version(self, info: Mapping[str, Any]) -> str:
        """What a listing says of an object's version. One that says nothing matches no cache."""
        if self._archive:
            return f"{_stamp(info)} in {self._identity[1]}"
        return _stamp(info) or f"|{uuid.uuid4()}"

    def system(self) -> Any:
        return self._opened()[0]

    def _opened(self) -> tuple[Any, AbstractContextManager[Any]]:
        if self._archive:
            return _opened_archive(self, os.getpid())
        if (key := (os.getpid(), self._key)) not in _systems:
            _systems[key] = self._open()
        return _systems[key], nullcontext()

    def _open(self) -> Any:
        import fsspec

        if self._archive:
            last = _protocol(self.url.rpartition("::")[2])
            options = {**self._options, last: _tuned(last, self._options.get(last, {}))}
            return fsspec.url_to_fs(self.url, **options)[0]
        protocol = _protocol(self.url)
        options = {**self._options.get(protocol, {}), **self._options}
        options.pop(protocol, None)
        if _HUB.match(self.url):
            hub = import_extra("shardpipe.storage.hub", "hub")
            return hub.HubFileSystem(timeout=SILENT_SECONDS, skip_instance_cache=True, **options)
        system = fsspec.url_to_fs(self.url, **_tuned(protocol, options))[0]
        if protocol in ("s3", "s3a"):
            system.retries = 1  # s3fs has a loop of its own around botocore's
        return system

    def shown(self, name: str) -> str:
        """A member comes after its archive, as in "s3://b/x.zip/a.txt", so its suffix is last."""
        return f"{self._archive.path}/{name.lstrip('/')}" if self._archive else self.link(name)

    @cached_property
    def path(self) -> str:
        """The URL as errors and origins show it."""
        return self.shown(self.name).removeprefix("file://")

    def link(self, name: str) -> str:
        """The URL of `name`, without secrets and without the archive that it may be in."""
        if self.web:
            return redacted(name)
        url = _PINNED.sub(r"\1", self.system().unstrip_protocol(name))
        return _USER.sub(r"\1", url)  # a key may hold a ?

    def ask(self, method: str, name: str, **options: Any) -> Any:
        """The file system's answer about `name`, from no listing that it has kept."""

        def fresh(system: Any) -> Any:
            system.invalidate_cache(name if method == "info" else None)
            return getattr(system, method)(name, **options)

        return self.call(name, fresh)

    def info(self, name: str) -> dict[str, Any]:
        # An open archive answers from the listing that it began with.
        if self._archive and not same_version(self._identity[1], self._archive._own_version()):
            raise changed(self.shown(name))
        return dict(self.ask("info", name))

    @cached_property
    def checks_reads(self) -> bool:
        """Whether `read` gives only the version that was found, with no request to check it."""
        known = _protocol(self.url) in READS or _HUB.match(self.url)
        return bool(known and not self._archive)

    def generation(self, info: Mapping[str, Any]) -> str:
        """What GCS takes as the condition of a read. Its zonal buckets have another interface."""
        plain = _protocol(self.url) in ("gs", "gcs") and not self._archive
        return str(info.get("generation") or "") * (plain and info.get("storageClass") != "RAPID")

    def checks_etags(self, version: str) -> bool:
        """Whether a read fails if the object is of another version than this, however old."""
        return self.checks_reads and _protocol(self.url) in READS and is_etag(version)

    def _request(self, system: Any, name: str, span: range, version: str, generation: str) -> Reply:
        from fsspec.asyn import sync

        if generation:
            return read_gcs(system, name, span, generation)
        if self._archive or not (read := READS.get(_protocol(self.url))):
            return system.cat_file(name, start=span.start, end=span.stop), {}
        return sync(system.loop, read, system, name, span, version)  # type: ignore[no-any-return]

    def read(
        self, name: str, start: int, stop: int, size: int, version: str, generation: str
    ) -> bytes | None:
        """None if the object has another size, version or generation."""

        def whole(system: Any) -> bytes | None:
            try:
                data, info = self._request(system, name, range(start, stop), version, generation)
            except FileExistsError:  # gcsfs's word for 412
                return None
            except Exception as error:
                if _status(_root(error)) in (412, 416):  # another version, or a shorter one
                    return None
                raise
            # A server may ignore the condition, and still name the version that it sent.
            stamps = _stamp(info), version.partition("|")[0]
            if info.get("size") not in (None, size) or (all(stamps) and not same_version(*stamps)):
                return None
            if len(data) == size:  # a server may ignore the range
                return data[start:stop]
            if len(data) != stop - start:
                raise OSError(f"got {len(data)} bytes for the range from {start} to {stop}")
            return data

        return self.call(name, whole)

    def call(self, name: str, request: Callable[[Any], T], verb: str = "read") -> T:
        """`request(file system)`, tried again while the failure may pass."""
        hash(self)  # an archive's version is asked for with retries of its own
        tries, deadline = 0, 0.0
        while True:
            try:
                system, turn = self._opened()
                with turn:
                    return request(system)
            except Exception as error:
                kind, passing, cause, asked = _judge(error)
            tries, deadline = tries + 1, deadline or time.monotonic() + RETRY_SECONDS
            place = redacted(name if "://" in name else f"{self.url.split('://')[0]}://{name}")
            place += f" in {redacted(self._archive.url)}" if self._archive else ""
            problem = f"cannot {verb} {place}: {self._scrubbed(cause)}"
            if not passing or tries > len(WAITS) or time.monotonic() > deadline:
                # Raised out here, it has no link to the first error, which may hold secrets.
                raise store_fault(kind(problem + f" (tried {tries} times)" * passing))
            _log.info("%s; trying again", problem)
            pause(max(WAITS[tries - 1] * random.SystemRandom().uniform(0.5, 1), asked))

    def _scrubbed(self, text: str) -> str:
        for secret in sorted(_strings(self._options), key=len, reverse=True):
            if len(secret) > 3 and "://" not in secret:
                text = text.replace(secret, "***")
        return redacted(text)


@lru_cache(maxsize=64)  # each holds a descriptor
def _opened_archive(store: Store, pid: int) -> tuple[Any, threading.Lock]:
    """Its members share one file and its offset, so threads take turns."""
    return store._open(), threading.Lock()


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _root(error: BaseException) -> BaseException:
    """fsspec reports any failure of an HTTP look-up as a missing file, so the cause decides."""
    while _status(error) is None and isinstance(error.__cause__, Exception):
        error = error.__cause__
    return error


def _judge(error: BaseException) -> tuple[type[Exception], bool, str, float]:
    """The type to raise, whether to try again, the cause in words, and the seconds to wait."""
    status = _status(error := _root(error))
    cause = f"{type(error).__name__}: {error}"
    if status:
        kinds = {404: FileNotFoundError, 401: PermissionError, 403: PermissionError}
        passing = status in (408, 429) or status >= 500
        return (
            kinds.get(status, OSError),
            passing,
            cause,
            min(_retry_after(error), MOST_RETRY_AFTER),
        )
    kind = next((kind for kind in _LASTING if isinstance(error, kind)), OSError)
    # These come before any request, or from a damaged archive.
    refused = re.search("Credentials|Validation|BadZip|^ReadError", type(error).__name__)
    return kind, kind is OSError and not refused, cause, 0


def _retry_after(error: BaseException) -> float:
    """The header holds seconds or a date. The Hub has one of its own."""
    response = getattr(error, "response", error)
    if isinstance(response, dict):  # botocore
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(response, "headers", None)
    if match := re.search(r"\br=0;\s*t=(\d+)", (headers or {}).get("ratelimit", "")):
        return float(match[1])
    if (text := (headers or {}).get("retry-after", "").strip()).isdecimal():
        return float(text)
    with suppress(ValueError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    return 0


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:  # requests and httpx; aiohttp; gcsfs
        fields = vars(error)
        status = getattr(response, "status_code", None) or fields.get("status", fields.get("code"))
    return status if isinstance(status, int) and status >= 400 else None
