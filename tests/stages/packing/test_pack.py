import itertools
import logging
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import shardpipe as sp
from reference import assert_resumes, saved
from shardpipe.stages.packing import build as pack_module

LENGTHS = st.lists(st.integers(0, 20), max_size=14)
RULES = st.sampled_from(
    [{}, *({"method": "best_fit", "overflow": each} for each in ("split", "truncate", "drop"))]
)


def documents(lengths):
    """Each token is its own number, from 1."""
    ends = np.cumsum([1, *lengths]).tolist()
    return [{"input_ids": list(range(a, b))} for a, b in itertools.pairwise(ends)]


def some(count, most=12):
    return documents(np.random.default_rng(0).integers(0, most, count).tolist())


def same(row):
    return row


def plain(row):
    return {name: column.tolist() for name, column in row.items()}


def tokens(packs):
    return [token for pack in packs for token in pack["input_ids"].flatten().tolist() if token]


def laid_out(pieces, length):
    gap = [0] * (length - sum(map(len, pieces)))
    return {
        "input_ids": [token for piece in pieces for token in piece] + gap,
        "position_ids": [i for piece in pieces for i in range(len(piece))] + gap,
        "segment_ids": [n for n, piece in enumerate(pieces, 1) for _ in piece] + gap,
    }


def looped(rows, length, method="concat", overflow=None):
    """Packing as a plain loop."""
    docs = [list(map(int, row["input_ids"])) for row in rows]
    if method == "concat":
        packs, room = [], 0
        for doc in docs:
            while doc:
                if not room:
                    packs.append([])
                    room = length
                packs[-1].append(doc[:room])
                doc, room = doc[room:], room - len(packs[-1][-1])
        return [laid_out(pieces, length) for pieces in packs]
    pieces = [
        doc[start : start + length]
        for doc in docs
        if overflow != "drop" or len(doc) <= length
        for start in range(0, len(doc), length)
        if overflow == "split" or not start
    ]
    packs = []
    for i in sorted(range(len(pieces)), key=lambda i: -len(pieces[i])):
        rooms = [(length - sum(len(pieces[j]) for j in pack), pack) for pack in packs]
        if fitting := [each for each in rooms if each[0] >= len(pieces[i])]:
            min(fitting)[1].append(i)
        else:
            packs.append([i])
    return [laid_out([pieces[i] for i in sorted(pack)], length) for pack in sorted(packs)]


def started(rows, online, shuffle=True):
    pipe = sp.from_sequence(rows).shuffle() if shuffle else sp.from_sequence(rows)
    return pipe.map(same) if online else pipe


