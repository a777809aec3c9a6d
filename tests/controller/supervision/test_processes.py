import signal
import subprocess
import sys

import psutil
import pytest

from gpuplan.controller.supervision import processes
from gpuplan.controller.supervision.processes import running
from tests.harness import alive, eventually

# `timeit` stands in for a server: a module that can be told to start a process of its own, and to stay.
SERVER = ["timeit", "-n1", "import subprocess; subprocess.run(['sleep', '600'])"]
PARENT = f"""
import pathlib, time
from gpuplan.controller.supervision.processes import interrupt_on_termination, running
interrupt_on_termination()
with running("server", {SERVER}, pathlib.Path("server.log").absolute()):
    time.sleep(600)
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_no_descendant_outlives_the_parent(tmp_path, how):
    with subprocess.Popen([sys.executable, "-c", PARENT], cwd=tmp_path) as parent:
        descendants = psutil.Process(parent.pid).children
        try:
            eventually(lambda: len(descendants(recursive=True)) == 2)
            family = descendants(recursive=True)
        finally:
            parent.send_signal(how)
    eventually(lambda: not alive(family))


def test_a_child_that_fails_is_named_and_restarted_after_a_growing_pause(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(processes, "FIRST_PAUSE_SECONDS", 0.01)
    log, starts = tmp_path / "server.log", []

    def start(_):
        starts.append(["timeit", "1 / 0"] if len(starts) < 2 else SERVER)
        return running("server", starts[-1], log)

    with processes.supervised("server", start):
        eventually(lambda: len(starts) == 3)
    assert capsys.readouterr().err.splitlines() == [
        f"warning: Starting the server again in {pause} s. "
        f"The server stopped with exit code 1. Its log is {log}"
        for pause in (0.01, 0.02)
    ]
    assert "ZeroDivisionError" in log.with_suffix(".previous").read_text()


def test_a_full_log_is_set_aside_while_the_child_writes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "MOST_LOG_BYTES", 100)
    log = tmp_path / "server.log"
    chatty = "import os\nos.write(1, b'x' * 101)\nwhile os.fstat(1).st_size: pass\n"
    chatty += "os.write(1, b'more'); os._exit(0)"
    with running("server", ["timeit", "-n1", chatty], log) as child:
        while child.process.poll() is None:
            child.trim_log()
    assert (log.read_text(), log.with_suffix(".previous").read_text()) == ("more", "x" * 101)
