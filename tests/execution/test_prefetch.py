"""`prefetch` on real threads and processes."""

import gc
import gzip
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch

import shardpipe as sp
from jobs import parts
from jobs.parts import START_METHODS

PATIENCE = 30  # seconds before a test that should never wait gives up
POOLS = pytest.mark.parametrize("pool", [{"threads": 3}, {"processes": 3}], ids=str)


def jitter(row, rng):
    return row + rng.random()


def ids():
    return sp.arange(90).shuffle(seed=1)


# Each takes a function that adds a prefetch, or nothing.
PLANS = {
    "indexed": lambda ahead: ahead(ids().random_map(jitter).batch(4)),
    "before batch": lambda ahead: ahead(ids().random_map(jitter)).batch(7),
    "before shuffle": lambda ahead: ahead(ids().map(str)).shuffle().skip(3),
    "seeded": lambda ahead: ahead(ids().map(parts.draws, seed=4)),
    "sharded": lambda ahead: ahead(ids().map(str).sharding_filter(rank=1, world_size=4).batch(4)),
    "zip": lambda ahead: ahead(ids().map(str)).zip(ahead(ids().map(hex))),
    "cycle": lambda ahead: ahead(ids().map(str)).cycle(2).batch(11),
    "filter": lambda ahead: ahead(ids().filter(lambda x: x % 3 > 0).random_map(jitter).batch(4)),
    "flatmap": lambda ahead: ahead(ids().flatmap(lambda x: (x for _ in range(x % 3)))),
    "map_batches": lambda ahead: ahead(ids().map_batches(reversed, 8)),
    "iterable": lambda ahead: ahead(sp.from_iterable(range(90)).map(str).shuffle(buffer_size=9)),
    "transform": lambda ahead: ahead(ids().map(abs).transform(itertools.accumulate).map(str)),
    "nested": lambda ahead: ahead(ahead(ids().random_map(jitter)).batch(3).map(sum)),
    "nested stream": lambda ahead: ahead(ahead(ids().filter(lambda x: x > 9)).map(str).batch(3)),
    "empty": lambda ahead: ahead(sp.arange(0).map(str)),
}


def trace(pipe):
    """Two epochs of outputs, each with the state after it."""
    return [(row, pipe.state_dict()) for _ in range(2) for row in pipe]


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize(
    "pool", [{}, {"threads": 3, "buffer_size": 1}, {"processes": 2, "buffer_size": 9}], ids=str
)
def test_outputs_and_states_are_those_of_the_plain_pipe(name, pool):
    expected = trace(PLANS[name](lambda pipe: pipe))
    pipe = PLANS[name](lambda pipe: pipe.prefetch(**pool))
    assert trace(pipe) == expected
    if expected:
        pipe.load_state_dict(expected[2][1])
        rest = list(pipe)
        assert rest and rest == [row for row, _ in expected[3 : 3 + len(rest)]]


@pytest.mark.parametrize("order", [1, -1])
def test_threads_and_processes_stack(order):
    inner, outer = [{"threads": 2}, {"processes": 2}][::order]
    pipe = ids().map(str).prefetch(**inner).batch(4).map(",".join).prefetch(**outer)
    assert list(pipe) == list(ids().map(str).batch(4).map(",".join))


@pytest.mark.parametrize("processes", [0, 2, 3])
def test_state_counts_what_was_delivered(processes):
    saver = sp.arange(40).batch(4).prefetch(processes=4)
    list(itertools.islice(saver, 3))
    pipe = sp.arange(40).batch(4).prefetch(processes=processes)
    pipe.load_state_dict(saver.state_dict())
    assert next(iter(pipe)) == [12, 13, 14, 15]


@pytest.mark.parametrize("method", START_METHODS)
def test_every_start_method_carries_lambdas_files_and_errors(method, tmp_path):
    (tmp_path / "tokens.bin").write_bytes(bytes(range(20)))
    pipe = (
        sp.read_tokens(tmp_path, 1, "uint8")
        .map(lambda row: int(row["input_ids"]))
        .zip(sp.from_iterable(x for x in range(20)))  # a generator cannot be pickled
        .map(lambda pair: parts.with_pid(parts.fails_at_13(pair[0]) + pair[1]))
        .prefetch(processes=1, start_method=method)
    )
    seen = []
    with pytest.raises(parts.BadRow, match=r"tokens.bin, row 13"):
        seen.extend(pipe)
    assert [row for _, row in seen] == list(range(0, 26, 2))
    assert os.getpid() not in {pid for pid, _ in seen}


