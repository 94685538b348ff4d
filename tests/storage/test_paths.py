"""From what users type to a list of files."""

import os
from pathlib import Path

import pytest

from shardpipe.storage.paths import find_files


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(path))


def found(paths):
    return [os.path.relpath(file.path) for file in find_files(paths, (".bin",))]


@pytest.mark.parametrize(
    "paths", ["d", "d/", Path("d"), "d/*.bin", "d/**", "*/s*", "d/s{10,1,2}.bin", "~/d", ["d"]]
)
def test_files_come_in_natural_order(paths, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    make("d/s10.bin", "d/s2.bin", "d/s1.bin")
    assert found(paths) == ["d/s1.bin", "d/s2.bin", "d/s10.bin"]


def test_a_list_keeps_its_order_and_its_repeats():
    make("a1.bin", "a2.bin", "b.dat")
    expected = ["b.dat", "a1.bin", "a2.bin", "b.dat"]
    assert found(["b.dat", "a*", Path("b.dat")]) == found(iter(expected)) == expected


def test_a_brace_range_keeps_its_zeros_and_notices_a_gap():
    make("s008.bin", "s009.bin", "s010.bin", "s012.bin")
    assert found("s{008..010}.bin") == ["s008.bin", "s009.bin", "s010.bin"]
    with pytest.raises(FileNotFoundError, match=r"s011\.bin"):
        found("s{008..012}.bin")


@pytest.mark.parametrize("paths", ["d", "d/**/*.bin"])
def test_hidden_and_unfinished_files_are_ignored(paths):
    make("d/10/a.bin", "d/9/a.bin", "d/README", "d/_SUCCESS", "d/._a.bin", "d/.a.bin.crc")
    make("d/.cache/a.bin", "d/_temporary/0/a.bin", "d/__MACOSX/a.bin")
    assert found(paths) == ["d/9/a.bin", "d/10/a.bin"]


def test_a_hidden_name_is_read_when_spelled_out():
    make(".cache/a.bin", ".b.bin")
    assert found([".cache", ".cache/*.bin", ".b.bin"]) == [".cache/a.bin"] * 2 + [".b.bin"]


@pytest.mark.parametrize("name", ["run [1]", "a b", "{x,y}", "what?", "a\\b", "é"])
def test_a_name_that_exists_is_no_pattern(name):
    path = f"{name}/{name}.bin"
    make(path, "run 1/other.bin")
    assert found(path) == found(name) == found(f"{name}/*.bin") == [path]


def test_a_path_is_followed_as_the_system_follows_it():
    make("far/away/x", "far/a.bin", "a.bin")
    os.symlink("far/away", "link")
    (file,) = find_files("link/../a.bin", (".bin",))
    assert Path(file.path).read_text() == "far/a.bin"


@pytest.mark.parametrize(
    ("paths", "kind", "message"),
    [
        ("gone.bin", FileNotFoundError, r"no file matches 'gone\.bin'"),
        ("d/*.bin", FileNotFoundError, r"no file matches 'd/\*\.bin'"),
        ("", FileNotFoundError, "no file matches ''"),
        ("d", FileNotFoundError, r"d holds no \.bin file"),
        ([], ValueError, "empty"),
        ({"d"}, TypeError, "sorted"),
        ({"d": "a.bin"}, TypeError, "a list of them, got {'d'"),
        (None, TypeError, "got None"),
        ("memory://a.bin", FileNotFoundError, r"memory://.*a\.bin"),
    ],
)
def test_finding_nothing_is_an_error(paths, kind, message):
    make("d/README")
    with pytest.raises(kind, match=message):
        found(paths)


def test_a_named_pipe_is_refused():
    os.mkfifo("a.bin")
    with pytest.raises(ValueError, match=r"a\.bin is a pipe"):
        found("a.bin")
