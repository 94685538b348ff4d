"""How many rows to make at a time. It goes by bytes, never by time, so runs repeat exactly."""

_BYTES = 2**21  # a slice and its source stay in a core's cache


class Pace:
    """Starts at one row, whose size is unknown, and grows `growth`-fold up to `most`."""

    def __init__(self, most: int, growth: int = 2) -> None:
        self.size, self._most, self._growth = 1, max(most, 1), growth

    def record(self, rows: int, nbytes: int) -> None:
        fitting = rows * _BYTES // max(nbytes, 1)
        self.size = max(min(self.size * self._growth, self._most, fitting), 1)
