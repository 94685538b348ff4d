"""One rank of a job that `chaos.py` kills. It steps through three pipes, and logs what they give.

All tokenise and pack. Two mix a local source with a remote one: one from a cache, indexed; one
online, streamed. The third reads remote files with `index=False`.
"""

import json
import os
import sys
import time
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch.distributed as dist
from tokenizers import Tokenizer

import shardpipe as sp

WEIGHTS, LENGTH, GLOBAL_BATCH = {"code": 3, "more": 1}, 64, 12
FILES = 3
DOCUMENT = 2**20  # a token's serial number is its document's times this, plus its own


def pipes(folder: Path, processes: int) -> dict[str, sp.Pipe[Any]]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    steps, store = json.loads((folder / "job.json").read_text()).values()

    def tokenise(row: dict[str, Any]) -> dict[str, list[int]]:
        ids = tokenizer.encode(row["text"]).ids
        return {"input_ids": ids, "serial": [row["id"] * DOCUMENT + i for i in range(len(ids))]}

    def pack(pipe: sp.Pipe[Any]) -> sp.Pipe[Any]:
        return pipe.pack(LENGTH, ("input_ids", "serial"), pad={"input_ids": 0, "serial": -1})

    texts = {"code": sp.read_jsonl(folder / "code.jsonl"), "more": sp.read(f"{store}/more.jsonl")}
    stored = {name: text.map(tokenise).cache(folder / name, "v1") for name, text in texts.items()}
    indexed = sp.mix({name: pack(pipe.shuffle()) for name, pipe in stored.items()}, WEIGHTS)
    indexed = indexed.header(steps * GLOBAL_BATCH).sharding_filter()
    streamed = sp.mix({name: text.shuffle() for name, text in texts.items()}, WEIGHTS)
    streamed = streamed.header(steps * GLOBAL_BATCH).sharding_filter(uneven="pad").map(tokenise)
    dealt = sp.read(f"{store}/{{0..{FILES - 1}}}.jsonl.gz", index=False).shuffle(buffer_size=50)
    dealt = dealt.sharding_filter(uneven="pad").map(tokenise)
    plans = {"indexed": indexed, "streamed": pack(streamed), "dealt": pack(dealt)}
    return {
        name: pipe.batch(global_size=GLOBAL_BATCH).collate().prefetch(processes=processes)
        for name, pipe in plans.items()
    }


def serials(batch: dict[str, Any] | None) -> list[int]:
    if batch is None:
        return []
    rows = batch["serial"][~batch["__pad__"]] if "__pad__" in batch else batch["serial"]
    return rows[rows >= 0].tolist()


def main(folder: Path, attempt: int, processes: int) -> None:
    dist.init_process_group("gloo")
    rank, checkpoint = dist.get_rank(), folder / "checkpoint.json"
    own = pipes(folder, processes)
    saved = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"kept": {}}
    for name, states in saved.get("states", {}).items():
        own[name].load_state_dict(states)
    # A pipe that had ended would otherwise begin its next epoch.
    running = [pipe if pipe.state_dict()["epoch"] == 0 else [] for pipe in own.values()]
    with (folder / f"{attempt}-{rank}.log").open("w", buffering=1) as log:
        print(os.getpid(), file=log)
        for step, batches in enumerate(zip_longest(*running), 1):
            print(json.dumps(dict(zip(own, map(serials, batches), strict=True))), file=log)
            time.sleep(0.02)  # in the place of a model
            if step % 3 == 0:
                ranks: list[Any] = [None] * dist.get_world_size()
                dist.all_gather_object(ranks, {n: pipe.state_dict() for n, pipe in own.items()})
                if rank == 0:
                    states = {name: [each[name] for each in ranks] for name in own}
                    new = folder / "checkpoint.new"
                    new.write_text(
                        json.dumps({"kept": saved["kept"] | {attempt: step}, "states": states})
                    )
                    new.replace(checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
