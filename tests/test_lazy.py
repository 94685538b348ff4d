import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import shardpipe as sp
from shardpipe.lazy import cached_property


def test_a_value_is_kept_and_holds_no_lock_while_it_is_made():
    both = threading.Barrier(2, timeout=20)

    class Thing:
        @cached_property
        def value(self):
            both.wait()
            return object()

    thing = Thing()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: thing.value, range(2))
    assert first is second is thing.value


def test_no_module_takes_the_one_with_the_lock():
    for path in Path(sp.__file__).parent.rglob("*.py"):
        imports = [line for line in path.read_text().splitlines() if "from functools" in line]
        assert "cached_property" not in "".join(imports), path
