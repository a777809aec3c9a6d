"""A synthetic example of each kind of workload, and a control plane on which their stand-in operators run."""

import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from itertools import count

import pytest

from gpuplan.controller import loop as loop_module
from gpuplan.controller.loop import EventLoop
from gpuplan.installation import open_installation
from gpuplan.integrations.kubernetes.resources import EVENTS, JOBS, PODS
from gpuplan.model.errors import OutageError
from gpuplan.model.snapshot import StartJob
from gpuplan.training.champions import Models
from tests.live import crds, operators
from tests.live.kubernetes_rig import pod_spec, until
from tests.live.webhooks import validating

QUEUED = {"labels": {"gpuplan/queue": "batch"}, "annotations": {"gpuplan/job": '{"checkpointable": true}'}}


def template(name, gpus, **more):
    return {"metadata": {"labels": {"app": name}}, "spec": pod_spec(gpus, restartPolicy="Never", **more)}


def job_template(name, gpus, pods=1):
    return {"spec": {"parallelism": pods, "completions": pods, "template": template(name, gpus)}}


def create(cluster, resource, name, spec, metadata=QUEUED):
    about = {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata | {"name": name}}
    cluster.call("POST", resource.path("default"), about | {"spec": spec})


def job(cluster, name):
    create(cluster, JOBS, name, job_template(name, 8, 2)["spec"] | {"suspend": True})


def jobset(cluster, name):
    """A stage of one small pod, and when that has finished, two whole nodes."""
    after = [{"name": "prepare", "status": "Complete"}]
    jobs = [
        {"name": "prepare", "template": job_template(f"{name}-first", 2)},
        {"name": "train", "replicas": 2, "template": job_template(name, 8), "dependsOn": after},
    ]
    create(cluster, operators.JOBSETS, name, {"suspend": True, "replicatedJobs": jobs})


def pytorch_job(cluster, name, suspend=True, metadata=QUEUED):
    """Pods of different sizes."""
    specs = {
        "Master": {"replicas": 1, "template": template(name, 2)},
        "Worker": {"replicas": 2, "template": template(name, 4)},
    }
    spec = {"runPolicy": {"suspend": suspend}, "pytorchReplicaSpecs": specs}
    create(cluster, operators.PYTORCH_JOBS, name, spec, metadata)


def mpi_job(cluster, name):
    """A launcher without GPUs, which comes once the workers run."""
    specs = {
        "Launcher": {"replicas": 1, "template": template(name, 0)},
        "Worker": {"replicas": 2, "template": template(name, 8)},
    }
    spec = {
        "runPolicy": {"suspend": True},
        "launcherCreationPolicy": "WaitForWorkersReady",
        "mpiReplicaSpecs": specs,
    }
    create(cluster, operators.MPI_JOBS, name, spec)


def train_job(cluster, name):
    """The runtime has an initializer without GPUs, and the job itself says how large its nodes are."""
    node = job_template(name, 0) | {
        "metadata": {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}
    }
    node["spec"]["template"]["spec"]["containers"][0]["name"] = "node"
    jobs = [
        {"name": "dataset", "template": job_template(f"{name}-first", 0)},
        {"name": "node", "template": node, "dependsOn": [{"name": "dataset", "status": "Complete"}]},
    ]
    create(cluster, operators.RUNTIMES, name, {"template": {"spec": {"replicatedJobs": jobs}}}, {})
    trainer = {"numNodes": 2, "resourcesPerNode": {"limits": {"nvidia.com/gpu": 8}}}
    spec = {"suspend": True, "runtimeRef": {"name": name, "kind": "TrainingRuntime"}, "trainer": trainer}
    create(cluster, operators.TRAIN_JOBS, name, spec)


def ray_job(cluster, name, **more):
    """A head without GPUs, two groups of workers, and a submitter that comes last."""
    groups = [
        {
            "groupName": group,
            "replicas": count,
            "minReplicas": count,
            "maxReplicas": count,
            "template": template(name, gpus),
        }
        for group, count, gpus in (("large", 1, 8), ("small", 2, 4))
    ]
    spec = {
        "suspend": True,
        "shutdownAfterJobFinishes": True,
        "submitterPodTemplate": template(name, 0),
        "rayClusterSpec": {"headGroupSpec": {"template": template(name, 0)}, "workerGroupSpecs": groups},
    }
    create(cluster, operators.RAY_JOBS, name, spec | more)


