"""Plain iterables."""

import json
import pickle
from fractions import Fraction
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipe as sp
from jobs.parts import drain, loader


class Cursor:
    """Keeps its own place, and goes back to the start when it ends."""

    def __init__(self, n):
        self.n, self.place, self.read = n, 0, []

    def __iter__(self):
        while self.place < self.n:
            self.read.append(self.place)
            self.place += 1
            yield self.place - 1
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def state_after(pipe, count):
    list(islice(pipe, count))
    return json.loads(json.dumps(pipe.state_dict()))


@pytest.mark.parametrize("count", [0, 1, 2, 3, 100, 5000, 8999, 9000])
def test_a_stateful_iterable_resumes_through_its_own_state(count):
    pipe = sp.from_iterable(cursor := Cursor(9000))
    pipe.load_state_dict(state_after(sp.from_iterable(Cursor(9000)), count))
    assert list(pipe) == list(range(count, 9000))
    assert cursor.read[0] >= count - 2000
    assert list(pipe) == list(range(9000))


@pytest.mark.parametrize("count", [0, 1, 50])
def test_a_state_rewinds_an_iterable_that_has_gone_further(count):
    pipe = sp.from_iterable(Cursor(2000))
    state = state_after(sp.from_iterable(Cursor(2000)), count)
    list(islice(pipe, 700))
    pipe.load_state_dict(state)
    assert list(pipe) == list(range(count, 2000))


def test_reading_ahead_costs_a_stateful_iterable_no_rows_after_a_break():
    pipe = sp.from_iterable(Cursor(2000))
    list(islice(pipe, 700))
    assert list(pipe) == list(range(2000))


def test_a_stateful_iterator_is_rewound_for_each_epoch():
    class Counter(Cursor):
        def __iter__(self):
            return self

        def __next__(self):
            if self.place == self.n:
                raise StopIteration
            self.place += 1
            return self.place

    assert list(sp.from_iterable(Counter(3)).cycle(2)) == [1, 2, 3] * 2


class Fussy(Cursor):
    def __init__(self, n, extra):
        super().__init__(n)
        self.extra = extra

    def state_dict(self):
        return {**super().state_dict(), "extra": self.extra}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.extra = state["extra"]


@pytest.mark.parametrize("extra", [(1, 2), {1: b"x"}, torch.arange(3), np.arange(3), np.int64(2)])
def test_a_state_that_json_would_alter_comes_back_as_it_was(extra):
    pipe = sp.from_iterable(source := Fussy(50, None))
    pipe.load_state_dict(state_after(sp.from_iterable(Fussy(50, extra)), 20))
    assert list(pipe) == list(range(20, 50))
    assert repr(source.extra) == repr(extra)


def test_a_state_that_could_not_be_loaded_safely_fails_the_save():
    with pytest.raises(pickle.UnpicklingError, match="add_safe_globals"):
        state_after(sp.from_iterable(Fussy(50, Fraction(1, 2))), 20)


def test_a_plain_iterable_is_replayed():
    pipe = sp.from_iterable(x for x in range(9))
    pipe.load_state_dict(state_after(sp.from_iterable(iter(range(9))), 4))
    assert list(pipe) == [4, 5, 6, 7, 8]


class Unseeded:
    def __init__(self, row=int):
        self.row = row

    def __iter__(self):
        return map(self.row, np.random.default_rng().permutation(5000).tolist())


ROWS = [int, str, float, lambda n: {"x": torch.full((2, 2), n)}, lambda n: (Path(f"/a/{n}"), None)]


@pytest.mark.parametrize("row", ROWS)
def test_a_replay_in_another_order_is_refused(row):
    pipe = sp.from_iterable(Unseeded(row)).batch(3)
    pipe.load_state_dict(state_after(sp.from_iterable(Unseeded(row)).batch(3), 9))
    with pytest.raises(ValueError, match=r"(?s)27 rows.*same order.*test_iterable.py:\d+"):
        next(iter(pipe))


@pytest.mark.parametrize("rows", [range(40), [*range(70), *range(71, 200)]])
def test_a_replay_that_lacks_a_row_is_refused(rows):
    pipe = sp.from_iterable(iter(rows))
    pipe.load_state_dict(state_after(sp.from_iterable(iter(range(200))), 100))
    with pytest.raises(ValueError, match="not those of the saved run"):
        next(iter(pipe))


def test_a_transform_that_shuffles_by_itself_is_refused_at_a_resume():
    old, new = (sp.arange(999).transform(lambda rows: iter(Unseeded())) for _ in range(2))
    new.load_state_dict(state_after(old, 9))
    with pytest.raises(ValueError, match="same order"):
        next(iter(new))


