"""Plans that decode rows only to drop them say so, and what they advise works."""

import gzip
import itertools
import json

import numpy as np
import pytest

import shardpipe as sp
from reference import saved

RANKS, ROWS = 8, 20


class Groups(sp.Source):
    def __init__(self, count=256):
        self.count, self.opened = count, set()

    def __len__(self):
        return self.count * ROWS

    def row_groups(self):
        return np.arange(self.count + 1) * ROWS

    def read(self, rows):
        self.opened.update((rows // ROWS).tolist())
        return {"id": rows, "input_ids": np.ones((len(rows), 3), np.int64)}


def split(pipe, ranks=RANKS, **options):
    return pipe.sharding_filter(rank=0, world_size=ranks, uneven="allow", **options)


def mixed(rows, **options):
    other = sp.from_source(Groups()).shuffle(**options)
    return sp.mix([rows, other], [1, 1]).header(2 * 256 * ROWS)


def scattered(rows):
    return rows.reindex(np.random.default_rng(0).permutation(256 * ROWS))


# A wasteful plan, words of its warning, and the plan that follows the advice.
PLANS = {
    "in order": (split, "contiguous=True", lambda rows: split(rows, contiguous=True)),
    "shuffled late": (
        lambda rows: split(rows).shuffle(),
        "shuffle right before",
        lambda rows: split(rows.shuffle()),
    ),
    "one lane": (
        lambda rows: split(rows.shuffle(lanes=1)),
        "shuffle(lanes=8)",
        lambda rows: split(rows.shuffle(lanes=8)),
    ),
    "contiguous": (
        lambda rows: split(rows.shuffle(lanes=128).batch(4), contiguous=True),
        "leave out contiguous=True",
        lambda rows: split(rows.shuffle(lanes=128)).batch(4),
    ),
    "batched": (
        lambda rows: split(rows.shuffle().batch(7)),
        "batch(7) mixes the shuffle's lanes, so put sharding_filter before it",
        lambda rows: split(rows.shuffle()).batch(7),
    ),
    "filtered": (
        lambda rows: split(rows.shuffle().filter(bool)),
        "all of filter(), so put sharding_filter before it",
        lambda rows: split(rows.shuffle()).filter(bool),
    ),
    "packed mix": (
        lambda rows: split(mixed(rows.shuffle()).pack(8)),
        "so put sharding_filter before it",
        lambda rows: split(mixed(rows.shuffle())).pack(8),
    ),
    "unshuffled source": (
        lambda rows: split(mixed(rows)),
        "shuffle from_source(",
        lambda rows: split(mixed(rows.shuffle())),
    ),
    "unlike lanes": (
        lambda rows: split(mixed(rows.shuffle(lanes=2))),
        "shuffle(lanes=32) on every source",
        lambda rows: split(mixed(rows.shuffle(lanes=32), lanes=32)),
    ),
}


@pytest.mark.parametrize("name", PLANS)
def test_a_wasteful_plan_warns_and_its_remedy_works(name):
    wasteful, words, mended = PLANS[name]
    for plan in mended, wasteful:
        source = Groups()
        assert list(pipe := plan(sp.from_source(source)))
        assert (len(source.opened) * RANKS / source.count > 2) == (plan is wasteful)
        assert ("cost:" in (text := pipe.explain())) == (plan is wasteful)
    assert words in text


def test_rows_that_jump_between_blocks_are_cheap_from_a_cache(tmp_path):
    rows = sp.from_source(Groups())
    assert "so cache() the rows before it" in split(scattered(rows).shuffle()).explain()
    assert "cost:" not in split(scattered(rows.cache(tmp_path, "v1")).shuffle()).explain()


@pytest.mark.parametrize("plan", [PLANS["in order"][2], PLANS["shuffled late"][2]])
def test_too_few_blocks_are_named_and_nothing_that_is_done_is_advised(plan, caplog):
    list(plan(sp.from_source(Groups(3))))
    assert "3 blocks are too few" in caplog.text
    assert "shuffle" not in caplog.text and "give it contiguous" not in caplog.text


def test_large_blocks_get_16_lanes_and_a_released_state_keeps_its_own(tmp_path, monkeypatch):
    def make(**options):
        return sp.read_jsonl(tmp_path).shuffle(**options).map(lambda row: row // ROWS)

    def mix(**options):
        return sp.mix([make(**options), make(**options)], [1, 2])

    for number in range(32):
        lines = "".join(f"{number * ROWS + row}\n" for row in range(ROWS))
        (tmp_path / f"{number}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    monkeypatch.setattr("shardpipe.plan.row_groups.BUDGET", 200)  # two blocks
    assert len(set(itertools.islice(make(), 16))) == 16
    for build in make, mix:
        rows = iter(old := build(lanes=2))
        assert len(list(itertools.islice(rows, 9))) == 9
        state = saved(old)
        with pytest.raises(ValueError, match=r"lanes\(2\)"):
            build().load_state_dict(state)
        place = json.loads(state["place"])
        del place["revision"]
        (pipe := build()).load_state_dict(state | {"place": json.dumps(place)})
        assert list(itertools.islice(pipe, 50)) == list(itertools.islice(rows, 50))
        (later := build()).load_state_dict(saved(pipe))
        assert list(itertools.islice(later, 50)) == list(itertools.islice(rows, 50))


def test_a_shuffle_that_jumps_between_blocks_warns_on_one_rank(caplog):
    list(sp.from_source(Groups()).shuffle().header(99).shuffle())
    assert "jumps between blocks" in caplog.text
