"""DataPipes programs. Run as a script beside torchdata 0.9, it prints what they give there."""

import inspect
import json
import sys
from pathlib import Path

NAMES = """
list_files open_files readlines parse_csv parse_csv_as_dict parse_json_files load_from_tar
load_from_zip decompress webdataset enumerate fork demux mux unzip groupby zip_with_iter
zip_with_map set_length pin_memory fullsync map filter flatmap map_batches batch unbatch header
cycle shuffle random_split sharding_filter in_memory_cache prefetch
""".split()  # noqa: SIM905


def read(row):
    return row[0], row[1].read().decode()


def outputs(wrap, table, folder):
    def files(mask, mode="t"):
        return wrap([str(folder)]).list_files(mask, recursive=True).open_files(mode)

    pairs = [("a", 1), ("b", 2), ("a", 3), ("c", 4)]
    keyed = wrap([("c", 30), ("x", 0), ("a", 10), ("b", 20)])
    left, right = wrap(range(4)).fork(2)
    programs = {
        "list": wrap([str(folder)]).list_files(["*.csv", "*.txt"]),
        "lines": files("*.txt").readlines(skip_lines=1),
        "raw lines": files("*.txt", "b").readlines(
            strip_newline=False, decode=True, return_path=False
        ),
        "csv": files("*.csv").parse_csv(skip_lines=1, return_path=True),
        "dicts": files("*.csv", "b").parse_csv_as_dict(),
        "json": files("*.json").parse_json_files(parse_int=str),
        "gzip": files("*.txt.gz", "b").decompress().readlines(decode=True),
        "zip": files("*.zip", "b").load_from_zip().map(read),
        "tar": files("*.tar.gz", "b").decompress().load_from_tar().map(read),
        "samples": files("*.tar.gz", "b").load_from_tar().map(read).webdataset(),
        "enumerate": wrap("abc").enumerate(5),
        "fork": left.zip(right.map(str)),
        "demux": wrap(range(9)).demux(2, lambda x: x % 3 if x % 3 < 2 else None, drop_none=True)[1],
        "mux": wrap(range(3)).mux(wrap(range(10, 15))),
        "streamed mux": wrap("abc").mux(wrap(range(2))),
        "unzip": wrap(pairs).unzip(2, columns_to_skip=[0])[0],
        "groupby": wrap(pairs).groupby(lambda p: p[0], keep_key=True, group_size=2),
        "by iter": wrap("abc").zip_with_iter(keyed, str, lambda p: p[0], keep_key=True),
        "by map": wrap(pairs).zip_with_map(
            table({"a": 7, "b": 8, "c": 9}), lambda p: p[0], lambda p, v: p[1] * v
        ),
        "map_batches": wrap(pairs).map_batches(sorted, 3, input_col=0),
        "flatmap": wrap(pairs).flatmap(lambda a, n: a * n, input_col=[0, 1]),
        "cycle": wrap(range(3)).cycle(3).header(7),
    }
    found = {name: list(pipe) for name, pipe in programs.items()}
    found["lengths"] = [len(programs["lines"].set_length(7).batch(2)), len(programs["mux"])]
    return json.loads(json.dumps(found, default=list))


def parameters(function, skip):
    return [p.name for p in list(inspect.signature(function).parameters.values())[skip:]]


if __name__ == "__main__":
    from torchdata.datapipes.iter import IterableWrapper, IterDataPipe
    from torchdata.datapipes.map import SequenceWrapper

    classes = {name: IterDataPipe.functions[name].args[0] for name in NAMES}
    made = {
        n: c.__new__ if n in ("fork", "demux", "unzip", "random_split") else c.__init__
        for n, c in classes.items()
    }
    report = {
        "outputs": outputs(IterableWrapper, SequenceWrapper, Path(sys.argv[1])),
        "parameters": {name: parameters(function, 2) for name, function in made.items()},
        "catalogue": [name for name in IterDataPipe.functions if name[0] != "_"],
    }
    print(json.dumps(report))