def gated_pod(cluster, name, gpus=8, group=None, size=2):
    pod = template(group or name, gpus, schedulingGates=[{"name": "gpuplan/placement"}])
    metadata = {
        "labels": QUEUED["labels"]
        | pod["metadata"]["labels"]
        | ({"gpuplan/pod-group": group} if group else {}),
        "annotations": QUEUED["annotations"] | {"gpuplan/pod-group-size": str(size)},
    }
    create(cluster, PODS, name, pod["spec"], metadata)


def pod_group(cluster, name):
    for number in range(2):
        gated_pod(cluster, f"{name}-{number}", group=name)


def kueue_job(cluster, name, gpus=8, pods=2):
    metadata = QUEUED | {"labels": {"kueue.x-k8s.io/queue-name": "local"}}
    create(cluster, JOBS, name, job_template(name, gpus, pods)["spec"] | {"suspend": True}, metadata)


def gpus_of(cluster, name):
    """Where its pods with GPUs run. The first stage of a workload is played to its end."""
    for pod in cluster.pods(f"{name}-first"):
        if operators.phase(pod) == "Running":
            cluster.set_status(pod, phase="Succeeded")
    return dict(+Counter(cluster.gpus_of(name)))


def events_of(cluster, name):
    events = cluster.call("GET", EVENTS.path("default"))["items"]
    own = (e for e in events if e["source"].get("component") == "gpuplan")
    return {e["reason"]: e["message"] for e in own if e["involvedObject"]["name"] in (name, f"{name}-0")}


class Planner:
    """The event loop as it really runs, with watches."""

    def __init__(self, config):
        self.config, self.loop, self.actions, self.last = config, EventLoop(config), [], None

    def tick(self):
        if committed := self.loop.tick():
            self.actions, self.last = [*self.actions, *committed.actions], committed
        self.loop.wait()

    def run_until(self, condition):
        return until(lambda: (self.tick(), condition())[1], 60)

    def run_for(self, seconds):
        """It also polls a few times, however slow the machine is."""
        end, polls = time.monotonic() + seconds, count(1)
        self.run_until(lambda: next(polls) > 2 and time.monotonic() > end)

    def history(self):
        with open_installation(self.loop.settings, read_only=True) as installation:
            return installation.history.jobs()[["id", "gpus", "outcome"]].values.tolist()

    def started_on(self, job_id):
        return [a.nodes for a in self.actions if isinstance(a, StartJob) and a.job_id == job_id]


@pytest.fixture(scope="module")
def refused(control_plane, reference_data):
    projects = "jobset", "training-operator", "mpi-operator", "trainer", "kuberay", "kueue"
    crds.install(control_plane, reference_data, *projects)
    with validating(control_plane) as refused:
        yield refused


@pytest.fixture
def operate(control_plane, refused):
    """Starts stand-in operators on an empty cluster. In the end, none may have refused gpuplan anything."""
    over, threads = threading.Event(), []
    for path in (
        *(each.path("default") for each in (*operators.CUSTOM, EVENTS)),
        operators.CHECKS.path(),
        operators.FLAVORS.path(),
    ):
        control_plane.call("DELETE", path)
    control_plane.reset()
    refused.clear()

    def run(running):
        while not over.wait(0.1):
            with suppress(OutageError):
                for operator in running:
                    operator.run_once()

    def start(*kinds):
        if operators.Kueue in kinds:
            create_for_all(control_plane, operators.CHECKS, "batch", {"controllerName": "gpuplan/planner"})
            create_for_all(control_plane, operators.FLAVORS, "gpus", {})
        running = [kind(control_plane) for kind in kinds]
        threads.append(threading.Thread(target=run, args=[running]))
        threads[-1].start()
        return running

    yield start
    over.set()
    for thread in threads:
        thread.join()
    assert [fault for user, fault in refused if "gpuplan" in user] == []


def create_for_all(cluster, resource, name, spec):
    about = {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": {"name": name}}
    cluster.call("POST", resource.path(), about | {"spec": spec})


@pytest.fixture
def plan(control_plane, tmp_path, monkeypatch):
    """Makes a planner for these kinds. It takes the place of the last one."""
    monkeypatch.setattr(loop_module, "load_models", lambda _: Models())
    with ExitStack() as loops:

        def planner(*kinds, **settings):
            loops.close()
            settings = {"kubernetes": {"kinds": list(kinds)}, "schedule": {"poll_seconds": 0.2}} | settings
            made = Planner(control_plane.configure(tmp_path, **settings))
            loops.enter_context(closing(made.loop))
            return made

        yield planner
