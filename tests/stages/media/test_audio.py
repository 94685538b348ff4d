"""`load_audio`, against soundfile and soxr."""

import io
import json
import pickle
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr
import torch
from torch.utils.data import DataLoader

import shardpipe as sp
from reference import assert_resumes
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


def test_a_manifest_is_batched_by_seconds_and_stays_indexed(tmp_path):
    samples, rate = soundfile.read(record(tmp_path / "a.flac", channels=1), dtype="float32")
    rows = [{"file": "a.flac", "offset": n / 20, "duration": (n % 5 + 1) / 10} for n in range(10)]
    (tmp_path / "m.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def build():
        pipe = sp.read(tmp_path / "m.jsonl").shuffle().sharding_filter()
        pipe = pipe.load_audio("file", "audio", root=tmp_path, offset="offset", duration="duration")
        return pipe.batch_by_length(1.0, "duration").collate(lengths=True)

    epoch, *_ = assert_resumes(build, lambda batch: batch["audio"].tolist())
    assert len(build()) == len(epoch)
    for batch in build():
        for i, length in enumerate(batch["audio_lengths"].tolist()):
            assert length == round(batch["duration"][i].item() * rate)
            start = round(batch["offset"][i].item() * rate)
            assert_same(batch["audio"][i, :length], samples[start : start + length])
    for loader in DataLoader(build(), None, num_workers=2), pickle.loads(pickle.dumps(build())):
        assert [batch["audio"].tolist() for batch in loader] == epoch


@pytest.mark.parametrize("stored", ["tar", "parquet"])
def test_the_duration_in_a_files_header(tmp_path, stored):
    files = [record(tmp_path / "a.flac", n / 10).read_bytes() for n in (1, 6, 2, 5)] + [b"junk"]
    if stored == "tar":
        rows = [{"__key__": str(i), "audio": data} for i, data in enumerate(files)]
        sp.from_sequence(rows).write(tmp_path / "a.tar")
    else:
        structs = [{"bytes": data, "path": "a.flac"} for data in files]
        pq.write_table(pa.table({"audio": structs}), tmp_path / "a.parquet")
    rows = sp.read(tmp_path / f"a.{stored}").load_audio("audio", "wave", sample_rate=1000)
    pipe = rows.batch_by_length(1.2, "audio.duration").collate(lengths=True).skip_errors(1)
    assert len(pipe) == 2
    assert [batch["wave_lengths"].tolist() for batch in pipe] == [[600, 500], [200, 100]]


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


def test_files_that_do_not_state_their_length(tmp_path):
    def without_header(samples):
        soundfile.write(path := tmp_path / "a.mp3", samples, 24_000)
        data = path.read_bytes()
        return data[data.index(data[:2], data.index(b"LAME") + 36) :]

    swell = np.random.default_rng(0).normal(0, 0.1, 96_000) * (np.arange(96_000) > 24_000)
    data = without_header(swell)  # the guess is too long, and harmless
    assert 96_000 <= len(load(data)) < soundfile.info(io.BytesIO(data)).frames
    flac = bytearray(record(tmp_path / "a.flac").read_bytes())
    flac[22:26] = bytes(4)
    fading = np.random.default_rng(0).normal(0, 0.3, 480_000) * (np.arange(480_000) < 2400)
    for data in bytes(flac), without_header(fading):
        with pytest.raises(ValueError, match="does not state its length"):
            load(data)


def test_a_lost_page_of_an_ogg_is_an_error(tmp_path):
    data = record(tmp_path / "a.opus", 4).read_bytes()
    assert len(load(data + b"TAG".ljust(128))) == 96_000
    for at in np.linspace(1000, len(data) - 1, 6).astype(int):
        with pytest.raises(ValueError, match="damaged"):
            load(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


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
    with pytest.raises(TypeError, match="put it before the batches"):
        rows.batch(2).load_audio("a")
    with pytest.raises(TypeError, match="give load_audio an output_col"):
        list(rows.map(len, "a").batch_by_length(4, "a.duration"))
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(ImportError, match=r"pip install 'shardpipe\[audio\]'"):
        rows.load_audio("a")
