"""Ending a child process, and all that it started, when its parent dies, even by `kill -9`.

`python -m gpuplan.controller.supervision.parent_watch MODULE ARGUMENTS` runs a module in that way. Its
standard input must be a pipe from the parent.
"""

import os
import runpy
import signal
import sys
import time
from multiprocessing.connection import Connection, wait
from threading import Thread

from gpuplan.environment import tune_garbage_collector

# How long a process is given between SIGTERM and SIGKILL.
STOP_SECONDS = 10


def stop_with_parent(pipe: Connection | int) -> None:
    """Stop this process, and the group that it leads if any, once the parent's end of `pipe` closes.

    The parent must never write to the pipe. The system closes its end, however the parent dies.
    """

    def watch() -> None:
        wait([pipe])
        target = -os.getpid() if os.getpgrp() == os.getpid() else os.getpid()
        os.kill(target, signal.SIGTERM)
        time.sleep(STOP_SECONDS)
        os.kill(target, signal.SIGKILL)

    Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    tune_garbage_collector()
    stop_with_parent(sys.stdin.fileno())
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