@settings(max_examples=40, deadline=None)
@given(LENGTHS, st.integers(1, 12), RULES, st.booleans(), st.booleans())
def test_packs_are_a_plain_loops_and_resume_anywhere(lengths, length, rule, online, shuffle):
    rows = documents(lengths)
    make = lambda: started(rows, online, shuffle).pack(max(length, sum(lengths) // 12), **rule)  # noqa: E731
    source = started(rows, online, shuffle)
    for epoch in assert_resumes(make, plain):
        assert epoch == looped(source, max(length, sum(lengths) // 12), **rule)
        if not online:
            assert len(make()) == len(epoch)


@pytest.mark.parametrize("online", [False, True])
def test_positions_and_segments(online):
    (pack,) = started(documents([3, 2]), online, False).pack(6, shift=True)
    assert plain(pack) == {
        "input_ids": [1, 2, 3, 4, 5, 0],
        "position_ids": [0, 1, 2, 0, 1, 0],
        "segment_ids": [1, 1, 1, 2, 2, 0],
        "labels": [2, 3, -100, 5, -100, -100],
    }
    assert {column.dtype for column in pack.values()} == {torch.int64}
    assert sp.cu_seqlens(pack).tolist() == [0, 3, 5, 6]


def test_a_stream_resumes_inside_a_document_and_stores_no_token():
    texts, seen = ["abc", "def", "ghij", "kl"], []

    def tokenize(text):
        seen.append(text)
        return list(text.encode())

    pipe, again = (sp.from_sequence(texts).map(tokenize).pack(8) for _ in range(2))
    first = next(iter(pipe))
    again.load_state_dict(saved(pipe))
    seen.clear()
    assert bytes(tokens([first, *again])) == b"abcdefghijkl"
    assert seen == ["ghij", "kl"]
    assert "105" not in str(saved(pipe))  # the next token


@pytest.mark.parametrize("rule", [{}, {"method": "best_fit"}])
def test_a_long_stream_resumes_across_chunks_and_windows(rule):
    rows = some(2500)
    make = lambda: started(rows, True).pack(600, **rule)  # noqa: E731
    epoch = assert_resumes(make, lambda pack: pack["input_ids"].tolist())[0]
    assert sorted(filter(None, itertools.chain(*epoch))) == list(range(1, count(rows) + 1))


def count(rows):
    return sum(len(row["input_ids"]) for row in rows)


@pytest.mark.parametrize("rule", [{}, {"method": "best_fit"}])
def test_a_large_corpus_goes_by_groups(rule, monkeypatch):
    monkeypatch.setattr(pack_module, "_FULL_SHUFFLE", 100)
    rows = some(9000)
    pipe = sp.from_sequence(rows).shuffle().pack(128, **rule)
    assert "shuffle(groups" in pipe.explain()
    looked = plain(pipe[200])
    first, second = list(pipe), list(pipe)
    assert plain(first[200]) == looked
    assert len(first) == len(second) == len(pipe) <= count(rows) / 128 * 1.01
    assert tokens(first) != tokens(second)
    for epoch in first, second:
        assert sorted(tokens(epoch)) == list(range(1, count(rows) + 1))
    early = tokens(first[:10])
    assert max(early) - min(early) > 0.9 * count(rows)  # a group spans the corpus


def test_groups_of_an_unshuffled_corpus_do_not_show():
    rows = [*some(2100), *documents([0] * 4200), *some(2100)]
    assert list(map(plain, sp.from_sequence(rows).pack(500))) == looped(rows, 500)


def test_the_order_of_groups_is_pinned(monkeypatch):
    monkeypatch.setattr(pack_module, "_FULL_SHUFFLE", 100)
    pipe = sp.from_sequence(documents([1 + i % 5 for i in range(9000)])).shuffle(seed=1)
    concat, fitted = (pipe.pack(6, method=method)[3000] for method in ("concat", "best_fit"))
    assert tokens([concat]) == [26702, 26703, 12467, 12468, 12977, 12978]
    assert tokens([fitted]) == [904, 905, 906, 3784, 3785, 3786]


@pytest.mark.parametrize("rule", [{}, {"method": "best_fit"}])
def test_each_round_of_a_cycle_is_an_epoch(rule):
    make = lambda: sp.from_sequence(some(30)).shuffle().pack(16, **rule)  # noqa: E731
    pipe = make()
    assert list(map(plain, make().cycle(3))) == [plain(row) for _ in range(3) for row in pipe]


def test_global_batches_survive_a_resize():
    def ranks(total):
        pipe = sp.from_sequence(some(200)).shuffle().pack(8)
        shards = (pipe.sharding_filter(rank=rank, world_size=total) for rank in range(total))
        return [shard.batch(global_size=8).collate() for shard in shards]

    def steps(pipes):
        return (sorted(tokens(step)) for step in zip(*pipes, strict=True))

    whole, before, after = list(steps(ranks(1))), ranks(2), ranks(4)
    head = list(itertools.islice(steps(before), 5))
    for pipe in after:
        pipe.load_state_dict(saved(before[0]))
    resumed = head + list(steps(after))
    assert resumed[:-2] == whole[:-2]
    assert sorted(itertools.chain(*resumed)) == sorted(itertools.chain(*whole))


def test_what_keeps_a_plan_indexed():
    rows = some(40)
    source = sp.from_sequence(rows)
    masked = source.map(lambda ids: [1] * len(ids), "input_ids", "mask")
    indexed = [
        source.with_origin().shuffle().prefetch(),
        source[3:30:2].concat(source.header(5)).shuffle(),
        source.shuffle().random_split({"a": 1, "b": 1}, target="a"),
        source.map(len, "input_ids", "n"),
        source.cycle(2),
    ]
    streamed = [
        source.map(lambda ids: ids[1:], "input_ids"),
        source.shuffle().header(10),
        source.sharding_filter(),
        sp.mix([source, source.skip(7)], [1, 2]).header(30),
        source.filter(len, "input_ids"),
    ]
    for pipe in indexed + streamed:
        packed = pipe.pack(16)
        assert ("streamed" in packed.explain()) == (pipe in streamed)
        for _ in range(2):
            assert list(map(plain, packed)) == looped(pipe, 16)
    assert len(masked.pack(16, ("input_ids", "mask"))) == len(source.pack(16))


def test_sides_of_a_split_after_packing_stay_apart():
    pipe = sp.from_sequence(some(60)).shuffle().pack(8)
    list(pipe)
    train, valid = pipe.random_split({"train": 1, "valid": 1})
    assert len({frozenset(tokens(train)) for _ in range(3)}) == 1
    assert not set(tokens(train)) & set(tokens(valid))


@pytest.mark.parametrize("online", [False, True])
def test_columns_have_their_own_pads_and_dtypes(online):
    row = {
        "input_ids": np.array([5, 6, 7], np.uint16),
        "labels": [-100, -100, 7],
        "mask": torch.tensor([False, True, True]),
        "weight": np.array([0.5, 1, 2], np.float32),
        "title": "dropped, since it is no list",
    }
    pipe, columns = started([row], online), ("input_ids", "labels", "mask", "weight")
    (pack,) = pipe.pack(4, columns, pad=9)
    expected = [[5, 6, 7, 9], [-100, -100, 7, -100], [False, True, True, False], [0.5, 1, 2, 0]]
    assert [pack[name].tolist() for name in columns] == expected
    dtypes = [torch.int64, torch.int64, torch.bool, torch.float32]
    assert [pack[name].dtype for name in columns] == dtypes
    (pack,) = pipe.pack(4, columns, pad={"weight": -1.5}, shift=True)
    assert pack["labels"].tolist() == [-100, 7, -100, -100]
    assert pack["weight"][-1] == -1.5
    with pytest.raises(ValueError, match="'mask' is bool, which cannot hold its pad value 2"):
        list(pipe.pack(4, columns, pad={"mask": 2}))


@pytest.mark.parametrize("online", [False, True])
def test_a_packs_dtype_is_its_own(online):
    packs = started([[1, 2]] * 5 + [[0.5, 1]] + [[3, 4]] * 5, online, False).pack(2)
    assert [pack["input_ids"].is_floating_point() for pack in packs] == [i == 5 for i in range(11)]


def test_rows_of_a_matrix_and_nulls():
    matrix = sp.from_arrays(input_ids=torch.arange(1, 13).view(4, 3))
    assert tokens(matrix.pack(5)) == list(range(1, 13))
    assert tokens(sp.from_sequence([{"input_ids": None}, {"input_ids": [4]}]).pack(2)) == [4]


@pytest.mark.parametrize("online", [False, True])
@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"input_ids": [1], "m": [1], "labels": [2]}, ValueError, "discard the list column 'lab"),
        ({"input_ids": [1], "m": [1, 1]}, ValueError, "one length"),
        ({"input_ids": "a", "m": [1]}, TypeError, "flat list of numbers in 'input_ids'"),
        ({"input_ids": [[1]], "m": [1]}, TypeError, "flat list of numbers"),
        ({"input_ids": [1]}, KeyError, "no column 'm'"),
    ],
)
def test_a_bad_row_is_named_after_the_packs_before_it(online, bad, error, message):
    rows = [{"input_ids": [1, 2], "m": [1, 1]}] * 4 + [bad]
    packs = iter(started(rows, online, False).pack(4, ("input_ids", "m")))
    assert len(list(itertools.islice(packs, 2))) == 2
    with pytest.raises(error, match=f"(?s){message}.*row 4"):
        next(packs)


