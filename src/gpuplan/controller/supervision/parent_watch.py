"""Running a module as a child that ends when its parent dies, even by `kill -9`."""

import gc
import os
import runpy
import signal
import sys
import threading
import time

from gpuplan.environment import GC_THRESHOLD

STOP_SECONDS = 10


def _stop_with_parent() -> None:
    # The parent writes nothing, so this returns only when its end of the pipe closes.
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGTERM)
    time.sleep(STOP_SECONDS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    gc.set_threshold(GC_THRESHOLD)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
