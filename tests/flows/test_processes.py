import signal
import subprocess
import sys

import psutil
import pytest

from gpuplan.domain.errors import GpuplanError
from gpuplan.flows.processes import running, watch
from tests.flows.harness import alive, eventually

# `timeit` stands in for a server: a module that can be told to start a process of its own, and to stay.
SERVER = ["timeit", "-n1", "import subprocess; subprocess.run(['sleep', '600'])"]
PARENT = f"""
import pathlib
from gpuplan.flows.processes import interrupt_on_termination, running, watch
interrupt_on_termination()
with running("server", {SERVER}, pathlib.Path("server.log").absolute()) as child:
    watch([child])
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


def test_a_child_that_fails_is_named_with_its_log(tmp_path):
    log = tmp_path / "server.log"
    with (
        pytest.raises(GpuplanError, match=r"The server stopped with exit code 1.*server\.log"),
        running("server", ["timeit", "1 / 0"], log) as child,
    ):
        watch([child])
    assert "ZeroDivisionError" in log.read_text()
