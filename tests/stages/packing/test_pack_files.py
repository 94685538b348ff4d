"""Packing and length batches over files."""

import gzip
import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipe as sp
from reference import assert_resumes
from shardpipe.formats.records.json_rows import JsonSource
from shardpipe.formats.tables import decoding
from shardpipe.formats.tables.parquet import Parquet
from shardpipe.formats.writing.write import check_not_input
from shardpipe.stages.packing import documents as documents_module


def lists(count, least=1, most=200):
    """Each token is its own number, from 1."""
    ends = np.random.default_rng(0).integers(least, most, count).cumsum()
    return np.split(np.arange(1, ends[-1] + 1, dtype=np.int32), ends[:-1])


def parquet(path, documents, group, **others):
    table = pa.table({"id": range(len(documents)), "input_ids": documents, **others})
    pq.write_table(table, path / "a.parquet", row_group_size=group)
    return sp.read_parquet(path / "a.parquet")


def tokens(packs):
    flat = np.concatenate([pack["input_ids"].numpy() for pack in packs])
    return flat[flat > 0]


@pytest.fixture
def decoded(monkeypatch):
    """The row groups that any pipe asked to have decoded."""
    blocks, decode = [], Parquet.decode

    def counted(self, number, block, rows):
        blocks.append(block)
        return decode(self, number, block, rows)

    monkeypatch.setattr(Parquet, "decode", counted)
    return blocks


@pytest.mark.parametrize("least", [0, 1])  # a footer cannot count the tokens of empty lists
@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_every_token_of_a_table_arrives_once_in_each_epoch(tmp_path, method, least):
    documents = lists(1500, least)
    source = parquet(tmp_path, documents, 70)
    pipes = [
        source.pack(256, method=method),
        source.shuffle().pack(256, method=method),
        source.pack(256, method=method).shuffle(),
        source.shuffle().random_split({"all": 1}, target="all").pack(256, method=method),
    ]
    for pipe in pipes:
        first, second = list(pipe), list(pipe)
        assert len(first) == len(second) == len(pipe)
        assert np.array_equal(tokens(first), tokens(second)) == (pipe is pipes[0])
        for epoch in first, second:
            assert np.array_equal(np.sort(tokens(epoch)), np.concatenate(documents))


def test_packs_of_a_table_resume_anywhere(tmp_path):
    source = parquet(tmp_path, lists(30), 4)
    assert_resumes(lambda: source.shuffle(lanes=4).pack(256), lambda p: p["input_ids"].tolist())


def test_a_rank_decodes_little_more_than_its_own_blocks(tmp_path, decoded):
    pipe = parquet(tmp_path, lists(5120), 20).shuffle().pack(64)
    assert len(pipe)
    assert not decoded  # the footers are enough
    list(pipe.sharding_filter(rank=3, world_size=8, uneven="allow"))
    assert 256 / 8 <= len(decoded) <= 1.25 * 256 / 8


