"""A torchrun job: a run that starts on 2 ranks, and is steered on 3. Each token is unique."""

import json
import sys
from datetime import timedelta
from itertools import islice
from pathlib import Path

import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers

import shardpipe as sp
from steering import corpus, tokens_of

CORPORA = {"web": corpus(150, 12), "code": corpus(20, 200, 10**4), "maths": corpus(30, 60, 10**5)}
EPOCHS = {"web": 2, "code": 1, "maths": 3}
FIRST = {"weights": {"web": 1, "code": 3}, "length": 16, "size": 6}
SECOND = {"weights": {"web": 1, "maths": 1}, "length": 64, "size": {0: 6, 84: 12}}
LAST = {"weights": {"web": 1, "code": 1, "maths": 1}, "length": 64, "size": 6}
BAD = [document["id"] for name in FIRST["weights"] for document in CORPORA[name][::3]]


def build_cache(folder, name):
    """The documents that this rank has tokenised."""
    vocabulary = {str(token): token for token in tokens_of(CORPORA[name])}
    tokenizer, done = Tokenizer(models.WordLevel(vocabulary)), []
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()

    def tokenise(rows):
        lists = [encoding.ids for encoding in tokenizer.encode_batch_fast(rows["text"])]
        done.extend(ids := [own[0] for own in lists])
        return {"id": ids, "input_ids": lists}

    texts = sp.read(folder / name).filter(lambda text: text != "", "text")
    texts.map_columns(tokenise, batch_size=16).prefetch(threads=2).cache(folder / "cache", name)
    return done


def documents(folder, name):
    return sp.read_cache(folder / "cache", key=name).shuffle()


def recipe(folder, weights, length, size, bad=()):
    rows = {name: documents(folder, name) for name in weights}
    rows = {name: own.exclude(bad, "id") if bad else own for name, own in rows.items()}
    packs = {name: own.pack(length).shuffle() for name, own in rows.items()}
    caps = {name: EPOCHS[name] for name in weights}
    mixed = sp.mix(packs, weights, by="input_ids", max_epochs=caps)
    return mixed.sharding_filter().batch(global_size=size).collate()


def packed_mix(folder, weights):
    rows = {name: documents(folder, name) for name in weights}
    packs = sp.mix(rows, weights, by="input_ids", max_epochs=1).pack(16)
    return packs.sharding_filter(uneven="allow").batch(global_size=6).collate()


def train(pipe, batches, steps=None):
    """Each step's tokens, and what had been consumed after it."""
    return [[batch["input_ids"].tolist(), pipe.consumed()] for batch in islice(batches, steps)]


def save(pipe, path):
    if not dist.get_rank():
        path.write_text(json.dumps(pipe.state_dict()))
    dist.barrier()


def resumed(pipe, path):
    pipe.load_state_dict(json.loads(path.read_text()))
    return pipe


def start(folder, seen):
    batches = iter((pipe := recipe(folder, **FIRST)).loader(num_workers=2))
    seen["run"] = train(pipe, batches, 4)
    save(pipe, folder / "early.json")
    seen["run"] += train(pipe, batches, 8)
    save(pipe, folder / "first.json")
    pipe = packed_mix(folder, {"web": 3, "code": 1})
    seen["packed mix"] = [batch["input_ids"].tolist() for batch in islice(pipe, 5)]
    save(pipe, folder / "mix.json")


def steer(folder, seen):
    pipe = resumed(recipe(folder, **SECOND), folder / "first.json")
    seen["run"] = train(pipe, pipe, 4)
    save(pipe, folder / "second.json")
    pipe = resumed(recipe(folder, **LAST), folder / "second.json")
    seen["run"] += train(pipe, pipe, 3)
    save(pipe, folder / "last.json")
    seen["run"] += train(pipe := resumed(pipe, folder / "last.json"), pipe)

    batches = iter(pipe := resumed(recipe(folder, **FIRST, bad=BAD), folder / "early.json"))
    seen["again"] = train(pipe, batches, 1)
    pipe.advance(3)
    seen["again"] += train(pipe, batches, 4)
    pipe = resumed(packed_mix(folder, {"web": 0, "code": 1}), folder / "mix.json")
    seen["packed mix"] = [batch["input_ids"].tolist() for batch in pipe]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo", timeout=timedelta(seconds=100))
    seen = {"tokenised": [id for name in CORPORA for id in build_cache(folder, name)]}
    {2: start, 3: steer}[dist.get_world_size()](folder, seen)
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()