def test_the_same_rows_resume_with_other_noise_from_another_folder():
    def make(folder):
        rows = (
            {"path": f"{folder}/{n}.jpg", "x": torch.rand(3), "own": object()} for n in range(9)
        )
        return sp.from_iterable(rows).map(lambda row: row["path"])

    (pipe := make("/new")).load_state_dict(state_after(make("/old"), 7))
    assert list(pipe) == ["/new/7.jpg", "/new/8.jpg"]


def test_the_digest_of_the_rows_is_part_of_the_format():
    rows = [{"id": n, "text": "é" * n, "tokens": np.arange(n * 9)} for n in range(30)]
    assert json.loads(state_after(sp.from_iterable(rows), 25)["place"])["mark"] == [
        25,
        0,
        None,
        3150851393,
    ]


def test_workers_that_see_different_orders_are_refused():
    with pytest.raises(RuntimeError, match="first rows differ from those of another worker"):
        drain(loader(sp.from_iterable(Unseeded())))


def test_a_used_iterator_is_an_error_and_no_empty_epoch():
    source = sp.from_iterable(iter("abc"))
    assert list(source.map(str.upper)) == ["A", "B", "C"]
    with pytest.raises(RuntimeError, match=r"test_iterable.py:\d+ has an iterator"):
        list(source)


def test_the_length_is_the_iterables_own_or_unknown():
    assert len(sp.from_iterable({"a": 1, "b": 2}).batch(3)) == 1
    with pytest.raises(TypeError, match="not known"):
        len(sp.from_iterable(Cursor(3)))


@pytest.mark.parametrize("claimed", [3, 8])
def test_a_wrong_length_is_reported(claimed):
    class Liar(Cursor):
        def __len__(self):
            return claimed

    with pytest.raises(ValueError, match=rf"len\(\) is {claimed}, but it gave 5"):
        list(sp.from_iterable(Liar(5)))


def test_an_error_follows_the_items_before_it():
    seen = []
    with pytest.raises(ZeroDivisionError, match=r"test_iterable.py:\d+, on item 20"):
        seen.extend(sp.from_iterable(x + 0 // (20 - x) for x in range(30)))
    assert seen == list(range(20))


@pytest.mark.parametrize(
    ("items", "message"), [({1}, "sorted"), (5, "got 5"), (list, "pass what it returns")]
)
def test_bad_iterables_are_refused_when_built(items, message):
    with pytest.raises(TypeError, match=message):
        sp.from_iterable(items)


def test_an_open_file_is_read_alone_and_refused_in_workers(tmp_path):
    (tmp_path / "lines").write_text("a\nb\n")
    with open(tmp_path / "lines") as file:
        with pytest.raises(ValueError, match="open file"):
            drain(loader(sp.from_iterable(file)))
        assert list(sp.from_iterable(file)) == ["a\n", "b\n"]


class Wrapper:
    """A user's class around a Hugging Face dataset, which goes on from its last load every time."""

    def __init__(self, inner):
        self.inner = inner
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize("wrap", [lambda source: source, Wrapper])
@pytest.mark.parametrize(("epochs", "steps"), [(0, 270), (0, 300), (1, 0), (1, 1), (1, 270)])
def test_epochs_after_a_resume_of_a_hugging_face_stream_are_whole(wrap, epochs, steps):
    import datasets

    def make():
        source = datasets.Dataset.from_dict({"i": range(300)}).to_iterable_dataset(num_shards=2)
        return sp.from_iterable(wrap(source)).map(lambda row: row["i"])

    old, new, rows = make(), make(), list(range(300))
    assert [list(old) for _ in range(epochs)] == [rows] * epochs
    new.load_state_dict(state_after(old, steps))
    assert [list(new) for _ in range(3)] == [rows[steps:], rows, rows]


def shuffled_stream(seed):
    import datasets

    source = datasets.Dataset.from_dict({"i": range(300)}).to_iterable_dataset(num_shards=3)
    return source.shuffle(seed=seed, buffer_size=40).map(dict)


@pytest.mark.parametrize("wrap", [lambda s: s, Wrapper, lambda s: StatefulDataLoader(s, None)])
@pytest.mark.parametrize(("epochs", "steps"), [(0, 1), (0, 170), (0, 300), (1, 0), (1, 270)])
def test_a_shuffled_hugging_face_stream_resumes_exactly(wrap, epochs, steps):
    rows = list(shuffled_stream(1))
    old, new = (sp.from_iterable(wrap(shuffled_stream(1))) for _ in range(2))
    assert [list(old) for _ in range(epochs)] == [rows] * epochs
    new.load_state_dict(state_after(old, steps))
    assert [list(new) for _ in range(2)] == [rows[steps:], rows]
    old.load_state_dict(state_after(new, 100))
    assert list(old) == rows[100:]


def test_a_hugging_face_stream_with_no_seed_cannot_resume():
    old, new = (sp.from_iterable(shuffled_stream(None)) for _ in range(2))
    new.load_state_dict(state_after(old, 50))
    with pytest.raises(ValueError, match="the same seed="):
        next(iter(new))
