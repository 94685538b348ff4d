"""A cache of raw files: each is done once, rows lead back to it, and the cache outlives it."""

import json
import os
import shutil
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import shardpipe as sp
from jobs.parts import drain, loader
from shardpipe.stages import cache

SAMPLES = Path(__file__).parents[2] / "stages"
SUFFIXES = "jsonl.zst", "parquet", "csv", "txt"


def save(path, numbers):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"text": [f"doc {number}" for number in numbers]})
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=7)
    elif path.suffix == ".csv":
        pa.csv.write_csv(table, path)
    else:
        line = (lambda row: row["text"]) if path.suffix == ".txt" else json.dumps
        with pa.output_stream(path) as file:
            file.write("".join(f"{line(row)}\n" for row in table.to_pylist()).encode())


def number_of(text):
    return int(text.split()[1])


def expected(numbers):
    return [{"input_ids": [n] * (1 + n % 5)} for n in numbers if n % 3]


class Job:
    """Filters and tokenises, and notes the documents that it has tokenised."""

    def __init__(self, folder):
        self.raw, self.path, self.seen = folder / "raw", folder / "cache", []

    def tokenise(self, rows):
        self.seen += (numbers := list(map(number_of, rows["text"])))
        return {"input_ids": [[n] * (1 + n % 5) for n in numbers]}

    def tokens(self, **options):
        texts = sp.read(self.raw, **options).filter(lambda text: number_of(text) % 3 > 0, "text")
        return texts.map_columns(self.tokenise, batch_size=8)

    def run(self, key="v1", **options):
        self.seen.clear()
        return self.tokens(**options).cache(self.path, key)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_FEWEST_ROWS", 4)
    return Job(tmp_path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_adding_or_changing_a_file_redoes_that_file_alone(job, suffix):
    files = {}
    changes = (1, range(20)), (3, range(20, 50)), (0, range(100, 190)), (1, range(60, 80))
    for name, numbers in changes:
        save(job.raw / f"{name}.{suffix}", numbers)
        files[name] = numbers
        rows = expected(n for name in sorted(files) for n in files[name])
        assert list(job.run()) == list(sp.read_cache(job.path)) == rows
        assert job.seen == [n for n in numbers if n % 3]
    os.remove(job.raw / f"0.{suffix}")
    assert (list(job.run()), job.seen) == (expected([*files[1], *files[3]]), [])
    assert (list(job.run("v2")), len(job.seen)) == (list(job.run()), 33)


def test_a_readers_options_and_a_files_folders_are_seen(job):
    for suffix in "parquet", "jsonl":
        save(job.raw / suffix / "part=1" / f"a.{suffix}", range(4))
        assert {row["part"] for row in sp.read(job.raw / suffix).cache(job.path, "v1")} == {1}
        save(job.raw / suffix / "part=x" / f"a.{suffix}", range(4))
        for options in {}, {"columns": ["part"]}:
            source = sp.read(job.raw / suffix, **options)
            assert list(source.cache(job.path, "v1")) == list(source)
    for text in "doc 1", "doc 2":
        source = sp.read(job.raw / "parquet", filters=[("text", "==", text)])
        assert [row["text"] for row in source.cache(job.path, "v1")] == [text] * 2


def test_draws_are_those_of_a_new_build_when_files_move_the_rows(job):
    for name in 1, 0, 2:
        save(job.raw / f"{name}.txt", range(9))
        pipe = sp.read(job.raw).random_map(lambda row, rng: rng.random())
        assert list(pipe.cache(job.path, "v1")) == list(pipe)


def bad_sevens(row):
    if not (number := number_of(row["text"])) % 7:
        raise ValueError(number)
    return {"n": number}


SHAPES = {
    "mapped": lambda rows: rows.map(dict),
    "filtered": lambda rows: rows.filter(lambda row: number_of(row["text"]) % 4 > 0),
    "expanded": lambda rows: rows.flatmap(lambda row: [row] * (number_of(row["text"]) % 3)),
    "skipping": lambda rows: rows.map(bad_sevens).skip_errors(99).prefetch(threads=2),
    "shuffled": lambda rows: rows.shuffle().filter(lambda row: len(row["text"]) > 5),
    "joined": lambda rows: rows.skip(30).concat(rows.header(3)),
    "streamed": lambda rows: rows.filter(bool).shuffle(buffer_size=9),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_origins_lead_back_to_the_raw_file_and_row(job, shape):
    for name in range(3):
        save(job.raw / f"{name}.jsonl.zst", range(100 * name, 100 * name + 20))
    pipe = shape(sp.read(job.raw))
    rows = list(pipe)
    pipe.cache(job.path, "v1")
    shutil.rmtree(job.raw)
    cached = sp.read_cache(job.path)
    assert list(cached) == rows
    for row in cached.shuffle().with_origin():
        name, number = divmod(row.get("n") or number_of(row["text"]), 100)
        place = {"file": str(job.raw / f"{name}.jsonl.zst"), "row": number}
        assert row["__origin__"] == {"source": "cache", **place}


def test_an_error_after_the_cache_names_the_raw_row(job):
    save(job.raw / "a.parquet", range(10, 30))
    with pytest.raises(ZeroDivisionError, match=r"a\.parquet, row 7"):
        list(job.run().map(lambda row: 1 / (row["input_ids"][0] - 17)))


def test_a_state_holds_without_the_raw_files_and_not_on_others(job):
    save(job.raw / "a.txt", range(10, 70))
    pipe = job.run().shuffle().pack(4)
    rows = [row["input_ids"].tolist() for row in pipe]
    pipe.set_epoch(0)
    list(islice(pipe, 5))
    state = pipe.state_dict()
    shutil.rmtree(job.raw)
    shutil.copytree(job.path, moved := job.path.with_name("moved"))
    pipe = sp.read_cache(moved).shuffle().pack(4)
    pipe.load_state_dict(state)
    assert [row["input_ids"].tolist() for row in drain(loader(pipe))] == rows[5:]

    save(job.raw / "a.txt", range(69, 9, -1))
    job.run()
    with pytest.raises(ValueError, match="from other data"):
        sp.read_cache(job.path).shuffle().pack(4).load_state_dict(state)


def test_several_caches_need_a_choice(job):
    with pytest.raises(FileNotFoundError, match="no finished cache"):
        sp.read_cache(job.path)
    save(job.raw / "a.txt", range(9))
    job.run()
    sp.arange(3).cache(job.path, "numbers")
    with pytest.raises(ValueError, match="several caches; choose with key="):
        sp.read_cache(job.path)
    assert list(sp.read_cache(job.path, "numbers")) == [0, 1, 2]
    with pytest.raises(FileNotFoundError, match=r"key='v2'; it has \['numbers', 'v1'\]"):
        sp.read_cache(job.path, "v2")

    os.rename(job.raw / "a.txt", job.raw / "b.txt")
    job.run()
    with pytest.raises(ValueError, match="several caches") as caught:
        sp.read_cache(job.path, "v1")
    for line in str(caught.value).splitlines()[1:]:
        assert list(sp.read_cache(line.split(":")[0].strip())) == expected(range(9))
    with pytest.raises(ValueError, match="read it with read_cache"):
        sp.read(job.path)


def test_the_pinned_samples_are_read():
    assert sp.read_cache(SAMPLES / "cache_format_1")[-2][0].isoformat() == "2020-01-02"
    cached = sp.read_cache(SAMPLES / "cache_format_2")
    assert list(cached) == expected([*range(6), *range(70_000, 70_003)])
    origin = cached.with_origin()[4]["__origin__"]
    assert origin == {"source": "cache", "file": "memory:///raw/1.txt", "row": 0}


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 3}', "has format 3"), ("{", "no cache's manifest")]
)
def test_an_unknown_manifest_is_refused(tmp_path, text, message):
    (tmp_path / "cache.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        sp.read_cache(tmp_path)
