"""sample against the probabilities that its weights state."""

import itertools
import json
import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader

import shardpipe as sp
from reference import assert_resumes
from shardpipe.stages.sampling import sample, weights

WEIGHTS = [0, 1, 2, 0, 0, 0, 0.5, 8, 3, 0]
LABELS = ["a", "a", "a", "a", "a", "a", "b", "b", None, "a"]


@pytest.fixture(params=["memory", "jsonl", "parquet"])
def rows(request, tmp_path):
    table = pa.table({"id": range(10), "w": WEIGHTS, "label": LABELS})
    if request.param == "memory":
        return sp.from_sequence(table.to_pylist())
    if request.param == "jsonl":
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    else:
        pq.write_table(table, tmp_path / "a.parquet", row_group_size=3)
    return sp.read(tmp_path)


def ids(rows):
    return [row["id"] for row in rows]


def assert_follows(counts, chances):
    assert {*counts} <= {key for key, chance in chances.items() if chance}
    keys, total = [key for key in chances if chances[key]], sum(chances.values())
    expected = [chances[key] / total * counts.total() for key in keys]
    assert stats.chisquare([counts[key] for key in keys], expected).pvalue > 0.001


def test_draws_follow_the_weights_however_they_are_given(rows):
    drawn = ids(rows.sample("w", 5000))
    assert len(drawn) == 5000 and len(rows.sample("w")) == 10
    assert_follows(Counter(drawn), dict(enumerate(WEIGHTS)))
    for given in WEIGHTS, np.float32(WEIGHTS), torch.tensor(WEIGHTS, requires_grad=True):
        assert ids(rows.sample(given, 5000)) == drawn
    assert ids(rows.sample("w", 5000, seed=1)) != drawn


def test_few_draws_are_fair_over_the_epochs(rows):
    drawn = Counter(ids(rows.sample("w", 2).cycle(300)))
    assert_follows(drawn, dict(enumerate(WEIGHTS)))


def test_balance_evens_the_classes(rows):
    chances = {row: 1 / LABELS.count(label) for row, label in enumerate(LABELS)}
    assert_follows(Counter(ids(rows.sample(n=5000, balance="label"))), chances)


def test_draws_are_independent():
    pairs = Counter(map(tuple, sp.arange(3).sample([1, 2, 3], 6000).batch(2)))
    assert_follows(pairs, {(a, b): (a + 1) * (b + 1) for a in range(3) for b in range(3)})


def test_without_replacement_each_draw_follows_the_weights_that_are_left():
    given = [1, 0, 2, 5]
    pairs = sp.arange(4).sample(given, 2, replace=False).cycle(1500).batch(2)
    chances = {
        (a, b): given[a] * given[b] / (8 - given[a]) for a, b in itertools.permutations(range(4), 2)
    }
    assert_follows(Counter(map(tuple, pairs)), chances)
    assert list(sp.arange(3).sample([1e-300, 0, 1e300], replace=False)) == [2, 0]


@pytest.mark.parametrize(
    ("replace", "first"),
    [(True, [240, 130, 369, 486, 359, 345]), (False, [420, 371, 366, 361, 474, 354])],
)
def test_the_draws_are_pinned_and_the_same_in_steps_of_any_size(replace, first, monkeypatch):
    def draw(n):
        return list(sp.arange(500).sample(np.arange(500) / 7, n, replace=replace, seed=3))

    drawn = draw(400)
    assert drawn[:6] == first
    for module in sample, weights:
        monkeypatch.setattr(module, "STEP_ROWS", 16)
    monkeypatch.setattr(sample, "_SHARED_ROWS", 0)
    assert draw(400) == drawn and draw(9) == drawn[:9]


