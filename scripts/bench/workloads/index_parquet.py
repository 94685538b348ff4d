"""The `stream_parquet` workload's job with `index=`. No round finds anything in the cache."""

from functools import partial
from pathlib import Path

from bench import linked, streaming
from bench.harness import our_ways, race, with_workers
from bench.report import Result
from bench.workloads import index_tar, jsonl, stream_jsonl

FILES, FILE_ROWS = stream_jsonl.FILES, stream_jsonl.FILE_ROWS


def run(folder: Path) -> list[Result]:
    files = streaming.write_texts(folder, "parquet", texts := jsonl.documents(), FILES, FILE_ROWS)
    with streaming.store(folder) as server:
        made = linked.link(folder / "shards", files, FILES, "parquet")
        url, index = (f"{server.url}/{own}" for own in made)
        stored = sum(Path(file).stat().st_size for file in files) / (FILES * FILE_ROWS)
        waste = index_tar.measure_waste(server, url, index, stored, 8)
        urls = [f"{server.url}/{Path(file).name}" for file in files]
        ours = our_ways(partial(index_tar.plan, url, index, jsonl.BATCH), jsonl.ours)
        peer = partial(stream_jsonl.hugging_face, urls, folder / "hf")
        peers, check = with_workers("Hugging Face streaming", peer), partial(jsonl.check, texts)
        rates = race(ours, peers, check=check, target=2, unit="documents", rounds=3, stretch=2)
        return [*rates, waste]
