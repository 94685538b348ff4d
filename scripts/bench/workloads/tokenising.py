"""Shuffled JSON Lines text, tokenised online and packed, beside the tokenizer alone.

Both are timed over whole passes of the same documents. Packs come in bursts, and a clock that
stopped between two batches would count a burst's work without its outputs.
"""

from collections.abc import Iterable, Sized
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import shardpipe as sp
from bench.harness import Batches, Contender, race, require
from bench.report import Result
from bench.workloads import jsonl

LENGTH, BATCH, ROWS = 2048, 4, 2000


def plan(tokenizer: Tokenizer, files: list[str]) -> sp.Pipe:
    rows = sp.read_jsonl(files).shuffle().map(lambda text: tokenizer.encode(text).ids, "text")
    return rows.pack(LENGTH, ["text"]).batch(BATCH).collate()


def packs(pipe: sp.Pipe) -> Iterable[Sized]:
    return (batch["text"].flatten() for batch in pipe)


def alone(tokenizer: Tokenizer, texts: list[str]) -> Iterable[Sized]:
    return (tokenizer.encode(text).ids for text in texts)


def passes(one: partial[Iterable[Sized]]) -> Batches:
    yield one()  # untimed, and run only by the check
    while True:
        yield range(sum(map(len, one())))


def check(expected: np.ndarray, batches: Batches) -> None:
    counts = np.bincount(np.concatenate(list(next(batches))))
    require(np.array_equal(counts[1:], expected[1:]), "every token once")
    require(0 <= counts[0] - expected[0] < LENGTH, "padding in the last pack alone")


def run(folder: Path) -> list[Result]:
    tokenizer, texts = Tokenizer.from_pretrained("openai-community/gpt2"), jsonl.documents()
    ours = partial(packs, plan(tokenizer, jsonl.write(folder, texts, ROWS)))
    peer = partial(alone, tokenizer, texts[:ROWS])
    return race(
        [Contender("shardpipe", partial(passes, ours))],
        [Contender("the gpt2 tokenizer alone", partial(passes, peer))],
        check=partial(check, np.bincount(np.concatenate(list(peer())))),
        target=0.9,
        unit="tokens",
        rounds=31,  # the margin is smaller than a shared machine's noise
    )
