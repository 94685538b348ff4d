"""The command line: run the named workloads, print the report, and fail on a missed target."""

import argparse
import importlib
import os
import pkgutil
import sys
import tempfile
from pathlib import Path

from bench import against, report, workloads


def main() -> int:
    known = [module.name for module in pkgutil.iter_modules(workloads.__path__)]
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark", description="Time shardpipe beside its peers."
    )
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(known)}")
    parser.add_argument(
        "--against", metavar="COMMIT", help="time this checkout against a commit, with no peers"
    )
    arguments = parser.parse_args()
    if arguments.against:
        known = against.WORKLOADS
    names = list(dict.fromkeys(arguments.names or known))
    if unknown := [name for name in names if name not in known]:
        parser.error(f"no workload {unknown[0]!r}; choose from {', '.join(known)}")

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # before a peer imports a cloud client
    if arguments.against:
        print(against.compare(arguments.against, names), report.machine(), sep="\n\n")
        return 0
    results = {}
    for name in names:
        print(f"Running {name}", file=sys.stderr, flush=True)
        workload = importlib.import_module(f"{workloads.__name__}.{name}")
        with tempfile.TemporaryDirectory(prefix="shardpipe-bench-") as folder:
            os.environ["SHARDPIPE_CACHE"] = os.path.join(folder, ".cache")
            results[name] = workload.run(Path(folder))
    print(report.table(results), report.machine(), sep="\n\n")
    return int(any(result.met is False for rows in results.values() for result in rows))


if __name__ == "__main__":
    sys.exit(main())