@POOLS
@pytest.mark.parametrize("source", [sp.arange(12), sp.from_iterable(range(12))], ids=repr)
def test_the_pool_works_on_several_rows_at_once(pool, source):
    lock, arrived = multiprocessing.Lock(), multiprocessing.Value("i", 0)
    together = multiprocessing.Event()

    def meet(row):
        with lock:
            arrived.value += 1
            if arrived.value == 3:
                together.set()
        return together.wait(PATIENCE)

    assert list(source.map(meet).prefetch(**pool)) == [True] * 12


@POOLS
@pytest.mark.parametrize(
    ("source", "slack"), [(sp.arange(3000), 3), (sp.from_iterable(range(3000)), 8)], ids=repr
)
def test_buffer_size_bounds_reading_ahead(pool, source, slack):
    calls, further = multiprocessing.Value("i", 0), multiprocessing.Event()

    def count(row):
        with calls.get_lock():
            calls.value += 1
        if row == 1:
            further.set()
        return row

    for delivered, _ in enumerate(source.map(count).prefetch(20, **pool), 1):
        assert further.wait(PATIENCE)  # work goes on while the consumer is away
        assert calls.value - delivered <= slack * 20
    assert calls.value == 3000


class Locked(Exception):
    def __init__(self):
        super().__init__("it holds a lock")
        self.lock, self.code = threading.Lock(), 7


@POOLS
@pytest.mark.parametrize("source", [sp.arange(50), sp.from_iterable(range(50))], ids=repr)
@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: parts.BadRow(13, reason="bad"), "row"),
        (lambda: FileNotFoundError(2, "gone", "a.jpg"), "filename"),
        (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), "reason"),
        (lambda: KeyError("label"), "args"),
        (Locked, "code"),
    ],
)
def test_errors_keep_their_type_and_come_after_the_good_rows(pool, source, make, field):
    def parse(row):
        if row == 13:
            raise make()
        return row

    seen, place = [], r"map\(parse\) at .*test_prefetch.py:\d+, on (row|item) 13"
    with pytest.raises(type(make()), match=place) as caught:
        seen.extend(source.map(parse).prefetch(**pool))
    assert seen == list(range(13))
    assert getattr(caught.value, field) == getattr(make(), field)


def test_classes_made_in_a_function_come_back_as_themselves():
    class Row(int):
        pass

    class Bad(Exception):
        pass

    def parse(row):
        if row:
            raise Bad
        return Row(row)

    rows = iter(sp.arange(2).map(parse).prefetch(processes=1, start_method="fork"))
    assert type(next(rows)) is Row
    with pytest.raises(Bad):
        next(rows)


def test_an_error_from_a_process_shows_its_traceback_and_cause():
    def parse(row):
        try:
            return {}["label"]
        except KeyError as error:
            raise ValueError("no label") from error

    with pytest.raises(ValueError, match=r"(?s)KeyError: 'label'.*in parse"):
        list(sp.arange(3).map(parse).prefetch(processes=1))


def test_a_row_that_cannot_leave_its_process_is_named():
    pipe = sp.arange(50).map(lambda x: threading.Lock() if x == 20 else x).prefetch(processes=1)
    seen = []
    with pytest.raises(TypeError, match=r"(?s)pickle.*prefetch.*row 20"):
        seen.extend(pipe)
    assert seen == list(range(20))


def test_a_generator_that_fails_in_a_process_keeps_its_earlier_items():
    def expand(row):
        yield row
        yield parts.fails_at_13(row)

    def run(pipe):
        seen = []
        with pytest.raises(parts.BadRow, match=r"(?s)in flatmap.*on row 13"):
            seen.extend(pipe)
        return seen

    plain = sp.arange(50).flatmap(expand)
    assert run(plain.prefetch(processes=2)) == run(plain)


@pytest.mark.timeout(PATIENCE)
def test_a_killed_process_is_an_error_and_no_hang():
    def die(row):
        if row == 9:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RuntimeError, match=r"prefetch\(processes=2\) at .* ended with code -9"):
        list(sp.arange(50).map(die).prefetch(processes=2))


def resources():
    return {*threading.enumerate(), *multiprocessing.active_children(), *os.listdir("/dev/fd")}


@POOLS
@pytest.mark.parametrize("source", [sp.arange(999), sp.from_iterable(range(999))], ids=repr)
@pytest.mark.parametrize("ending", ["end", "break", "error", "collected", "header"])
def test_a_pass_leaves_nothing_behind(pool, source, ending):
    list(sp.arange(1).prefetch(processes=1))  # the first fork opens one file for good
    gc.collect()
    before = resources()
    pipe = source.map(parts.fails_at_13 if ending == "error" else str).prefetch(**pool)
    if ending == "error":
        with pytest.raises(parts.BadRow) as kept:
            list(pipe)
        assert kept.value.row == 13
    elif ending == "collected":
        cycle = [iter(pipe)]
        cycle.append(cycle)
        next(cycle[0])
        assert resources() - before
        del cycle
        gc.collect()
    else:
        for _ in pipe.header(5) if ending == "header" else pipe:
            if ending == "break":
                break
    assert resources() <= before


