"""A reader that another package might ship: FASTA files, with a row for each sequence."""

import re
from itertools import accumulate, pairwise
from pathlib import Path


class Fasta:
    def __init__(self, paths):
        self.paths, self.records, self.counts = paths, [], []
        for path in paths:
            data = Path(path).read_bytes()
            starts = [match.start() for match in re.finditer(rb"^>", data, re.MULTILINE)]
            self.records += [(path, *span) for span in pairwise([*starts, len(data)])]
            self.counts.append(len(starts))

    def __len__(self):
        return len(self.records)

    def files(self):
        return self.paths

    def file_offsets(self):
        return [0, *accumulate(self.counts)]

    def read(self, rows):
        columns = {"name": [], "sequence": []}
        for row in rows:
            path, start, stop = self.records[row]
            with open(path, "rb") as file:
                file.seek(start)
                name, *lines = file.read(stop - start).decode().splitlines()
            columns["name"].append(name[1:])
            columns["sequence"].append("".join(lines))
        return columns
