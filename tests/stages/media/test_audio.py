"""`load_audio`, against soundfile and soxr."""

import sys

import numpy as np
import pytest
import soundfile
import soxr
import torch

import shardpipe as sp
from webserver import serving

KINDS = {"wav": {}, "flac": {}, "mp3": {}, "opus": {"format": "OGG", "subtype": "OPUS"}}


def record(path, seconds=1.0, rate=24_000, channels=2, **options):
    noise = np.random.default_rng(0).normal(0, 0.1, (round(seconds * rate), channels))
    soundfile.write(path, noise, rate, **KINDS[path.suffix[1:]], **options)
    return path


def load(value, **options):
    return sp.from_sequence([{"a": value}]).load_audio("a", **options)[0]["a"]


def assert_same(got, expected):
    torch.testing.assert_close(got, torch.from_numpy(expected), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_samples_are_soundfiles_and_soxrs(tmp_path, kind):
    path = record(tmp_path / f"a.{kind}")
    samples, rate = soundfile.read(path, dtype="float32")
    data = path.read_bytes()
    for value in path, data, {"bytes": data, "path": None}, {"bytes": None, "path": str(path)}:
        assert_same(load(value, mono=False), samples.T)
    assert_same(load(path, sample_rate=rate), samples.mean(1))
    assert_same(load(path, sample_rate=16_000), soxr.resample(samples.mean(1), rate, 16_000))
    assert_same(load(path, sample_rate=8000, mono=False), soxr.resample(samples, rate, 8000).T)
    part, _ = soundfile.read(path, 7200, start=6960, dtype="float32")
    assert_same(load(data, offset=0.29, duration=0.3), part.mean(1))
    assert load(None) is None


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "FLOAT", "ULAW"])
@pytest.mark.parametrize("channels", [1, 2, 6])
def test_every_depth_and_number_of_channels(tmp_path, subtype, channels):
    path = record(tmp_path / "a.wav", 0.1, channels=channels, subtype=subtype)
    samples, _ = soundfile.read(path, dtype="float32", always_2d=True)
    assert_same(load(path, mono=False), samples.T)
    assert_same(load(path), samples.mean(1))


@pytest.mark.parametrize("kind", ["wav", "flac"])
def test_a_store_sends_only_the_part_that_is_asked_for(tmp_path, kind):
    path = record(tmp_path / f"a.{kind}", 40)
    with serving(tmp_path) as server:
        part = load(path.name, root=server.url, offset=30, duration=1)
        assert server.take_counts()[1] < path.stat().st_size / 4
        assert torch.equal(load(path.name, root=server.url), load(path))
        assert server.take_counts()[0] == 1
        pipe = sp.from_sequence([path.name]).load_audio(None, root=server.url, offset=1)
        server.faults += [0, 403, 403, 403]
        with pytest.raises(OSError, match="403"):
            list(pipe.skip_errors(1))
    assert torch.equal(part, load(path)[30 * 24_000 : 31 * 24_000])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("keep", [0, 0.001, 0.6])
def test_a_cut_file_is_an_error_that_names_it(tmp_path, kind, keep):
    data = record(good := tmp_path / f"good.{kind}", 3).read_bytes()
    (bad := tmp_path / f"bad.{kind}").write_bytes(data[: int(keep * len(data))])
    pipe = sp.from_sequence([good, bad, good]).load_audio(None)
    with pytest.raises(ValueError, match=rf"(?s)(damaged|cut short).*bad\.{kind}.*row 1"):
        list(pipe)
    assert len(list(pipe.skip_errors(1))) == 2


def test_a_wav_that_was_written_to_a_pipe_is_whole(tmp_path):
    data = (path := record(tmp_path / "a.wav")).read_bytes()
    unsized = data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:]
    assert torch.equal(load(unsized), load(path))


def test_too_short_and_too_long(tmp_path):
    path = record(tmp_path / "a.wav")
    assert len(load(path, duration=1.04)) == 24_000
    for part in {"duration": 2}, {"offset": 1}, {"offset": 0.5, "duration": 1}:
        with pytest.raises(ValueError, match=r"(?s)too short: it lasts 1\.000 s.*a\.wav"):
            load(path, **part)
    slow = record(tmp_path / "slow.wav", 20_000, rate=1)
    with pytest.raises(ValueError, match=r"(?s)over the limit.*slow\.wav"):
        load(slow, sample_rate=16_000)


def test_bad_options_and_a_missing_package(monkeypatch):
    rows = sp.from_sequence([{"a": b"", "t": -1}])
    for options in {"sample_rate": 0}, {"offset": -1}, {"duration": float("nan")}:
        with pytest.raises(ValueError, match="load_audio"):
            rows.load_audio("a", **options)
    with pytest.raises(ValueError, match=r"(?s)must be seconds.*row 0"):
        list(rows.load_audio("a", offset="t"))
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(ImportError, match=r"pip install 'shardpipe\[audio\]'"):
        rows.load_audio("a")
