"""The clients of GCS and Azure, against the few requests of those stores that a read makes."""

import json
import os
from urllib.parse import parse_qs, urlsplit

import fsspec
import pytest

import shardpipe as sp
from webserver import Handler, serving

LINES = [f"line {number}" for number in range(50)]


class Gcs(Handler):
    def do_GET(self):
        status, query = (self.server.folder / "a.txt").stat(), parse_qs(urlsplit(self.path).query)
        generation = str(status.st_mtime_ns)
        if query.get("ifGenerationMatch", [generation]) != [generation]:
            return self.reply(412)
        if "alt" in query:
            self.path = "/a.txt"
            return super().do_GET()
        if "prefix" in query:
            # gcsfs races each lookup with a listing. An answer would bring more requests, late.
            self.close_connection = True
            return self.server.closing.wait()
        self.server.requests.append(("HEAD", self.path, None))
        facts = {"name": "a.txt", "size": str(status.st_size), "generation": generation}
        body = json.dumps({"kind": "storage#object", "etag": f"C{generation}=", **facts}).encode()
        self.reply(200, len(body))
        self.wfile.write(body)


class Azure(Handler):
    def do_GET(self):
        self.path = "/a.txt"
        if span := self.headers.get("x-ms-range"):
            self.headers["Range"] = span
        super().do_GET()

    do_HEAD = do_GET

    def reply(self, status, length=0, headers=()):
        super().reply(status, length, {"x-ms-blob-type": "BlockBlob", **dict(headers)})


def gcs(url):
    from gcsfs.core import GCSFileSystem

    # The default class would ask Google for the kind of the bucket, whatever its endpoint.
    fsspec.register_implementation("gs", GCSFileSystem, clobber=True)
    return "gs://bucket/a.txt", {"token": "anon", "project": "p", "endpoint_url": url}


def azure(url):
    text = f"AccountName=account;AccountKey=ZHVtbXk=;BlobEndpoint={url}/account"
    return "az://bucket/a.txt", {"connection_string": text}


@pytest.mark.parametrize(("handler", "locate"), [(Gcs, gcs), (Azure, azure)])
def test_a_read_checks_the_version_with_no_other_request(tmp_path, handler, locate):
    (tmp_path / "a.txt").write_text("\n".join(LINES))
    with serving(tmp_path) as server:
        server.RequestHandlerClass, (url, options) = handler, locate(server.url)
        pipe = sp.read_text(url, index=False, storage_options=options)
        server.requests.clear()
        assert [row["text"] for row in pipe] == LINES
        assert {method for method, _, _ in server.requests} == {"GET"}
        os.utime(tmp_path / "a.txt", (1, 1))
        with pytest.raises(OSError, match=r"a\.txt has changed"):
            list(pipe)