@pytest.mark.parametrize("how", ["exit", "SIGINT", "SIGKILL"])
def test_processes_end_with_their_parent(how):
    code = """
import signal, sys, shardpipe as sp
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in the background
stream = sp.from_iterable(range(9)).cycle().map(str).prefetch(processes=2, start_method="fork")
rows = iter(stream)
print(next(rows), flush=True)
sys.stdin.read()
"""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as job:
        assert job.stdout.readline() == "0\n"
        if how != "exit":
            job.send_signal(getattr(signal, how))
        # The children hold these pipes too, so this returns only when all have gone.
        _, errors = job.communicate(timeout=PATIENCE)
    assert errors.count("Traceback") == (how == "SIGINT"), errors


def test_processes_never_repeat_random_numbers():
    pipe = sp.arange(40).map(parts.draws).prefetch(processes=3)
    numbers = [x for _ in range(2) for row in pipe for x in row]
    assert len(set(numbers)) == 2 * 40 * 3


def test_tensors_come_back_equal_and_writable():
    base = torch.arange(24.0).view(2, 3, 4)
    dtypes = torch.bool, torch.uint16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64
    tensors = [
        *(base.to(dtype) for dtype in dtypes),
        base.permute(2, 0, 1),
        base[:, 1, ::2],
        base[0, :1, 0],
        base[1, 2, 3],
        base[:0],
        torch.ones(1).expand(5),
        torch.arange(100_000)[1::2],
        (base * 1j).conj(),
        (base * 1j).conj().imag,
        base.clone().requires_grad_(),
    ]
    pipe = sp.arange(len(tensors)).map(lambda i: {"x": tensors[i]}).prefetch(processes=2)
    for row, sent in zip(pipe, tensors, strict=True):
        got = row["x"].detach()
        assert (got.dtype, got.shape, got.tolist()) == (sent.dtype, sent.shape, sent.tolist())
        assert not got.copy_(torch.zeros_like(got)).to(torch.complex64).any()


def test_numpy_arrays_come_back_writable():
    big = torch.arange(20_000.0)
    pipe = sp.arange(4).map(lambda i: (big[:3].numpy(), big.numpy())).prefetch(processes=1)
    for small, large in pipe:
        assert small.flags.writeable and large.flags.writeable
        assert large.tolist() == big.tolist()


def test_kept_batches_hold_no_descriptor():
    pipe = sp.from_arrays(torch.arange(2000).view(-1, 2)).batch(1).collate().prefetch(processes=1)
    rows = iter(pipe)
    kept = [next(rows)]
    before = len(os.listdir("/dev/fd"))
    kept.extend(itertools.islice(rows, 900))
    assert len(os.listdir("/dev/fd")) <= before
    assert torch.cat(kept).flatten().tolist() == list(range(1802))


@POOLS
def test_prefetch_inside_a_loaders_workers(pool):
    pipe = ids().map(str).batch(4)
    assert list(parts.loader(pipe.prefetch(**pool))) == list(pipe)


def test_open_files_reach_a_process_as_files(tmp_path):
    sp.from_sequence([{"txt": b"a\nb"}]).write(tmp_path / "a.tar")
    archives = sp.from_sequence([tmp_path / "a.tar"]).open_files("b").filter(bool)
    contents = archives.load_from_tar().map(lambda file: file.read(), 1)
    assert [data for _, data in contents.prefetch(processes=1)] == [b"a\nb"]


@pytest.mark.parametrize(
    ("data", "opener"),
    [
        (b"a\rb\rc\r\nd\n", lambda path: open(path, newline="")),  # noqa: SIM115
        (b"a\rb\r\nd", lambda path: open(path, newline="\r")),  # noqa: SIM115
        (b"a\rb\nc", lambda path: open(path, "rb")),  # noqa: SIM115
        (b"", open),
        (b"line\n" * 5000 + b"\xff", open),
        (gzip.compress(b"line\n" * 50000)[:-9], gzip.open),
    ],
    ids=range(6),
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_file_gives_the_same_lines_and_error_from_a_process(tmp_path, data, opener):
    def lines(pipe):
        found = []
        try:
            found.extend(pipe)
        except (EOFError, UnicodeDecodeError) as error:
            found.append(type(error))
        return found

    (tmp_path / "x").write_bytes(data)
    pipe = sp.from_sequence([tmp_path / "x"]).flatmap(opener)
    assert lines(pipe.prefetch(processes=1)) == lines(pipe)
    gc.collect()
