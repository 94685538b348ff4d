"""A pipe's running totals, for a logger."""

from dataclasses import dataclass


@dataclass
class Stats:
    waited_seconds: float = 0
    longest_wait_seconds: float = 0  # since it was last asked for
    bytes_read: int = 0

    def add_wait(self, seconds: float) -> None:
        self.waited_seconds += seconds
        self.longest_wait_seconds = max(self.longest_wait_seconds, seconds)

    def add_read(self, nbytes: int) -> None:
        self.bytes_read += nbytes
