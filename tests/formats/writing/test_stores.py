"""`write` and `cache` to an S3 server on loopback, and to a store whose uploads show at once."""

import multiprocessing
import os
import signal
import uuid
from itertools import islice

import fsspec
import pytest
import torch

import shardpipe as sp
from shardpipe.formats.cache import parts
from shardpipe.stages import cache
from shardpipe.storage import remote

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


class Place:
    def __init__(self, url, **options):
        self.url, self.options = url, {"storage_options": options}
        self.system = fsspec.url_to_fs(url, use_listings_cache=False, **options)[0]

    def read(self, name=""):
        return [row["value"] for row in sp.read(f"{self.url}/{name}", **self.options)]

    def names(self):
        found = map(os.path.basename, self.system.ls(self.url, detail=False))
        return sorted(name for name in found if not name.endswith(".parts"))


@pytest.fixture
def s3(s3_endpoint):
    bucket = uuid.uuid4().hex
    place = Place(f"s3://{bucket}/out", key="dummy", secret="dummy", endpoint_url=s3_endpoint)
    place.system.mkdir(bucket)
    return place


@pytest.fixture(params=["s3", "memory"])
def place(request):
    if request.param == "s3":
        return request.getfixturevalue("s3")
    return Place(f"memory:///{uuid.uuid4().hex}")


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(cache, "_FEWEST_ROWS", 4)
    monkeypatch.setattr(cache, "_PART_BYTES", 400)
    monkeypatch.setattr(parts, "PIECE_BYTES", 400)


