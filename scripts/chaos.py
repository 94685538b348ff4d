"""Kill real torchrun jobs at random moments, and resume each with other ranks and processes.

Some of the data is behind a store whose requests fail at random. What was delivered up to
each job's last checkpoint must add up to one unbroken run.
"""

import argparse
import gzip
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from tokenizers import Tokenizer

from chaos_rank import FILES, GLOBAL_BATCH, WEIGHTS, pipes, serials
from train import library_sources, torchrun
from webserver import serving

STEPS_A_ROUND = 20
FAULTS = [*[0] * 27, 503, 429, "cut"]  # one is drawn for each request


def write_job(folder: Path, tokenizer: str, steps: int, store: str) -> None:
    Tokenizer.from_pretrained(tokenizer).save(str(folder / "tokenizer.json"))
    (folder / "job.json").write_text(json.dumps({"steps": steps, "store": store}))
    texts = (path.read_bytes().decode(errors="replace") for path in library_sources())
    paragraphs = (part[:600] for text in texts for part in text.split("\n\n") if len(part) > 60)
    rows = enumerate(paragraphs)
    for name in WEIGHTS:
        lines = [
            json.dumps({"id": i, "text": text}) for i, text in islice(rows, steps * GLOBAL_BATCH)
        ]
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    for part in range(FILES):  # of unequal lengths, and fewer than some jobs' ranks
        own = lines[len(lines) * part**2 // FILES**2 : len(lines) * (part + 1) ** 2 // FILES**2]
        (folder / f"{part}.jsonl.gz").write_bytes(gzip.compress("\n".join(own).encode()))


def lines_of(log: Path) -> list[str]:
    return log.read_text().split("\n")[:-1] if log.exists() else []


def attempt(folder: Path, number: int, rng: random.Random, kill: bool) -> bool:
    """Whether the job ran to its end."""
    ranks, processes = rng.randint(1, 4), rng.randint(0, 2)
    log, after = folder / f"{number}-{rng.randrange(ranks)}.log", rng.randint(1, STEPS_A_ROUND)
    fate = f"killed about step {after}" if kill else "to the end"
    print(f"job {number}: {ranks} ranks, {processes} processes each, {fate}", flush=True)
    with (folder / "output.txt").open("w") as output:
        job = torchrun(
            ranks, "chaos_rank.py", folder, number, processes, stdout=output, stderr=output
        )
        while kill and job.poll() is None and len(lines_of(log)) < after:
            time.sleep(0.005)
        if killed := kill and job.poll() is None:
            time.sleep(rng.random() * 0.03)
            with suppress(ProcessLookupError):
                os.kill(int(lines_of(log)[0]), signal.SIGKILL)
        if job.wait() and not killed:
            sys.exit(f"FAILED: the job ended by itself:\n{(folder / 'output.txt').read_text()}")
    return job.returncode == 0


def delivered(folder: Path, last: int) -> dict[str, list[list[int]]]:
    """Each pipe's global steps, less those that a kill undid."""
    checkpoint = folder / "checkpoint.json"
    kept = json.loads(checkpoint.read_text())["kept"] if checkpoint.exists() else {}
    steps: dict[str, list[list[int]]] = {"indexed": [], "streamed": [], "dealt": []}
    for number, count in (kept | {str(last): None}).items():
        logs = [lines_of(log)[1:][:count] for log in folder.glob(f"{number}-*.log")]
        for lines in zip(*logs, strict=True):
            for name, own in steps.items():
                own.append(sorted(chain(*(json.loads(line)[name] for line in lines))))
    return {name: [step for step in own if step] for name, own in steps.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50, help="kills (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    with (
        tempfile.TemporaryDirectory(prefix="shardpipe-chaos-") as name,
        serving(folder := Path(name)) as store,
    ):
        store.faults, number = rng.choices(FAULTS, k=10**5), 0
        os.environ["SHARDPIPE_CACHE"] = str(folder / "cache")
        write_job(folder, args.tokenizer, STEPS_A_ROUND * (args.rounds + 1), store.url)
        while not attempt(folder, number, rng, kill=number < args.rounds):
            number += 1
            shutil.rmtree(folder / "cache", ignore_errors=True)  # the next job is on a new node
        got = delivered(folder, number)
        whole = {n: [sorted(serials(b)) for b in pipe] for n, pipe in pipes(folder, 0).items()}
    if got["indexed"] != whole["indexed"]:
        sys.exit("FAILED: the indexed pipe's global batches are not the unbroken run's")
    tokens = 0
    for name in "streamed", "dealt":
        seen, wanted = (Counter(chain(*steps[name])) for steps in (got, whole))
        if seen != wanted or max(wanted.values()) > 1:
            lost, repeated = (wanted - seen).total(), (seen - wanted).total()
            sys.exit(f"FAILED: the {name} pipe lost {lost} tokens and repeated {repeated}")
        tokens += len(wanted)
    print(
        f"OK after {number} kills: {len(whole['indexed'])} indexed steps as in one run, "
        f"and each of {tokens:,} streamed tokens once."
    )


if __name__ == "__main__":
    main()
