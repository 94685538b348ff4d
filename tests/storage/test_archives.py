"""Zipped files, and the other suffixes of compression."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pytest

import shardpipe as sp
from webserver import serving

ROWS = [{"a": 1}, {"a": 2}]
TEXTS = {"csv": "a\n1\n2\n", "jsonl": '{"a": 1}\n{"a": 2}\n', "json": '[{"a": 1}, {"a": 2}]'}


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return path


@pytest.mark.parametrize("suffix", TEXTS)
def test_a_zipped_file_reads_as_a_compressed_one(tmp_path, suffix):
    members = {"d/": "", f"d/x.{suffix}": TEXTS[suffix], f"__MACOSX/d/._x.{suffix}": "?"}
    path = write_zip(tmp_path / f"a.{suffix}.zip", members)
    (tmp_path / f"b.{suffix}.gzip").write_bytes(gzip.compress(TEXTS[suffix].encode()))
    assert list(sp.read(path)) == ROWS and list(sp.read(tmp_path)) == ROWS * 2
    with serving(tmp_path) as server:
        assert list(sp.read(f"{server.url}/{path.name}")) == ROWS


def test_an_archive_counts_as_a_folder(tmp_path):
    members = {"README.md": "?", "d/10.csv": "a\n2\n", "d/2.csv": "a\n1\n"}
    path = write_zip(tmp_path / "data.zip", members)
    assert list(sp.read(path)) == list(sp.read_csv(tmp_path / "*.zip")) == ROWS
    assert sp.read_files(path)[0]["data"] == path.read_bytes()
    with serving(tmp_path) as server:
        assert list(sp.read(f"{server.url}/data.zip")) == ROWS


def test_several_members_and_damage_are_refused(tmp_path):
    path = write_zip(tmp_path / "a.csv.zip", {"1.csv": "a\n1\n", "2.csv": "a\n2\n"})
    with pytest.raises(ValueError, match="holds 2 files") as caught:
        sp.read(path)
    assert list(sp.read(str(caught.value).split()[-1])) == ROWS
    data = write_zip(path, {"a.csv": "a\n" + "1\n" * 50}).read_bytes()
    for bad in data[:-9], data[:37] + b"\xff" + data[38:]:
        path.write_bytes(bad)
        with pytest.raises(ValueError, match=r"a\.csv\.zip is cut short, damaged or no zip"):
            sp.read(path)


@pytest.mark.parametrize(("suffix", "codec"), [("tbz2", bz2), ("txz", lzma)])
def test_the_short_suffixes_of_tar(tmp_path, suffix, codec):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("k.txt"))
    (tmp_path / f"a.{suffix}").write_bytes(codec.compress(data.getvalue()))
    assert list(sp.read(tmp_path)) == [{"__key__": "k", "txt": b""}]
