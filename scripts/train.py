"""Train a tiny model on 2 ranks, stop mid-epoch, resume on 3, and check that each row came once.

Without FILES the tokens are the bytes of the Python standard library's source.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

GLOBAL_BATCH = 48  # divides among 2 ranks and among 3
MIN_ROWS = 2 * GLOBAL_BATCH  # a step before the stop and one after
MAX_TOKENS, MAX_ROWS = 2**22, 2**15  # about a minute on two cores
LLMC_HEADER, LLMC_DTYPES = 1024, {20240520: "uint16", 20240801: "uint32"}


def library_sources() -> Iterator[Path]:
    for folder, children, names in os.walk(sysconfig.get_path("stdlib")):
        children[:] = sorted(set(children) - {"site-packages", "dist-packages"})
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))


def write_library(folder: Path) -> list[Path]:
    """Deal the sources into five files: a number that neither job's ranks divide."""
    parts = [bytearray() for _ in range(5)]
    for number, source in enumerate(library_sources()):
        room = MAX_TOKENS - sum(map(len, parts))
        if not room:
            break
        parts[number % len(parts)] += source.read_bytes()[:room]
    files = [folder / f"library-{number}.bin" for number in range(len(parts))]
    for file, part in zip(files, parts, strict=True):
        file.write_bytes(part)
    return files


def map_windows(file: Path, dtype: str, length: int) -> np.ndarray:
    """A file's (windows, length) tokens, by NumPy alone: the check must not trust shardpipe."""
    with file.open("rb") as stream:
        magic = int.from_bytes(stream.read(4), "little")
    offset, dtype = (LLMC_HEADER, LLMC_DTYPES[magic]) if magic in LLMC_DTYPES else (0, dtype)
    tokens, extra = divmod(file.stat().st_size - offset, np.dtype(dtype).itemsize)
    if extra:
        sys.exit(f"error: {file} is not a whole number of {dtype} tokens; check --dtype")
    if tokens < length:
        return np.empty((0, length), dtype)
    return np.memmap(file, dtype, "r", offset, (tokens // length, length))


def first_rows(arrays: Iterable[np.ndarray], count: int) -> Iterator[np.ndarray]:
    for array in arrays:
        yield array[:count]
        count = max(0, count - len(array))


def require_once_each(expected: Iterable[np.ndarray], delivered: Iterable[np.ndarray]) -> None:
    """Compare rows by content, as multisets: a text may hold the same window twice."""
    wanted, got = (
        Counter(row.tobytes() for array in arrays for row in np.asarray(array, np.int64))
        for arrays in (expected, delivered)
    )
    if wanted != got:
        missing, surplus = (wanted - got).total(), (got - wanted).total()
        sys.exit(f"FAILED: of {wanted.total():,} rows, {missing:,} missing and {surplus:,} surplus")
    print(f"OK: each of the {wanted.total():,} rows was delivered exactly once.")


def torchrun(ranks: int, script: str, *args: object, **options: Any) -> subprocess.Popen[bytes]:
    """Start a script of this folder on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    command += [str(Path(__file__).with_name(script)), *map(str, args)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=environment, **options)


def train(ranks: int, job: Path) -> None:
    if torchrun(ranks, "train_rank.py", job).wait():
        sys.exit(f"error: training on {ranks} ranks failed; the cause is above")


def run(files: list[Path], dtype: str | None, length: int, folder: Path) -> None:
    windows = [map_windows(file, dtype or "uint16", length) for file in files]
    total = sum(map(len, windows))
    if total < MIN_ROWS:
        sys.exit(
            f"error: found {total} rows of {length} tokens and need {MIN_ROWS}; "
            "give more tokens or a smaller --length"
        )
    rows = min(total, MAX_ROWS, max(MIN_ROWS, MAX_TOKENS // length))
    print(f"{total:,} rows of {length:,} tokens in {len(files)} file(s).")
    if rows < total:
        print(f"To keep the job short, header({rows}) takes only the first {rows:,}.")

    steps = -(-rows // GLOBAL_BATCH)
    stop = steps // 2
    job = folder / "job.json"
    settings = {"files": list(map(str, files)), "dtype": dtype, "length": length, "rows": rows}
    settings |= {"global_batch": GLOBAL_BATCH, "steps": steps}

    print(f"\nTraining on 2 ranks, to step {stop} of {steps}.", flush=True)
    job.write_text(json.dumps(settings | {"stop": stop}))
    train(2, job)
    print(f"\nResuming on 3 ranks, with the same global batch of {GLOBAL_BATCH}.", flush=True)
    job.write_text(json.dumps(settings | {"stop": None}))
    train(3, job)

    print("\nComparing the rows that the ranks received with the files.")
    delivered = {path.stem: np.load(path) for path in sorted(folder.glob("rank-*.npy"))}
    for name, array in delivered.items():
        print(f"  {name.replace('-', ' ')}: {len(array):,} rows")
    require_once_each(first_rows(windows, rows), delivered.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/run", description=__doc__)
    parser.add_argument(
        "files", nargs="*", type=Path, metavar="FILES", help="tokens, bare or with llm.c's header"
    )
    parser.add_argument(
        "--dtype",
        choices=["uint8", "uint16", "uint32", "int32", "int64"],
        help="of the tokens in bare FILES (default: uint16)",
    )
    parser.add_argument(
        "--length", type=int, default=128, metavar="N", help="tokens a row (default: %(default)s)"
    )
    args = parser.parse_intermixed_args()
    if args.length < 2:
        sys.exit(f"error: predicting the next token needs a --length of 2 or more: {args.length}")
    for file in args.files:
        if not (file.is_file() and os.access(file, os.R_OK)):
            sys.exit(f"error: {file} is not a readable file")

    with tempfile.TemporaryDirectory(prefix="shardpipe-run-") as name:
        folder = Path(name)
        if args.files:
            run([file.absolute() for file in args.files], args.dtype, args.length, folder)
        else:
            print("Taking the Python standard library's source as byte tokens.")
            run(write_library(folder), "uint8", args.length, folder)


if __name__ == "__main__":
    main()