def run_ranks(job, count):
    """The exit codes of so many processes, with torchrun's variables, that begin together."""
    context = multiprocessing.get_context("fork")
    begin = context.Barrier(count)

    def main(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(count))
        begin.wait()
        job(rank)

    processes = [context.Process(target=main, args=[rank]) for rank in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("suffix", ["parquet", "csv.gz"])
def test_one_file_is_replaced_only_when_asked(place, suffix, cache_folder):
    url = f"{place.url}/a.{suffix}"
    assert sp.arange(5).write(url, **place.options) == [url]
    with pytest.raises(FileExistsError, match="ask to overwrite"):
        sp.arange(3).write(url, **place.options)
    with pytest.raises(FileExistsError, match="is an input"):
        sp.read(url, **place.options).write(url, overwrite=True, **place.options)
    with pytest.raises(ZeroDivisionError):
        sp.arange(9).map(lambda x: x // (7 - x)).write(url, overwrite=True, **place.options)
    assert place.read() == list(range(5))
    sp.arange(3).write(url, overwrite=True, **place.options)
    assert (place.names(), place.read()) == ([f"a.{suffix}"], [0, 1, 2])
    assert not os.listdir(cache_folder / "uploads")


def test_a_data_set_is_read_only_once_all_ranks_have_written_it(place):
    def write(rank, size, **options):
        rows = sp.arange(size).sharding_filter(rank=rank, world_size=2)
        return rows.write(f"{place.url}/a.parquet", 4, **options, **place.options)

    for size, overwrite in (20, False), (4, True):
        files = write(0, size, overwrite=overwrite)
        for name in "", "a-*.parquet":
            with pytest.raises(OSError, match="lacks parts: rank 1 of 2"):
                place.read(name)
        assert place.read(os.path.basename(files[0])) == [0, 1, 2, 3]
        write(1, size, overwrite=overwrite)
        assert place.read() == place.read("*.parquet") == list(range(size))
    for rank in range(2):  # the second has no part there, and must not add its own
        with pytest.raises(FileExistsError, match=r"a-00000\.parquet exists"):
            write(rank, 9)
    assert place.read() == list(range(4))


def test_a_megatron_pair(place):
    sp.from_sequence([[1, 2], [3]]).write(f"{place.url}/a.idx", **place.options)
    documents = sp.read_megatron(f"{place.url}/a", **place.options)
    assert [row["input_ids"].tolist() for row in documents] == [[1, 2], [3]]


@pytest.mark.parametrize("moment", ["making", "uploaded"])
def test_a_killed_write_goes_on_with_other_ranks(s3, moment, tmp_path, monkeypatch):
    """Rank 1 of 2 dies at its second part, whose number is 3."""
    call, fatal = remote.Store.call, [True]

    def calling(store, name, request, verb="read"):
        due = fatal and verb == "write" and name.endswith("a-00003.arrow")
        result = call(store, name, request, verb)
        return die() if due else result

    def step(x):
        (tmp_path / f"{len(fatal)} {x}").touch()
        return die() if fatal and (moment, x) == ("making", 35) else x

    def job(rank):
        rows = sp.arange(60).sharding_filter().map(step)
        rows.write(f"{s3.url}/a.arrow", 10, key="v1", **s3.options)

    monkeypatch.setattr(remote.Store, "call", calling)
    assert run_ranks(job, 2) == [0, -signal.SIGKILL]
    there = [0, 1, 2, *[3] * (moment == "uploaded"), 4]
    assert [s3.read(name) for name in s3.names()] == [[*range(10 * n, 10 * n + 10)] for n in there]
    with pytest.raises(OSError, match="lacks parts"):
        s3.read()
    fatal.clear()
    assert run_ranks(job, 3) == [0, 0, 0]
    assert s3.read() == list(range(60))
    again = sorted(int(path.name[2:]) for path in tmp_path.glob("0 *"))
    assert again == [*range(30, 40), *range(50, 60)]


def test_parts_with_other_columns_are_refused(place):
    rows = sp.from_sequence([1, 0.5])
    with pytest.raises(ValueError, match="do not go with the other parts'"):
        rows.write(f"{place.url}/a.parquet", 1, **place.options)


def test_a_failure_names_the_file_and_no_secret(s3_endpoint):
    options = {"key": "dummy", "secret": "hunter2", "endpoint_url": s3_endpoint}
    with pytest.raises(FileNotFoundError, match=r"cannot write s3://absent/a\.csv") as caught:
        sp.arange(3).write("s3://absent/a.csv", storage_options=options)
    assert "hunter2" not in str(caught.value)


def tokens(text):
    return {"input_ids": [int(text["text"])] * (1 + int(text["text"]) % 7)}


def corpus(folder):
    for name in range(3):
        (folder / f"{name}.txt").write_text("".join(f"{100 * name + n}\n" for n in range(30)))
    return sp.read(folder / "*.txt").filter(lambda row: int(row["text"]) % 4 > 0)


def lists(pipe):
    return [list(map(int, row["input_ids"])) for row in pipe]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_cache_in_a_store_shuffles_packs_and_resumes(place, tmp_path, streamed):
    texts = corpus(tmp_path).header(99) if streamed else corpus(tmp_path)
    rows = lists(texts.map(tokens))
    assert lists(texts.map(tokens).cache(place.url, "v1", **place.options)) == rows
    cached = sp.read_cache(place.url, **place.options)
    assert lists(texts.map(tokens).cache(place.url, "v1", **place.options)) == rows

    shuffled = list(cached.shuffle().with_origin())
    assert sorted(lists(shuffled)) == rows != lists(shuffled)
    for row in shuffled:
        name, number = divmod(row["input_ids"][0], 100)
        assert (row["__origin__"]["file"], row["__origin__"]["row"]) == (
            str(tmp_path / f"{name}.txt"),
            number,
        )
    old, new = (cached.shuffle().pack(16) for _ in range(2))
    packs = list(islice(old, 3))
    new.load_state_dict(old.state_dict())
    packs += new
    packed = torch.cat([pack["input_ids"][pack["segment_ids"] > 0] for pack in packs])
    assert sorted(packed.tolist()) == [token for row in rows for token in row]


@pytest.mark.parametrize("fate", ["live", "die"])
def test_ranks_share_a_cache_and_finish_a_dead_ones_parts(s3, tmp_path, monkeypatch, fate):
    monkeypatch.setattr(parts, "PATIENCE_SECONDS", 0.5 if fate == "die" else 60)
    texts = corpus(tmp_path)

    def step(row):
        with open(tmp_path / f"rank {os.environ['RANK']}", "a") as file:
            print(row["text"], file=file)
        return (
            die() if (os.environ["RANK"], row["text"], fate) == ("0", "21", "die") else tokens(row)
        )

    def job(rank):
        cached = texts.map(step).cache(s3.url, "v1", **s3.options)
        own = lists(cached.sharding_filter(uneven="allow"))
        assert own == lists(texts.map(tokens).unsharded())[rank::3]

    assert run_ranks(job, 3) == [-signal.SIGKILL * (fate == "die"), 0, 0]
    done = [(tmp_path / f"rank {rank}").read_text().split() for rank in range(3)]
    if fate == "live":
        assert [text for own in done for text in own] == [row["text"] for row in texts]
    assert "1" not in done[1] + done[2]  # whose part rank 0 had finished
    assert lists(sp.read_cache(s3.url, **s3.options)) == lists(texts.map(tokens))


def test_a_stream_goes_on_after_a_part_that_another_process_cut_elsewhere(place, monkeypatch):
    def step(x):
        if x == 0 and not others:
            others.append(x)
            with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
                patch.setattr(cache, "_PART_BYTES", 90)
                build(lambda x: x // (x < 20))
        return x

    def build(fn):
        return (
            sp.arange(60)
            .filter(lambda x: True)
            .header(99)
            .map(fn)
            .cache(place.url, "v1", **place.options)
        )

    others = []
    step.__name__ = "<lambda>"
    assert list(build(step)) == list(range(60))
    assert len(place.names()) == 1


@pytest.mark.parametrize("count", [0, None])
def test_rows_of_any_kind_come_back_from_a_store(count):
    rows = [{"n": 1, "ids": [2]}, {"n": None, "ids": []}, None, ("a", 2**64), torch.eye(2)] * 9
    cached = sp.from_sequence(rows[:count]).cache(f"memory:///{uuid.uuid4().hex}", "v1")
    assert repr(list(cached[::-1])) == repr(rows[:count][::-1])
    assert sorted(map(repr, cached.shuffle())) == sorted(map(repr, rows[:count]))
