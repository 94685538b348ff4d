"""A job scans a corpus once, however many machines it has, and only when the data has changed."""

import gzip
import json
import logging
from collections import Counter

import pytest
import torch.distributed as dist

import shardpipe as sp
from jobs.parts import torchrun
from shardpipe.formats.records.lines import TextSource
from shardpipe.storage import files
from shardpipe.storage.indexes import cached, scanning
from webserver import serving

pytestmark = pytest.mark.usefixtures("cache_folder")


def test_ranks_divide_the_scan_and_none_waits_for_one_that_does_not_load(tmp_path):
    text = "".join(json.dumps({"id": i, "text": "a" * 90}) + "\n" for i in range(400))
    for name in "abcd":
        (tmp_path / name).mkdir()
        for number in range(40):
            (tmp_path / name / f"{number}.jsonl").write_text(text)
    (tmp_path / "bad.tar").write_bytes(b"?" * 2000)
    with serving(tmp_path, 0.02) as server:
        (tmp_path / "url").write_text(server.url)
        seen = torchrun("scans", 2, tmp_path)
        # A scan opens a file of JSON twice: for its shape, and for its lines.
        whole = Counter(
            path for path, asked in server.gets() if asked == f"bytes=0-{len(text) - 1}"
        )
        assert len(whole) == 160 and len({*whole.values()}) == 1 and max(whole.values()) <= 2
    assert seen["no group"] == seen["group"] == [16_000] * 2 and seen["alone"] == [None, 16_000]
    assert seen["made a group"] == [False] * 2
    assert len(seen["error"]) == 2 and all("bad.tar" in text for text in seen["error"])
    rows = sp.read(tmp_path / "d", index=tmp_path / "index")
    assert [row["id"] for row in rows] == list(range(400)) * 40


def test_a_rank_that_falls_silent_is_not_waited_for(tmp_path, monkeypatch):
    store, file = dist.HashStore(), files.File(str(tmp_path), 0)
    monkeypatch.setattr(scanning, "_job_store", lambda: store)
    monkeypatch.setattr(scanning, "PATIENCE", 0.05)

    def stuck(file):
        assert scanning.Peers().obtain("key", file, None, wait=False) is None
        return scanning.Peers().obtain("key", file, lambda file: b"own", wait=True) * 2**22

    assert scanning.Peers().obtain("key", file, stuck, wait=False) == b"own" * 2**22
    assert scanning.Peers().obtain("key", file, None, wait=True) == b"own" * 2**22


def test_a_long_scan_is_announced_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cached, "_LONG_LOCAL", 4)
    for name, text in {"short": "a\n", "long": "a\nb\n"}.items():
        (tmp_path / name).write_text(text)
    with caplog.at_level(logging.WARNING):
        for name in "short", "long", "long":
            sp.read_text(tmp_path / name)
    (message,) = caplog.messages
    assert all(word in message for word in ("long", "GB", "--to URL", "index=False"))


def test_a_chmod_invalidates_nothing(tmp_path, monkeypatch, cache_folder):
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a\nbc\n"))
    expected, before = list(sp.read_text(path)), sorted(cache_folder.rglob("*"))
    path.chmod(0o400)
    monkeypatch.setattr(TextSource, "scan", None)
    assert list(sp.read_text(path)) == expected and sorted(cache_folder.rglob("*")) == before


def test_a_new_signature_invalidates_nothing_but_another_query_does(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n")
    with serving(tmp_path) as server:

        def fetches(query):
            server.requests.clear()
            assert len(list(sp.read_text(f"{server.url}/a.txt?{query}"))) == 2
            return bool(server.gets())

        assert fetches("versionId=1&X-Amz-Date=1&X-Amz-Signature=a")
        assert not fetches("versionId=1&X-Amz-Date=2&X-Amz-Signature=b")
        assert not fetches("sv=1&se=2&sp=r&sig=c&versionId=1")
        assert fetches("versionId=2&X-Amz-Date=2&X-Amz-Signature=b")
