"""`python -m gpuplan.controller.supervision.log_writer LOG BYTES` copies its input to a rotating log.

Each child's output goes through one. It is a process of its own, so that it goes on reading when the child
crashes, and when the parent is suspended or killed. It ends once nothing is left that could write to it.
"""

import os
import signal
import sys
from contextlib import suppress
from logging import makeLogRecord
from logging.handlers import RotatingFileHandler
from pathlib import Path


def write_log(log: Path, most_bytes: int) -> None:
    """Copy standard input to `log`, and drop what a full disk refuses.

    The log is renamed to `NAME.previous` at the start, and whenever it is full.
    """
    # Latin-1 passes every byte through unchanged.
    handler = RotatingFileHandler(log, maxBytes=most_bytes, backupCount=1, encoding="latin-1", delay=True)
    handler.namer, handler.terminator = lambda _: str(log.with_suffix(".previous")), ""
    with suppress(OSError):
        if log.exists():
            handler.doRollover()
        log.touch()
    while output := os.read(sys.stdin.fileno(), 65_536):
        handler.emit(makeLogRecord({"msg": output.decode("latin-1")}))


if __name__ == "__main__":
    # A service manager signals every process at once, and the child's last lines are still to come.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    write_log(Path(sys.argv[1]), int(sys.argv[2]))
