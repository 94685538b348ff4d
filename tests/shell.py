"""Running the `shardpipe` command. Importing torch is slow, so most commands run in a fork."""

import json
import multiprocessing
import os
import pty
import shlex
import sys
import sysconfig
import termios
import tty
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import torch

from shardpipe.tools.cli.main import main

COMMAND = Path(sysconfig.get_path("scripts"), "shardpipe")


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def values(self):
        return [json.loads(line) for line in self.out.splitlines()]


def run(arguments, terminal=None):
    """`terminal` is the descriptor, 1 or 2, that is to be one."""
    screen, device = pty.openpty()
    tty.setraw(device)
    termios.tcsetwinsize(device, (24, 100))
    with TemporaryFile("w+") as out, TemporaryFile("w+") as err:

        def child():
            torch.set_num_threads(1)  # OpenMP crashes after a fork, if an earlier test has used it
            for number, file in (1, out), (2, err):
                os.dup2(device if number == terminal else file.fileno(), number)
            sys.stdout, sys.stderr = os.fdopen(1, "w"), os.fdopen(2, "w")
            main(shlex.split(arguments), "shardpipe")

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        os.close(device)
        shown = b""
        with suppress(OSError):  # Linux's way to say that the other end has closed
            while data := os.read(screen, 2**16):
                shown += data
        os.close(screen)
        process.join()
        out.seek(0)
        err.seek(0)
        texts = {1: out.read(), 2: err.read(), terminal: shown.decode()}
    return Done(process.exitcode, texts[1], texts[2])
