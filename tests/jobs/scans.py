"""Ranks that each have a cache folder of their own, as on many machines, read one web server."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

import shardpipe as sp
from shardpipe.tools.cli.main import main


def scan():
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    os.environ["SHARDPIPE_CACHE"] = str(folder / f"cache-{rank}")
    url, seen = (folder / "url").read_text(), {}

    def pattern(name):
        return f"{url}/{name}/{{0..39}}.jsonl"

    seen["no group"] = len(sp.read(pattern("a")))
    seen["made a group"] = dist.is_initialized()
    dist.init_process_group("gloo")
    seen["group"] = len(sp.read(pattern("b")))
    seen["alone"] = len(sp.read(pattern("c"))) if rank == 1 else None
    try:
        sp.read(f"{url}/bad.tar")
    except ValueError as error:
        seen["error"] = str(error)
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    main(["index", pattern("d"), "--to", str(folder / "index")], standalone_mode=False)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    scan()
