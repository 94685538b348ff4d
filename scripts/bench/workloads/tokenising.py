"""Shuffled JSON Lines text, tokenised online and packed, beside the tokenizer alone."""

import itertools
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

import shardpipe as sp
from bench.harness import Batches, Contender, epochs, race, require
from bench.report import Result
from bench.workloads import jsonl

LENGTH, BATCH, ROWS = 2048, 4, 20_000


def ours(tokenizer: Tokenizer, files: list[str]) -> Batches:
    rows = sp.read_jsonl(files).shuffle().map(lambda text: tokenizer.encode(text).ids, "text")
    for batch in epochs(rows.pack(LENGTH, ["text"]).batch(BATCH).collate()):
        yield batch["text"].flatten()


def alone(tokenizer: Tokenizer, texts: list[str]) -> Batches:
    for text in itertools.cycle(texts):
        yield tokenizer.encode(text).ids


def check(tokenizer: Tokenizer, texts: list[str], batches: Batches) -> None:
    start = tokenizer.decode(list(map(int, next(batches)[:8]))).rstrip("\ufffd")
    require(start and any(text.startswith(start[: len(text)]) for text in texts), "the text")


def run(folder: Path) -> list[Result]:
    tokenizer, texts = Tokenizer.from_pretrained("openai-community/gpt2"), jsonl.documents()
    return race(
        [Contender("shardpipe", partial(ours, tokenizer, jsonl.write(folder, texts, ROWS)))],
        [Contender("the gpt2 tokenizer alone", partial(alone, tokenizer, texts))],
        check=partial(check, tokenizer, texts),
        target=0.9,
        unit="tokens",
    )
