"""Real torchrun jobs: two ranks cache raw text and train, and three go on with other recipes."""

import json
import re
from collections import Counter
from itertools import chain, zip_longest

import pyarrow as pa
import pytest

import shell
from jobs.parts import torchrun
from jobs.steered import BAD, CORPORA, EPOCHS, LAST, recipe, resumed
from steering import tokens_of

NAME_OF = {token: name for name, own in CORPORA.items() for token in tokens_of(own)}
ID_OF = {token: d["id"] for own in CORPORA.values() for d in own for token in d["input_ids"]}


def save_raw(path, documents):
    """Its name is its first document's number. Every second row is empty, for the filter."""
    texts = (text for d in documents for text in ("", " ".join(map(str, d["input_ids"]))))
    path.parent.mkdir(exist_ok=True)
    with pa.output_stream(path) as file:
        file.write("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())


def interleave(batches):
    """The ranks' packs of one step, in the order that they share."""
    return list(filter(None, chain(*zip_longest(*filter(None, batches)))))


def steps_of(ranks):
    """Each step's packs, and what all ranks say has been consumed after it."""
    for step in zip(*ranks, strict=True):
        batches, (used, *others) = zip(*step, strict=True)
        assert all(other == used for other in others)
        yield interleave(batches), used


def tokens_in(packs):
    return list(filter(None, chain(*packs)))


def check_run(steps):
    """It drops code, adds maths, ramps the batch, makes the packs longer, and brings code back."""
    shapes = [(len(packs), len(packs[0])) for packs, _ in steps]
    assert shapes[:19] == [(6, 16)] * 12 + [(6, 64)] * 2 + [(12, 64)] * 2 + [(6, 64)] * 3
    tokens = []
    for packs, used in steps:
        tokens += tokens_in(packs)
        counts = Counter(map(NAME_OF.get, tokens))
        assert all(own.get("tokens", counts[k]) == counts[k] for k, own in used.items())
    assert Counter(tokens) == {token: EPOCHS[name] for token, name in NAME_OF.items()}
    assert {name: own["epochs"] for name, own in used.items()} == EPOCHS
    assert steps[11][1]["code"]["tokens"] / (12 * 6 * 16) == pytest.approx(0.75, abs=0.03)
    assert "code" not in {NAME_OF[t] for packs, _ in steps[12:16] for t in tokens_in(packs)}
    # In their stored order, these 54 packs of code would come from 9 or so documents.
    early = tokens_in(pack for packs, _ in steps[:12] for pack in packs)
    assert len({ID_OF[token] for token in early if NAME_OF[token] == "code"}) > 15


def check_origins(steps, folder):
    """One process names the raw rows of every step, from the last checkpoint."""

    def ids_of(origins):
        places = ((*re.findall(r"(\w+)/(\d+)\.jsonl", file)[0], row) for file, row in origins)
        return {CORPORA[name][int(first) + row // 2]["id"] for name, first, row in places}

    pipe = resumed(recipe(folder, **LAST), folder / "last.json")
    for number, (packs, _) in enumerate(steps[:20]):
        origins = ((origin["file"], origin["row"]) for origin in pipe.origins(number))
        assert ids_of(origins) == set(map(ID_OF.get, tokens_in(packs)))
    (folder / "look.py").write_text(
        "from pathlib import Path\nfrom jobs.steered import LAST, recipe\n"
        f"def look(): return recipe(Path({str(folder)!r}), **LAST)\n"
    )
    done = shell.run(
        f"dump {folder}/look.py:look --state {folder}/last.json --step 5 --limit 1 --origin"
    )
    origin = done.values[0]["__origin__"]
    origins = zip(chain(*origin["file"]), chain(*origin["row"]), strict=True)
    assert ids_of(origins) == set(map(ID_OF.get, tokens_in(steps[5][0])))


def check_going_back(steps, again):
    """From step 4, past steps 5 to 7, with padding in the place of the bad documents."""
    wanted = [packs for packs, _ in (steps[4], *steps[8:12])]
    cleaned = [[[t * (ID_OF.get(t) not in BAD) for t in pack] for pack in own] for own in wanted]
    assert [packs for packs, _ in again] == cleaned != wanted


def check_packed_mix(two, three):
    before, after = (
        tokens_in(chain(*map(interleave, zip_longest(*seen["packed mix"]))))
        for seen in (two, three)
    )
    assert sum(NAME_OF[token] == "web" for token in before) > 0.6 * len(before)
    assert sum(NAME_OF[token] == "web" for token in after) <= 12  # the document that was open
    assert len({*before, *after}) == len(before + after)
    assert {*before, *after} >= {*tokens_of(CORPORA["code"])}


# One test, because each process that pytest runs in would start the jobs of a fixture again.
def test_a_run_on_two_ranks_is_steered_on_three(tmp_path):
    for name, documents in CORPORA.items():
        save_raw(tmp_path / name / "0.jsonl.zst", documents[: 20 if name == "maths" else None])
    two = torchrun("steered", 2, tmp_path)
    save_raw(tmp_path / "maths" / "20.jsonl.zst", CORPORA["maths"][20:])
    three = torchrun("steered", 3, tmp_path)

    ids = sorted({*ID_OF.values()})
    assert [sorted(chain(*seen["tokenised"])) for seen in (two, three)] == [ids[:-10], ids[-10:]]
    steps = [*steps_of(two["run"]), *steps_of(three["run"])]
    check_run(steps)
    check_origins(steps, tmp_path)
    check_going_back(steps, list(steps_of(three["again"])))
    check_packed_mix(two, three)