@pytest.mark.parametrize("online", [False, True])
def test_a_document_too_long_for_best_fit_is_an_error(online):
    with pytest.raises(ValueError, match=r"(?s)9 tokens does not fit.*overflow=.*row 2"):
        next(iter(started(documents([1, 2, 9, 3]), online).pack(8, method="best_fit")))


def test_padding_and_dropped_tokens_are_shown(caplog):
    make = lambda online: started(documents([3, 9, 4]), online).pack(  # noqa: E731
        8, method="best_fit", overflow="drop"
    )
    line = "1 packs hold 7 tokens and 1 of padding (12.50%); 9 tokens dropped"
    assert line in make(False).explain()
    with caplog.at_level(logging.WARNING, "shardpipe"):
        list(make(True))
    assert line in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "at least 1"),
        ({"columns": ()}, "one name or several"),
        ({"columns": ("a", "position_ids")}, "which it makes"),
        ({"method": "first_fit"}, "first_fit"),
        ({"overflow": "wrap"}, "wrap"),
        ({"overflow": "drop"}, "needs method"),
        ({"pad": {"lables": 0}}, "lables"),
        ({"pad": "x"}, "must be a number"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sp.from_sequence(some(3)).pack(**{"length": 4, **options})


def test_a_missing_column_is_named():
    with pytest.raises(KeyError, match="no column 'input_ids'; the row has"):
        len(sp.from_sequence([{"text": "a"}]).pack(4))


def test_workers_share_the_work():
    rows = some(200)
    indexed, online = (started(rows, each).pack(16) for each in (False, True))
    expected = list(map(plain, pickle.loads(pickle.dumps(indexed))))
    assert list(map(plain, DataLoader(indexed, None, num_workers=2))) == expected
    assert list(map(plain, started(rows, False).pack(16).prefetch(processes=2))) == expected
    packs = list(DataLoader(online, None, num_workers=2))
    assert sorted(tokens(packs)) == list(range(1, count(rows) + 1))


def test_cu_seqlens_keeps_attention_inside_documents():
    (batch,) = sp.from_sequence(documents([4, 2, 4, 1])).pack(4).batch(3).collate()
    bounds = sp.cu_seqlens(batch["segment_ids"])
    assert bounds.dtype == torch.int32
    assert bounds.tolist() == [0, 4, 6, 8, 10, 11, 12]
    with pytest.raises(TypeError, match="segment_ids"):
        sp.cu_seqlens([1, 1])


@pytest.mark.parametrize("online", [False, True])
def test_no_label_is_learned_from_another_document(online):
    rows = [{**row, "labels": row["input_ids"]} for row in documents([3, 0, 6, 1])]

    def labels(**options):
        packs = started(rows, online, False).pack(5, ("input_ids", "labels"), **options)
        return [pack["labels"].tolist() for pack in packs]

    no = -100
    assert labels() == [[no, 2, 3, no, 5], [no, 7, 8, 9, no]]
    assert labels(shift=True) == [[2, 3, no, 5, no], [7, 8, 9, no, no]]
    fitted = labels(method="best_fit", overflow="split", pad={"labels": 0})
    assert fitted == [[no, 2, 3, no, no], [no, 5, 6, 7, 8]]


@pytest.mark.parametrize(
    ("labels", "repeated"),
    [
        ([1, 2], [-100, -100]),
        (np.array([1, 2], np.uint16), [-100, -100]),
        (torch.tensor([1, 2], dtype=torch.int32), [-100, -100]),
        (3, 3),
        ([0.0, 1.0], [0.0, 1.0]),
    ],
)
def test_a_repeated_row_has_no_token_labels(labels, repeated):
    kept = np.asarray(labels).tolist()
    rows = sp.from_sequence([{"labels": labels}] * 3)
    typed = sp.from_arrays(labels=np.stack([labels] * 3))
    for source in rows, typed, rows[:2] + typed[:1]:
        for shard in (
            source.sharding_filter(rank=0, world_size=1, uneven="pad"),
            source.filter(bool).sharding_filter(rank=0, world_size=1, uneven="pad"),
        ):
            *_, last = shard.batch(2).collate()
            assert plain(last) == {"labels": [kept, repeated], "__pad__": [False, True]}
        assert np.asarray(source[2]["labels"]).tolist() == kept