def test_the_draws_from_blocks_are_pinned_and_each_rank_has_its_own(tmp_path):
    pq.write_table(pa.table({"id": range(6400)}), tmp_path / "a.parquet", row_group_size=50)
    drawn = sp.read(tmp_path).sample(np.ones(6400))
    assert ids(drawn[:4]) == [4689, 312, 2756, 4513]
    blocks = [{i // 50 for i in ids(drawn.sharding_filter(rank=r, world_size=2))} for r in (0, 1)]
    assert len(blocks[0] & blocks[1]) <= 1 and len(blocks[0] | blocks[1]) == 128


@pytest.mark.parametrize("replace", [True, False])
def test_ranks_workers_and_resumes_agree(rows, replace):
    def make(rank=0, ranks=1):
        drawn = rows.sample("w", 4, replace=replace)
        return drawn.sharding_filter(rank=rank, world_size=ranks)

    first, second, *_ = assert_resumes(make, lambda row: row["id"])
    assert first != second and [ids(make(rank, 2)) for rank in (0, 1)] == [first[::2], first[1::2]]
    assert ids(pickle.loads(pickle.dumps(make()))) == first
    assert ids(DataLoader(make(), batch_size=None, num_workers=2)) == first


def test_a_state_is_small_and_refuses_other_weights():
    given = np.ones(10**5)
    state = sp.arange(10**5).sample(given, 10**12).state_dict()
    assert len(json.dumps(state)) < 1000
    given[5] = 2
    with pytest.raises(ValueError, match=r"sample\(weights"):
        sp.arange(10**5).sample(given, 10**12).load_state_dict(state)


def test_a_column_is_scanned_once_and_no_other_is_made(tmp_path, monkeypatch):
    pq.write_table(pa.table({"x": [0, 1, 2], "y": [0, 0, 1]}), tmp_path / "a.parquet")
    calls = []
    rows = sp.read(tmp_path).map(calls.append, "x")
    drawn = rows.sample(balance="y")
    assert not calls
    monkeypatch.setattr(weights, "number_values", None)
    assert list(rows.sample(balance="y")) == list(drawn)


def test_weights_that_a_function_makes(rows):
    made = rows.map(lambda row: row == 4, "id", "chosen")
    assert ids(made.sample("chosen", 3)) == [4, 4, 4]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda p: p.sample([1, 2]), r"each of the 3 rows.*\(2,\)"),
        (lambda p: p.sample([1, -1, 1]), "row 1 has -1"),
        (lambda p: p.sample([1, 1, np.inf]), "row 2 has inf"),
        (lambda p: p.sample([1e308] * 3), "a finite sum"),
        (lambda p: p.sample([0, 0, 0]), "some weight above 0"),
        (lambda p: p[:0].sample(balance="w"), "some weight above 0"),
        (lambda p: p.sample("w"), "row 1 has none"),
        (lambda p: p.sample("name"), "pass balance="),
        (lambda p: p.sample("x"), "no column 'x'"),
        (lambda p: p.sample(balance="tags"), r"(?s)one number or text.*column 'tags'"),
        (lambda p: p.sample(), "either weights, or balance="),
        (lambda p: p.sample([1, 0, 1], 3, replace=False), "2 have a weight above 0"),
        (lambda p: p.shuffle().sample([1, 1, 1]), "must come before shuffle"),
        (lambda p: p.sharding_filter().sample(balance="w"), "before sharding_filter"),
        (lambda p: p.sample([1, 1, 1]).random_split({"a": 1}), "must come before sample"),
        (lambda p: p.filter(bool).sample(balance="w"), "finite, indexed pipe"),
    ],
)
def test_bad_arguments_fail_when_built(make, cause):
    rows = sp.from_sequence([{"w": w, "name": "a", "tags": [1]} for w in (1, None, 2)])
    with pytest.raises((TypeError, ValueError, KeyError), match=cause):
        make(rows)


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "csv", "jsonl"])
def test_balance_by_a_column_or_a_folder_leaves_the_rows_whole(tmp_path, suffix):
    table = [{"id": i, "y": int(i > 0), "tags": f"t{i}"} for i in range(4)]
    for part in table[:1], table[1:]:
        sp.from_sequence(part).write(tmp_path / f"class={part[0]['y']}" / f"a.{suffix}")
    rows = sp.read(tmp_path)
    by_folder, by_column = (list(rows.sample(n=300, balance=name)) for name in ("class", "y"))
    assert by_folder == by_column == list(rows.sample([1, 1 / 3, 1 / 3, 1 / 3], 300))
    assert list(rows) == [{**row, "class": row["y"]} for row in table]
