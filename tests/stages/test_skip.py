import itertools
import logging

import numpy as np
import pytest

import shardpipe as sp
from reference import assert_resumes, saved


def rejecting(*bad):
    def check(x):
        if x in bad:
            raise OSError(f"corrupt {x}")
        return x

    return check


def test_a_bad_row_leaves_its_batch_short_and_all_else_as_it_was(caplog):
    def rank(number, *bad):
        pipe = sp.arange(10).sharding_filter(rank=number, world_size=2)
        return pipe.map(rejecting(*bad)).skip_errors(5).map(abs).batch(5).collate()

    with caplog.at_level(logging.WARNING, "shardpipe"):
        assert [batch.tolist() for batch in rank(1, 3)] == [[1, 5, 7, 9]]
    (message,) = caplog.messages
    assert "row 3" in message and "corrupt 3" in message and __file__ in message
    clean, damaged = rank(1), rank(1, 9)
    next(iter(clean)), next(iter(damaged))
    assert saved(clean) == saved(damaged)
    with pytest.raises(OSError, match="a whole step short"):
        list(rank(1, 1, 3, 5, 7, 9))


@pytest.mark.parametrize("source", [sp.from_sequence, sp.from_iterable])
@pytest.mark.parametrize("pool", [{"threads": 0}, {"threads": 3}, {"processes": 2}])
@pytest.mark.parametrize("inside", [False, True])
def test_the_row_past_the_limit_raises_in_its_turn(source, pool, inside):
    bad = [0, 7, 8, 30, 61, 90]
    pipe = source(range(100)).map(rejecting(*bad))
    pipe = pipe.skip_errors(5).prefetch(**pool) if inside else pipe.prefetch(**pool).skip_errors(5)
    rows = []
    with pytest.raises(OSError, match=r"(?s)corrupt 90.*already skipped its 5"):
        rows.extend(pipe)
    assert rows == [row for row in range(90) if row not in bad]


@pytest.mark.parametrize("pool", [{"threads": 0}, {"processes": 1}])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "group",
    [
        lambda rows: rows.batch(6),
        lambda rows: rows.pack(12),
        lambda rows: rows.pack(12, method="best_fit"),
        lambda rows: rows.batch_by_length(12, "input_ids"),
    ],
    ids=["batch", "concat", "best_fit", "by_length"],
)
def test_a_bad_row_costs_no_other_of_its_batch_or_pack(group, streamed, pool):
    def make(*bad):
        rows = sp.from_arrays(id=np.arange(18), input_ids=np.arange(36).reshape(18, 2))
        return rows.map(rejecting(*bad), "id")

    def after(*bad):
        groups = group(make(*bad)).prefetch(**pool)
        return (groups.filter(bool) if streamed else groups).skip_errors(2)

    assert repr(list(after(1, 8))) == repr(list(group(make(1, 8).skip_errors(2))))
    with pytest.raises(OSError, match=r"(?s)corrupt [789].*already skipped its 2"):
        list(after(7, 8, 9))


def test_holes_pass_through_later_stages():
    def make(*bad):
        left = (
            sp.arange(12)
            .map(rejecting(*bad))
            .skip_errors(9)
            .random_map(lambda x, rng: (x, rng.random()))
        )
        return (
            left.concat(sp.arange(3).map(lambda x: (x + 50, 0)))
            .zip(sp.arange(15))
            .shuffle()
            .batch(4)
        )

    whole = [[row for row in batch if row[0][0] not in (2, 5)] for batch in make()]
    assert assert_resumes(lambda: make(2, 5))[0] == whole


def test_holes_pass_through_a_mix():
    def make(*bad):
        return sp.mix(
            [sp.arange(50).map(rejecting(*bad)).skip_errors(9), sp.from_sequence("x")], [1, 1]
        )

    assert list(make(4).header(60)) == [row for row in make().header(60) if row != 4]


def test_it_covers_functions_before_a_streamed_stage_and_none_after_it():
    check = rejecting(3)
    pipe = sp.arange(6).filter(lambda x: check(x) > 0).flatmap(lambda x: [rejecting(4)(x)] * 2)
    assert list(pipe.skip_errors(2)) == [1, 1, 2, 2, 5, 5]
    with pytest.raises(OSError, match="corrupt 3"):
        list(sp.arange(6).skip_errors(2).map(check))


def test_a_failure_of_a_whole_block_costs_only_the_bad_row():
    class Rows:
        def __len__(self):
            return 300

        def __getitem__(self, row):
            return {"x": np.zeros(3 if row == 201 else 2)}

    batches = sp.from_sequence(Rows()).batch(2).collate().skip_errors(1)
    assert len(list(batches)) == 149
    with pytest.raises(ValueError, match="ragged"):
        batches[100]


@pytest.mark.parametrize("stream", [lambda pipe: pipe, lambda pipe: pipe.filter(lambda row: True)])
def test_with_origin(tmp_path, stream):
    for part in range(2):
        np.save(tmp_path / f"{part}.npy", np.arange(5) + 5 * part)
    files = stream(sp.read_npy(x=tmp_path).shuffle().map(lambda row: {"y": row["x"]}))
    for row in files.with_origin().prefetch(processes=1):
        file, number = str(tmp_path / f"{row['y'] // 5}.npy"), row["y"] % 5
        assert row["__origin__"] == {"source": "read_npy", "file": file, "row": number}
    mixed = sp.mix({"files": files, "numbers": sp.arange(4)}, [1, 1]).with_origin()
    for row in itertools.islice(mixed, 20):
        assert row["__origin__"]["source"] == ("files" if "y" in row else "numbers")
        assert row["__origin__"]["row"] == row.get("y", row.get("value")) % 5
