"""Repositories of the Hugging Face Hub, read at one commit.

The Hub allows few calls to its API, so a folder is listed once, and a read makes none.
"""

from __future__ import annotations

import re
import threading
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import fsspec
from huggingface_hub import HfApi, HfFileSystem, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

_NAME = re.compile(
    r"(?:(dataset|model|space)s/)?([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?/?(.*)",
    re.S,
)
_COMMIT = re.compile("(?!0{40})[0-9a-f]{40}")  # to git, zeros stand for no commit

Info = dict[str, Any]


class _Name(NamedTuple):
    root: str  # as it was spelled, with the revision
    kind: str
    repository: str
    revision: str
    path: str


def _parse(name: str) -> _Name:
    name = name.removeprefix("hf://").rstrip("/")
    if not (match := _NAME.fullmatch(name)):
        raise ValueError("a Hub URL looks like hf://datasets/OWNER/NAME/PATH")
    kind, repository, revision, path = match.groups()
    root = name[: match.start(4)].rstrip("/")
    return _Name(root, kind or "model", repository, unquote(revision or "main"), path)


class HubFileSystem(HfFileSystem):
    """The Hub's own file system reads ahead, and its listings do not bear threads."""

    def __init__(self, *, timeout: float, **options: Any) -> None:
        super().__init__(**options)
        self._hub, self._timeout = HfApi(self.endpoint, self.token), timeout
        self._lock = threading.Lock()
        self._listings: dict[tuple[_Name, bool], dict[str, Info]] = {}
        self._targets: dict[str, str] = {}  # the signed URLs that files were redirected to

    def pin(self, url: str, commits: dict[str, str]) -> str:
        """`url` with a commit in the place of its branch or tag. `commits` has those found."""
        name = _parse(url)
        if not _COMMIT.fullmatch(name.revision) and name.root not in commits:
            where = {"revision": name.revision, "repo_type": name.kind, "timeout": self._timeout}
            commits[name.root] = self._hub.repo_info(name.repository, **where).sha or ""  # type: ignore[arg-type]
        if not _COMMIT.fullmatch(commit := commits.get(name.root, "")):
            return url
        return f"hf://{name.root.partition('@')[0]}@{commit}/{name.path}"

    def _list(self, folder: str, recursive: bool) -> dict[str, Info]:
        name = _parse(folder)
        with self._lock:
            if (name, recursive) not in self._listings:
                where = {"revision": name.revision, "repo_type": name.kind, "recursive": recursive}
                found = self._hub.list_repo_tree(name.repository, name.path or None, **where)  # type: ignore[arg-type]
                infos = (_info(name.root, entry) for entry in found)
                self._listings[name, recursive] = {info["name"]: info for info in infos}
            return self._listings[name, recursive]

    def invalidate_cache(self, path: str | None = None) -> None:
        with self._lock:
            listings = self._listings.items()
            self._listings = {k: v for k, v in listings if _COMMIT.fullmatch(k[0].revision)}

    def info(self, path: str, *args: Any, **options: Any) -> Info:
        if not _parse(path := self._strip_protocol(path)).path:
            return {"name": path, "size": 0, "type": "directory"}
        if not (info := self._list(self._parent(path), False).get(path)):
            raise FileNotFoundError(path)
        return info

    def ls(self, path: str, detail: bool = True, *args: Any, **options: Any) -> Any:
        return list(found.values() if (found := self._list(path, False)) and detail else found)

    def find(self, path: str, maxdepth: Any = None, withdirs: bool = False, **options: Any) -> Any:  # type: ignore[override]
        found = self._list(path, maxdepth != 1).items()
        kept = {name: info for name, info in found if withdirs or info["type"] == "file"}
        return kept if options.get("detail") else list(kept)

    glob = fsspec.AbstractFileSystem.glob

    def cat_file(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        """The Hub counts the requests that it redirects, so later ones go straight there."""
        name, headers = _parse(path), {"Accept-Encoding": "identity"}
        headers |= {"Range": f"bytes={start}-{end - 1}"} if end else {}
        kind = "" if name.kind == "model" else f"{name.kind}s/"
        revision = quote(name.revision, safe="")
        url = f"{self.endpoint}/{kind}{name.repository}/resolve/{revision}/{quote(name.path)}"
        target = self._targets.get(url)
        if not target or (reply := self._get(target, headers)).status_code >= 400:  # it expires
            reply = self._get(url, build_hf_headers(token=self.token) | headers)
            hf_raise_for_status(reply)
            if end and not str(reply.url).startswith(f"{self.endpoint}/"):
                self._targets[url] = str(reply.url)
        return reply.content  # type: ignore[no-any-return]

    def _get(self, url: str, headers: dict[str, str]) -> Any:
        return get_session().get(url, headers=headers, timeout=self._timeout)


def _info(root: str, entry: Any) -> Info:
    name = f"{root}/{entry.path}"
    if hasattr(entry, "blob_id"):
        return {"name": name, "size": entry.size, "type": "file", "blob_id": entry.blob_id}
    return {"name": name, "size": 0, "type": "directory"}
