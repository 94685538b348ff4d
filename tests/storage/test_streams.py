"""Compressed files, through the readers and through `decompress`."""

import bz2
import gzip
import io
import itertools
import lzma
import tarfile

import pytest

import shardpipe as sp
from shardpipe.storage.streams import Joined, codec

PACKERS = {".gz": gzip, ".zst": codec("zstd"), ".bz2": bz2, ".xz": lzma}
LINES = [f"line {number}" for number in range(300)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()


def read(path):
    return [row["text"] for row in sp.read_text(path)]


def opened(path):
    files = sp.from_iterable([str(path)]).open_files("b").decompress()
    return list(files.readlines(decode=True, return_path=False))


@pytest.mark.parametrize("way", [read, opened])
@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz"])
def test_joined_streams_are_read_whole_past_their_padding(tmp_path, suffix, way):
    one, path = PACKERS[suffix].compress(TEXT), tmp_path / f"a.txt{suffix}"
    path.write_bytes(one + one + bytes(2**17) + one + bytes(4))
    assert way(path) == LINES * 3


@pytest.mark.parametrize(
    ("suffix", "way"), [*itertools.product([".bz2", ".xz"], [read, opened]), (".zst", read)]
)
def test_a_fault_in_a_later_stream_is_an_error(tmp_path, suffix, way):
    one = PACKERS[suffix].compress(TEXT)
    for at in (0, 3) if suffix == ".zst" else (0, 5, len(one) // 2):  # zstd has no checksum
        flipped = one[:at] + bytes([one[at] ^ 1]) + one[at + 1 :]
        for number, rest in enumerate([flipped + one, one[: at + 1]]):
            (path := tmp_path / f"{at}-{number}.txt{suffix}").write_bytes(one + rest)
            with pytest.raises((ValueError, OSError, EOFError, lzma.LZMAError), match=path.name):
                way(path)


def test_zstd_with_a_long_window_is_read_after_another_stream(tmp_path):
    zstd, path = codec("zstd"), tmp_path / "a.txt.zst"
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    path.write_bytes(zstd.compress(TEXT * 500) + packer.compress(TEXT) + packer.flush())
    assert read(path) == LINES * 501


def test_joined_streams_seek_as_a_file_does():
    file = io.BufferedReader(Joined(io.BytesIO(bz2.compress(TEXT) * 2), "bz2"), 16)
    plain = io.BytesIO(TEXT * 2)
    for offset, whence in (2000, 0), (-30, 2), (5, 0), (len(TEXT), 1), (-900, 1):
        assert file.seek(offset, whence) == plain.seek(offset, whence)
        assert file.read(20) == plain.read(20)


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.csv", "a.tar"])
def test_compressed_data_under_a_plain_name_is_named_as_such(tmp_path, name, suffix):
    (tmp_path / name).write_bytes(PACKERS[suffix].compress(TEXT + bytes(tarfile.RECORDSIZE)))
    with pytest.raises(ValueError, match=f"{name} holds compressed data.*suffix {suffix}"):
        sp.read(tmp_path / name)
