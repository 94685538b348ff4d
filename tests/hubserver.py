"""A Hugging Face Hub on loopback, with one repository. Its files come from a second server."""

import hashlib
import json
import re
from collections import Counter
from contextlib import contextmanager
from urllib.parse import parse_qs, quote, unquote, urlsplit

import webserver

REPOSITORY, PAGE = "hf://datasets/me/data", 5


class Hub:
    """Commit c's files lie in `folder / c`. `calls` counts requests as the Hub's limits do."""

    def __init__(self, folder, server, files):
        self.folder, self.server, self.files = folder, server, files
        self.options = {"endpoint": server.url, "token": "hf_secret"}
        self.branches, self.calls, self.signature = {}, Counter(), 0

    def push(self, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        for name, data in files.items():
            (self.folder / commit / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / commit / name).write_bytes(data)
        self.branches[branch] = commit
        return commit


class HubHandler(webserver.Handler):
    def send_json(self, value, headers=()):
        self.reply(200, len(body := json.dumps(value).encode()), headers)
        self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        route = r"(/api)?/datasets/me/data(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(route, url.path)):
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if self.headers.get("Authorization") != "Bearer hf_secret":
            return self.reply(401)
        revision, name = unquote(match[3] or "main"), unquote(match[4] or "")
        commit = hub.branches.get(revision, revision)
        hub.calls["api" if match[1] else "resolve"] += 1
        if not (path := hub.folder / commit / name).exists():
            return self.reply(404)
        if match[2] == "resolve":
            signed = f"{hub.files.url}/{commit}/{quote(name)}?signature={hub.signature}"
            return self.reply(302, headers={"Location": signed})
        if match[2] != "tree":
            return self.send_json({"id": "me/data", "sha": commit})
        query = parse_qs(url.query)
        deep, start = query["recursive"][0].lower(), int(query.get("cursor", [0])[0])
        paths = sorted(path.rglob("*") if deep == "true" else path.iterdir())
        more = f'<{self.server.url}{url.path}?recursive={deep}&cursor={start + PAGE}>; rel="next"'
        entries = [entry(each, hub.folder / commit) for each in paths[start : start + PAGE]]
        return self.send_json(entries, {"Link": more} if paths[start + PAGE :] else {})


def entry(path, root):
    data = path.read_bytes() if path.is_file() else b""
    return {
        "type": "file" if path.is_file() else "directory",
        "path": str(path.relative_to(root)),
        "size": len(data),
        "oid": hashlib.sha1(data).hexdigest(),
    }


class SignedHandler(webserver.Handler):
    def do_GET(self):
        signed = self.path.endswith(f"?signature={self.server.hub.signature}")
        return super().do_GET() if signed and not self.headers["Authorization"] else self.reply(403)


@contextmanager
def serving_hub(folder):
    with webserver.serving(folder) as server, webserver.serving(folder) as files:
        server.RequestHandlerClass, files.RequestHandlerClass = HubHandler, SignedHandler
        server.hub = files.hub = Hub(folder, server, files)
        yield server.hub
