import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import shardpipe as sp
from shardpipe.core.lazy import cached_property


class Thing:
    def __init__(self, make):
        self.make = make

    @cached_property
    def value(self):
        return self.make()


def test_threads_make_a_value_once():
    made = []
    thing = Thing(lambda: made.append(time.sleep(0.05)) or made)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: thing.value, range(4))) == [[None]] * 4


def test_a_process_forked_while_a_value_is_being_made_goes_on():
    begun, done = threading.Event(), threading.Event()
    thing = Thing(lambda: begun.is_set() or begun.set() or done.wait())  # only the first waits
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: thing.value)
        begun.wait()
        child = multiprocessing.get_context("fork").Process(target=lambda: thing.value)
        child.start()
        done.set()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_no_module_takes_the_one_from_functools():
    for path in Path(sp.__file__).parent.rglob("*.py"):
        imports = [line for line in path.read_text().splitlines() if "from functools" in line]
        assert "cached_property" not in "".join(imports), path
