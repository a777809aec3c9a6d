"""A real Slurm with accounting: n1 and n2 have 8 a100s each, n3 and n4 have 8 h100s.

The partition `planned` holds its jobs, by the shipped plugin; `gpu` does not. Both have every node.
Import both fixtures: `slurm_rig` lasts for the module, and `slurm` is that rig, emptied after each test.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

SCRIPTS = Path(__file__).parent / "rigs" / "slurm"


def until(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.2)
    return found


def ticks_until(loop, condition, seconds=40):
    """Poll as the event loop does, and give its actions."""
    actions = []

    def poll():
        committed = loop.tick()
        actions.extend(committed.actions if committed else ())
        return condition()

    until(poll, seconds)
    return actions


class SlurmRig:
    def __init__(self, folder):
        self.folder = folder

    def prefix(self, user="planner"):
        return ["env", f"RUN={self.folder}", f"AS={user}", str(SCRIPTS / "in.sh")]

    def run(self, *command, user="", check=True):
        """As root, unless `user` is alice (account vision), bob (nlp) or planner (an Operator)."""
        done = subprocess.run([*self.prefix(user), *command], capture_output=True, timeout=60)
        assert not (check and done.returncode), done.stderr
        return done.stdout.decode(errors="replace")

    def config(self, folder, apply=True, grace=60, control="hold", **more):
        """Writes a configuration for this cluster, and returns its path. `more` replaces top-level keys.

        The queue is `planned` if it is held, and `gpu` if it is steered by priority.
        """
        kinds = {"a100": ["n1", "n2"], "h100": ["n3", "n4"]}
        document = {
            "nodes": [
                {"name": kind, "names": names, "gpus": 8, "pool": kind} for kind, names in kinds.items()
            ],
            "pools": [{"name": kind, "gpu_type": kind, "manager": "slurm"} for kind in kinds],
            "queues": [
                {"name": {"hold": "planned", "priority": "gpu"}[control], "apply": apply, "control": control}
            ],
            "slurm": {"prefix": self.prefix(), "start_grace_seconds": grace},
        }
        path = folder / "gpuplan.yaml"
        path.write_text(yaml.safe_dump(document | more))
        return path

    def submit(self, *options, gpus=1, seconds=600, partition="planned", user="alice", **description):
        """`gpus` is for each node: a count, or like "a100:4". Other keywords go into the comment."""
        options = [f"--partition={partition}", "--time=60", *options]
        options = [f"--gres=gpu:{gpus}", *options] if gpus else options
        options = [f"--comment={json.dumps(description)}", *options] if description else options
        return self.run("sbatch", "--parsable", *options, f"--wrap=sleep {seconds}", user=user).strip()

    def cancel(self, *ids):
        self.run("scancel", *ids)
        until(lambda: not self.run("squeue", "-h", f"--jobs={','.join(ids)}", check=False))

    def field(self, code):
        """One of squeue's format codes, for each job that the controller remembers."""
        lines = self.run("squeue", "-h", "--array", "--states=all", f"--format=%i {code}").splitlines()
        return dict(line.partition(" ")[::2] for line in lines)

    def states(self):
        """Such as RUNNING, PENDING or COMPLETED, and HELD for a pending job with no priority."""
        found = self.field("%T %Q")
        return {job: "HELD" if said == "PENDING 0" else said.split()[0] for job, said in found.items()}

    def wait_for(self, state, *ids):
        until(lambda: {self.states().get(job) for job in ids} == {state})

    def nodes(self, job):
        return self.run("scontrol", "show", "hostnames", self.field("%N")[job]).split()

    def start_counts(self):
        """How often each job has been started, by the accounting, which lags by a moment."""
        rows = self.run("sacct", "-aXDnP", "--starttime=now-1day", "--format=JobID,NodeList").splitlines()
        return Counter(row.partition("|")[0] for row in rows if "None assigned" not in row)

    def node_down(self, node):
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")

    def node_up(self, node):
        self.run("scontrol", "update", f"NodeName={node}", "State=RESUME")
        until(lambda: self.run("sinfo", "-h", "-n", node, "-o", "%t").strip() in ("idle", "mix", "alloc"))

    def stop_controller(self):
        self._stop("slurmctld")

    def start_controller(self):
        self.run("slurmctld")
        until(lambda: "UP" in self.run("scontrol", "ping", check=False))
        until(lambda: "unk" not in self.run("sinfo", "-h", "-o", "%t"))

    def stop_accounting(self):
        self._stop("slurmdbd")

    def start_accounting(self):
        self.run("env", "LD_LIBRARY_PATH=/opt/libmariadb", "slurmdbd")
        until(lambda: self.run("sacctmgr", "-n", "list", "cluster", check=False))

    def shown(self, job):
        """The job's ReqNodeList and comment, as `scontrol show job` has them."""
        text = self.run("scontrol", "show", "job", job)
        nodes, comment = (
            re.search(rf"(?m) {key}", text) for key in (r"ReqNodeList=(\S*)", "Comment=(.*?) ?$")
        )
        return nodes[1].replace("(null)", ""), comment[1] if comment else ""

    def requests(self):
        """How many requests slurmctld has had from gpuplan's user."""
        found = re.search(r"(?m)^\s*planner .* count:(\d+)", self.run("sdiag"))
        return int(found[1]) if found else 0

    @contextmanager
    def configured(self, *edits):
        """With each pair's old text in slurm.conf replaced by its new."""
        path = self.folder / "etc" / "slurm.conf"
        text = usual = path.read_text()
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        try:
            self._restart_with(path, text)
            yield
        finally:
            self.reset()
            self._restart_with(path, usual)

    @contextmanager
    def limited(self, entity, *limits):
        """With limits such as "MaxJobs=2" on an entity such as "qos normal"."""
        try:
            self.run("sacctmgr", "-i", "modify", *entity.split(), "set", *limits)
            yield
        finally:
            lifted = (re.sub(r"=\d+\w?(?=,|$)", "=-1", limit) for limit in limits)
            self.run("sacctmgr", "-i", "modify", *entity.split(), "set", *lifted)

    @contextmanager
    def with_plugin(self, script):
        """Slurm loads a script again once its time, in whole seconds, has advanced."""
        path = self.folder / "etc" / "job_submit.lua"
        usual = path.read_text()

        def put(text):
            later = max(path.stat().st_mtime, time.time()) + 1
            path.write_text(text)
            os.utime(path, (later, later))

        try:
            put(script)
            yield
        finally:
            put(usual)

    def reset(self):
        self.run("scancel", "--partition=planned")
        self.run("scancel", "--partition=gpu")
        until(lambda: not self.run("squeue", "-h"))
        for word in self.run("scontrol", "show", "reservation").split():
            if word.startswith("ReservationName="):
                self.run("scontrol", "delete", word)
        for node in set(self.run("sinfo", "-hN", "--states=down,drain", "-o", "%N").split()):
            self.node_up(node)

    def _restart_with(self, path, text):
        self.stop_controller()
        path.write_text(text)
        self.start_controller()

    def _stop(self, daemon):
        """The id is of the rig's own namespace."""
        process = (self.folder / f"{daemon}.pid").read_text().strip()
        self.run("bash", "-c", 'kill "$0"; while [ -e "/proc/$0/exe" ]; do sleep 0.1; done', process)


@contextmanager
def started_rig(default_intervals=False, mig=False):
    """SLURM_ROOT in the environment names a debootstrap folder with another version of Slurm."""
    # The test users cannot enter pytest's own temporary folder.
    parent = Path(tempfile.mkdtemp(prefix="slurm-"))
    parent.chmod(0o755)
    environment = os.environ | {"RUN": str(parent / "run"), "ROOT": os.environ.get("SLURM_ROOT", "/")}
    environment |= {"SCHED": ""} if default_intervals else {}
    environment |= {"MIG": "1"} if mig else {}
    try:
        subprocess.run([SCRIPTS / "start.sh"], env=environment, check=True, stdout=subprocess.DEVNULL)
        yield SlurmRig(parent / "run")
    finally:
        subprocess.run([SCRIPTS / "stop.sh"], env=environment, check=True)
        shutil.rmtree(parent, ignore_errors=True)


@pytest.fixture(scope="module")
def slurm_rig():
    with started_rig() as rig:
        yield rig


@pytest.fixture
def slurm(slurm_rig):
    yield slurm_rig
    slurm_rig.reset()
