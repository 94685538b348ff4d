"""How many rows to make at a time. It goes by bytes, never by time, so runs repeat exactly."""

_BYTES = 2**21  # a slice and its source stay in a core's cache
_BURST_BYTES = 2**18
BURST_ROWS = 128


class SliceSizer:
    """Starts at one row, whose size is unknown, and never passes `most`.

    A user's code may be slow, and a rank that runs a long burst of it stalls all the others. So
    for that a slice doubles up to `burst` rows. It grows further only while the rows are tiny,
    and stays a small part of what has been made. A `multiple` that a stage asks for overrides
    these limits: no size is below it.
    """

    def __init__(
        self, most: int, burst: int | None = BURST_ROWS, nbytes: int = 0, multiple: int = 1
    ) -> None:
        self._bytes, self.multiple = nbytes or _BYTES, multiple
        self.size, self._most, self._burst, self._made = multiple, most, burst, 0
        self.measured, self.nbytes = False, 0  # the latter is about that of the next slice

    def record(self, rows: int, nbytes: int) -> None:
        nbytes = max(nbytes, 1)
        size = min(self._most, rows * self._bytes // nbytes)
        if self._burst is not None:
            self._made += rows
            tiny = min(rows * _BURST_BYTES // nbytes, self._made // 16)
            size = min(size, 2 * self.size, max(self._burst, tiny))
        self.size, self.measured = max(size // self.multiple, 1) * self.multiple, True
        self.nbytes = nbytes * self.size // rows