def test_eight_ranks_of_a_mix_decode_little_more_than_they_use(tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(decoding, "_RECENT_BYTES", 0)
    packs = parquet(tmp_path, lists(5120), 20).shuffle().pack(64)
    other = sp.from_sequence([[0] * 64]).pack(64)
    assert list(packs)  # measures the documents
    decoded.clear()
    mixed = sp.mix([packs, other], [3, 1]).header(len(packs) * 4 // 3 // 64 * 64 - 256)
    ranks = [mixed.sharding_filter(rank=rank, world_size=8) for rank in range(8)]
    used = sum(len(tokens(rank)) for rank in ranks) / (64 * len(packs))
    assert 256 * used <= len(decoded) <= 1.25 * 256 * used


def test_a_first_pass_measures_the_blocks_that_it_decodes_anyway(tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(decoding, "_RECENT_BYTES", 0)
    assert list(parquet(tmp_path, lists(5120), 20).shuffle(lanes=4).pack(64))
    assert 256 <= len(decoded) <= 1.2 * 256  # only those that it starts with are decoded twice


def listed(packs):
    return [{name: (own.dtype, own.tolist()) for name, own in pack.items()} for pack in packs]


COLUMNS = {
    "narrow": lambda rows: pa.array(rows, pa.list_(pa.uint16())),
    "nulls": lambda rows: pa.array([row if len(row) % 3 else None for row in rows]),
    "fixed": lambda rows: pa.array([np.resize(row, 5) for row in rows], pa.list_(pa.int32(), 5)),
    "bools": lambda rows: pa.array([row % 3 == 0 for row in rows]),
    "floats": lambda rows: pa.array([row / np.float32(4) for row in rows]),
}


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_tokens_from_their_stored_place_make_the_same_packs(tmp_path, suffix, kind):
    column = COLUMNS[kind](lists(90))
    table = pa.table({"text": ["left out"] * 90, "labels": column, "input_ids": column})
    if suffix == "parquet":
        pq.write_table(table, tmp_path / "a.parquet", 16)
    else:
        with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
            writer.write_table(table, 16)
    source = sp.read(tmp_path / f"a.{suffix}")
    both = source[3:].concat(sp.from_sequence([{"input_ids": [1], "labels": [1]}]))
    shard = source.shuffle().sharding_filter(rank=1, world_size=2, uneven="allow")
    pooled = source[::2].prefetch(processes=1, start_method="fork")
    options = {"columns": ("input_ids", "labels"), "pad": {"labels": 0}, "shift": kind != "bools"}
    for rows in source, both, shard, pooled:
        copied = sp.from_iterable(list(rows))
        assert listed(rows.pack(64, **options)) == listed(copied.pack(64, **options))


def test_a_null_among_stored_tokens_fails_in_its_turn(tmp_path):
    packs = iter(parquet(tmp_path, [[1, 2], [3, 4], [5, None], [7, 8]], 4).pack(2))
    assert tokens([next(packs), next(packs)]).tolist() == [1, 2, 3, 4]
    with pytest.raises(TypeError, match=r"(?s)flat list of numbers.*a\.parquet, row 2"):
        next(packs)


def test_packing_leaves_the_rows_of_its_source_as_they_were(tmp_path):
    source = parquet(tmp_path, documents := lists(40), 8)
    assert list(source.pack(64)) and list(source.shuffle().pack(64))
    found = [(row["id"], row["input_ids"].tolist()) for row in source]
    assert found == [(i, document.tolist()) for i, document in enumerate(documents)]


@pytest.mark.parametrize("hole", [None, [1, None]])
def test_long_rows_are_gathered_as_they_are(tmp_path, hole):
    documents = [document.tolist() for document in lists(60, 0, 400)]
    documents[7] = hole
    halves = [None if row is None else [0.5] * len(row) for row in documents]
    rows = list(parquet(tmp_path, documents, 6, halves=halves).shuffle())
    assert sorted(row["id"] for row in rows) == list(range(60))
    for row, name in itertools.product(rows, ("input_ids", "halves")):
        found = row[name].tolist() if hasattr(row[name], "tolist") else row[name]
        assert found == (documents if name == "input_ids" else halves)[row["id"]]


def test_other_list_columns_of_a_table(tmp_path):
    documents = lists(40)
    source = parquet(tmp_path, documents, 8, labels=[-each for each in documents]).shuffle()
    with pytest.raises(ValueError, match=r"(?s)discard the list column 'labels'.*a\.parquet"):
        list(source.pack(256))
    for pack in source.pack(256, ("input_ids", "labels"), pad={"labels": 0}):
        first = (pack["position_ids"] == 0) & (pack["segment_ids"] > 0)
        assert pack["labels"].equal((-pack["input_ids"]).masked_fill(first, -100))


def test_length_batches_of_a_table(tmp_path):
    source = parquet(tmp_path, lists(300), 16).shuffle()
    shards = [source.sharding_filter(rank=rank, world_size=3) for rank in range(3)]
    pipes = [shard.batch_by_length(1000, "input_ids").collate(ragged="pad") for shard in shards]
    batches = list(itertools.chain(*zip(*pipes, strict=True)))
    assert sorted(i for batch in batches for i in batch["id"].tolist()) == list(range(300))
    assert max(batch["input_ids"].numel() for batch in batches) <= 1000


def jsonl(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return sp.read_jsonl(path)


def test_lengths_are_scanned_once_and_again_when_the_file_changes(tmp_path, monkeypatch):
    path, lines = tmp_path / "a.jsonl", [json.dumps({"input_ids": [1, 2, 3]})] * 4
    assert len(jsonl(path, lines).pack(4)) == 3
    with monkeypatch.context() as patch:
        patch.setattr(type(sp.read_jsonl(path)._node), "apply", None)
        assert len(sp.read_jsonl(path).pack(2, method="best_fit", overflow="split")) == 6
    assert len(jsonl(path, [json.dumps({"input_ids": [1, 2, 3, 4]})] * 4).pack(4)) == 4


def test_a_line_that_does_not_parse_fails_or_is_skipped_in_its_turn(tmp_path):
    lines = [json.dumps({"input_ids": [i, i]}) for i in range(1, 6)]
    source = jsonl(tmp_path / "a.jsonl", [*lines[:3], "{oops", *lines[3:]])
    packs = iter(source.pack(4))
    assert next(packs)["input_ids"].tolist() == [1, 1, 2, 2]
    with pytest.raises(ValueError, match=r"a\.jsonl, line 4"):
        next(packs)
    assert tokens(source.skip_errors(1).pack(4)).tolist() == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]


def test_a_cache_makes_computed_tokens_indexed(tmp_path):
    texts = sp.from_sequence(["abc", "de", "fghi"])
    stored = texts.map(lambda text: {"input_ids": list(text.encode())}).cache(tmp_path / "c", "1")
    pipe = stored.shuffle().pack(4)
    assert len(pipe) == 3
    assert bytes(sorted(tokens(pipe))) == b"abcdefghi"


@pytest.mark.parametrize("method", ["concat", "best_fit"])
@pytest.mark.parametrize("columns", [None, ["input_ids"]])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_file_that_lacks_the_column_is_named(tmp_path, streamed, columns, method):
    def packs():
        source = sp.read_jsonl(tmp_path, columns=columns).shuffle()
        return list((source.filter(bool) if streamed else source).pack(4, method=method))

    jsonl(tmp_path / "a.jsonl", ['{"other": 1}'] * bool(columns) + ['{"input_ids": [1, 2]}'])
    jsonl(tmp_path / "b.jsonl", ['{"input_ids": null}'])
    assert tokens(packs()).tolist() == [1, 2]
    jsonl(tmp_path / "c.jsonl", ['{"tokens": [3]}'] * 5)
    with pytest.raises((ValueError, KeyError), match=r"c\.jsonl"):
        packs()


@pytest.mark.parametrize("rule", [{}, {"method": "best_fit", "overflow": "split"}])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", None])
def test_a_long_document_is_read_once_for_all_its_packs(tmp_path, monkeypatch, name, rule):
    rows = [{"input_ids": own.tolist()} for own in np.split(np.arange(1, 30_000), [5, 20_000])]
    if name:
        with (gzip.open if name.endswith("gz") else open)(tmp_path / name, "wt") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    pipe = (sp.read(tmp_path) if name else sp.from_sequence(rows)).shuffle().pack(16, **rule)
    assert len(pipe) >= 30_000 // 16
    parsed, converted = [], []
    parse, compact = JsonSource.parse, documents_module._compact
    monkeypatch.setattr(JsonSource, "parse", lambda s, r: parsed.append(len(r)) or parse(s, r))
    monkeypatch.setattr(documents_module, "_compact", lambda v: converted.append(v) or compact(v))
    assert sorted(tokens(pipe)) == list(range(1, 30_000))
    assert sum(parsed) == (3 if name else 0) and len(converted) == 3


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.npy"])
def test_packs_are_not_written_over_their_documents(tmp_path, name):
    path = tmp_path / name
    if name == "a.npy":
        np.save(path, np.ones((2, 3), int))
    else:
        sp.from_sequence([{"input_ids": [1, 2]}]).write(path)
    with pytest.raises(FileExistsError, match="is an input"):
        check_not_input(sp.read(path).pack(4)._node, [path])


@pytest.mark.parametrize("options", [{}, {"eos": 7}, {"method": "best_fit"}])
def test_very_many_row_groups_give_the_order_that_whole_tables_give(tmp_path, monkeypatch, options):
    def run():
        rows = sp.read(tmp_path / "a.parquet").shuffle(lanes=4)
        packs = rows.pack(64, **options)
        found = list(itertools.islice(packs, 100))
        used, state = packs.consumed(), packs.state_dict()
        (rest := rows.pack(64 if "method" in options else 200, **options)).load_state_dict(state)
        return used, [pack["input_ids"].tolist() for pack in [*found, *rest]]

    documents = [[number] * (1 + number % 11) for number in range(2000)]
    pq.write_table(pa.table({"input_ids": documents}), tmp_path / "a.parquet", 30)
    expected = run()
    monkeypatch.setattr("shardpipe.index.blocks._RUN", 3)
    for module in "index.blocks", "stages.packing.groups":
        monkeypatch.setattr(f"shardpipe.{module}.TABLED", 2)
    assert run() == expected
