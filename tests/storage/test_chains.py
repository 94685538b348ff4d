"""Chained URLs: members of archives, and fsspec's caches."""

import io
import os
import pickle
import tarfile
import zipfile

import pytest

import shardpipe as sp
from shardpipe.formats.records import spans
from shardpipe.storage.paths import find_files
from webserver import serving

pytestmark = pytest.mark.usefixtures("cache_folder")
KINDS = pytest.mark.parametrize("kind", ["tar", "zip"])


def pack(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, text in members.items():
                archive.writestr(name, text)
        return
    with tarfile.open(path, "w") as archive:
        for name, text in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(text), 1_700_000_000
            archive.addfile(member, io.BytesIO(text.encode()))


def texts(pipe):
    return [row["text"] for row in pipe]


@KINDS
def test_members_of_one_name_stay_apart(tmp_path, kind):
    for number in range(70):  # more than stay open
        pack(tmp_path / f"{number}.{kind}", {"a.txt": f"{number:02}"})
    pipe = sp.read(f"{kind}://a.txt::{tmp_path}/{{0..69}}.{kind}")
    assert texts(pipe) == texts(pickle.loads(pickle.dumps(pipe))) == [f"{n:02}" for n in range(70)]
    urls = [f"{kind}://a.txt::{tmp_path}/{number}.{kind}" for number in (1, 0)]
    assert [file.path for file in find_files(urls, ())] == [
        f"{tmp_path}/{number}.{kind}/a.txt" for number in (1, 0)
    ]
    with pytest.raises(ValueError, match=rf"1\.{kind}"):
        sp.read(urls[::-1]).load_state_dict(sp.read(urls).state_dict())


@KINDS
def test_a_state_knows_a_member_by_its_own_name(tmp_path, kind):
    pack(tmp_path / f"x.{kind}", {"a.txt": "one"})
    pipe = sp.read_text(f"{kind}://a.txt::{tmp_path}/x.{kind}")
    assert pipe._node.fingerprint() == "read_text(a.txt: 3 bytes)"


@KINDS
def test_threads_share_an_archive(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(spans, "BLOCK_BYTES", 20_000)
    lines = [f"{number:099}" for number in range(16_000)]
    members = {f"{n}.txt": "\n".join(lines[n * 1000 :][:1000]) for n in range(16)}
    pack(tmp_path / f"x.{kind}", members)
    assert texts(sp.read_text(f"{kind}://*.txt::{tmp_path}/x.{kind}")) == lines


@KINDS
def test_a_rewritten_archive_is_read_anew(tmp_path, kind):
    url = f"{kind}://a.txt::{(path := tmp_path / f'x.{kind}')}"
    pack(path, {"a.txt": "old", "b.txt": "old"})
    unread = sp.read_text(url.replace("a.txt", "b.txt"))
    assert texts(sp.read_text(url)) == ["old"]
    pack(path, {"a.txt": "new", "b.txt": "new"})
    os.utime(path, (1, 1))
    assert texts(sp.read_text(url)) == ["new"]
    with pytest.raises(OSError, match=rf"x\.{kind}/b\.txt has changed"):
        list(unread.skip_errors(1))


@pytest.mark.parametrize(
    "url",
    [
        "simplecache::{}/a.txt",
        "filecache://::{}/a.txt",
        "zip://a.txt::{}/x.zip",
        "zip://a.txt::simplecache::{}/x.zip",
        "simplecache::zip://a.txt::{}/x.zip",
    ],
)
def test_chains_over_a_server_show_no_secret(tmp_path, cache_folder, url):
    (tmp_path / "a.txt").write_text("one")
    pack(tmp_path / "x.zip", {"a.txt": "one"})
    options = {"simplecache": {"cache_storage": str(tmp_path / "kept")}}
    with serving(tmp_path) as server:
        url = url.format(server.url) + "?token=hunter2"
        pipe = sp.read(url, storage_options=options)
        assert texts(pipe) == ["one"]
        with pytest.raises(FileNotFoundError, match=r"b\.txt") as error:
            sp.read(url.replace("a.txt", "b.txt"), storage_options=options)
        shown = [list(pipe.with_origin()), pipe.state_dict(), pipe.explain(), error.value]
    shown += [path.read_bytes() for path in cache_folder.glob("*/*")]
    assert "hunter2" not in repr(shown)
