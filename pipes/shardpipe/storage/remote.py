"""Requests to fsspec's file systems: retried, safe after a fork, and with no secret in an error."""

from __future__ import annotations

import logging
import os
import random
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, TypeVar

T = TypeVar("T")

REQUESTS = 16  # at a time
WAITS = (0.1, 0.2, 0.5, 1, 2, 4, 8, 16)  # seconds before each retry, at most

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


def stamp(info: Mapping[str, Any]) -> str:
    """What a listing says of an object's version. One that says nothing never matches a cache."""
    value = next(filter(None, map(info.get, _STAMPS.split())), f"|{uuid.uuid4()}")
    # A store may give a time in one form when listing, and in the other for a single object.
    return str(value.timestamp() if isinstance(value, datetime) else value)


class Store:
    """The file system of a URL. It pickles as that URL and the options."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self._url, self._options = url, dict(options or {})
        self.web = url.startswith(("http://", "https://"))
        if self.web:  # offsets count the bytes as stored
            headers = self._options.get("headers", {})
            self._options["headers"] = {"Accept-Encoding": "identity", **headers}
        self._key = repr((url.split("/")[:3], url.partition("::")[2], self._options))

    def system(self) -> Any:
        key = os.getpid(), self._key
        if key not in _systems:
            import fsspec

            _systems[key] = fsspec.url_to_fs(self._url, **self._options)[0]
        return _systems[key]

    def shown(self, name: str) -> str:
        if self.web:
            return redacted(name)
        return _USER.sub(r"\1", self.system().unstrip_protocol(name))  # a key may hold a ?

    def info(self, name: str) -> dict[str, Any]:
        def fresh(system: Any) -> dict[str, Any]:
            system.invalidate_cache(name)
            return dict(system.info(name))

        return self.call(name, fresh)

    def read(self, name: str, start: int, stop: int, size: int) -> bytes:
        def whole(system: Any) -> bytes:
            data: bytes = system.cat_file(name, start=start, end=stop)
            if len(data) == size:  # a server may ignore the range
                return data[start:stop]
            if len(data) != stop - start:
                raise OSError(f"got {len(data)} bytes for the range from {start} to {stop}")
            return data

        return self.call(name, whole)

    def call(self, name: str, request: Callable[[Any], T]) -> T:
        """`request(file system)`, tried again while the failure may pass."""
        waits = iter(WAITS)
        while True:
            try:
                return request(self.system())
            except Exception as error:
                kind, passing, cause = _judge(error)
            place = redacted(name if "://" in name else f"{self._url.split('://')[0]}://{name}")
            problem = f"cannot read {place}: {self._scrubbed(cause)}"
            if not passing or (wait := next(waits, None)) is None:
                # Raised out here, it has no link to the first error, which may hold secrets.
                raise kind(problem + f" (tried {len(WAITS) + 1} times)" * passing)
            _log.info("%s; trying again", problem)
            time.sleep(wait * random.SystemRandom().uniform(0.5, 1))

    def _scrubbed(self, text: str) -> str:
        for secret in sorted(_strings(self._options), key=len, reverse=True):
            if len(secret) > 3 and "://" not in secret:
                text = text.replace(secret, "***")
        return redacted(text)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _judge(error: BaseException) -> tuple[type[Exception], bool, str]:
    """The type to raise, whether to try again, and the cause in words."""
    # fsspec reports any failure of an HTTP look-up as a missing file, so the root cause decides.
    while (status := _status(error)) is None and error.__cause__:
        error = error.__cause__
    cause = f"{type(error).__name__}: {error}"
    if status:
        kinds = {404: FileNotFoundError, 401: PermissionError, 403: PermissionError}
        return kinds.get(status, OSError), status in (408, 429) or status >= 500, cause
    kind = next((kind for kind in _LASTING if isinstance(error, kind)), OSError)
    refused = re.search("Credentials|Validation", type(error).__name__)  # before any request
    return kind, kind is OSError and not refused, cause


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:  # requests and httpx; aiohttp; gcsfs
        fields = vars(error)
        status = getattr(response, "status_code", None) or fields.get("status", fields.get("code"))
    return status if isinstance(status, int) and status >= 400 else None
