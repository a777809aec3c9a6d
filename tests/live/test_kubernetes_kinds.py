"""Every kind of job through its whole life, on the real definitions and under the chart's rights."""

# ruff: noqa: F811

import re
import time
from typing import NamedTuple

import pytest

from gpuplan.controller.handover import hand_back
from gpuplan.integrations.kubernetes.manager import Kubernetes
from gpuplan.integrations.kubernetes.resources import JOBS, PODS
from gpuplan.integrations.kubernetes.workloads import every_kind
from gpuplan.model.errors import OutageError
from gpuplan.model.snapshot import Reason, StartJob, StopJob
from tests.live import kinds, operators
from tests.live.kinds import events_of, gpus_of, operate, plan, refused  # noqa: F401
from tests.live.kubernetes_rig import control_plane, until  # noqa: F401


class Example(NamedTuple):
    """A workload of one `kind`, whose id is `default/` and its `prefix` before its name."""

    kind: str
    submit: object
    prefix: str
    gpus: int
    operators: tuple = ()
    last_pods: str = ""  # A pattern for the pods whose success ends it.


EXAMPLES = {
    "Job": Example("Job", kinds.job, "", 16),
    "JobSet": Example("JobSet", kinds.jobset, "jobset/", 16, (operators.JobSetOperator,)),
    "PyTorchJob": Example("PyTorchJob", kinds.pytorch_job, "pytorchjob/", 10, (operators.PyTorchOperator,)),
    "TrainJob": Example(
        "TrainJob", kinds.train_job, "trainjob/", 16, (operators.TrainerOperator, operators.JobSetOperator)
    ),
    "MPIJob": Example("MPIJob", kinds.mpi_job, "mpijob/", 16, (operators.MpiOperator,), "launcher"),
    "RayJob": Example("RayJob", kinds.ray_job, "rayjob/", 16, (operators.RayOperator,), "^a-(?!ray-)"),
    "Pod": Example("Pod", kinds.gated_pod, "pod/", 8),
    "PodGroup": Example("Pod", kinds.pod_group, "podgroup/", 16),
    "Kueue": Example("Kueue", kinds.kueue_job, "", 16, (operators.Kueue,)),
}


def test_every_kind_has_an_example():
    assert {example.kind for example in EXAMPLES.values()} == set(every_kind())


def everything(cluster):
    """What a user has asked for, of every object. Their operators write the rest."""
    objects = (
        obj
        for each in (*operators.CUSTOM, JOBS, PODS)
        for obj in cluster.call("GET", each.path("default"))["items"]
    )
    return [
        (o["metadata"].get("annotations"), o["spec"], o.get("status", {}).get("admissionChecks"))
        for o in objects
    ]


def settled(read):
    def is_steady():
        before = read()
        time.sleep(0.7)
        return read() == before

    until(is_steady)
    return read()


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_a_job_is_planned_started_stopped_resumed_recorded_and_handed_back(
    control_plane, operate, plan, example
):
    cluster, job_id = control_plane, f"default/{example.prefix}a"
    operate(*example.operators)
    example.submit(cluster, "a")

    def runs(name="a"):
        return sum(gpus_of(cluster, name).values()) == example.gpus

    def stop(name):
        manager = Kubernetes(planner.loop.settings)
        assert (
            manager.apply([StopJob(f"default/{example.prefix}{name}", Reason("heuristic", "A launch."))])
            == []
        )
        manager.wait(0, 0.2)
        manager.close()
        until(lambda: not cluster.pods(name))
        if example.kind == "Pod":  # Nothing else makes a pod again.
            until(
                lambda: (
                    not any(
                        name == pod["metadata"]["labels"]["app"]
                        for pod in cluster.call("GET", PODS.path())["items"]
                    )
                )
            )
            time.sleep(1)
            example.submit(cluster, name)

    # In shadow, it is one job, and nothing is changed.
    before = settled(lambda: everything(cluster))
    planner = plan(example.kind, queues=[{"name": "batch"}])
    planner.run_until(lambda: planner.started_on(job_id))
    planner.run_for(0.5)
    assert [job.id for job in planner.last.problem.jobs] == [job_id]
    assert (everything(cluster), events_of(cluster, "a")) == (before, {})

    # It starts on the planned nodes. Leaving one out shows that the scheduler did not choose.
    nodes = [{"name": "gpu", "names": ["n1", "n3"], "gpus": 8}]
    planner = plan(example.kind, nodes=nodes)
    planner.run_until(runs)
    [planned] = planner.started_on(job_id)
    assert gpus_of(cluster, "a").keys() == planned.keys()
    assert all(gpus <= planned[node] for node, gpus in gpus_of(cluster, "a").items())
    planner.run_until(lambda: "Started" in events_of(cluster, "a"))
    planner.run_for(0.5)

    stop("a")
    assert events_of(cluster, "a")["Stopped"] == "Stopped by gpuplan. A launch."
    planner.run_until(runs)
    assert len(planner.started_on(job_id)) == 2
    assert gpus_of(cluster, "a").keys() == planner.started_on(job_id)[1].keys()

    def finish():
        for pod in cluster.pods("a"):
            if operators.phase(pod) == "Running" and re.search(example.last_pods, pod["metadata"]["name"]):
                cluster.set_status(pod, phase="Succeeded")
        return len(planner.history()) >= 2

    planner.run_for(0.5)
    planner.run_until(finish)
    planner.run_for(1)
    assert planner.history() == [[job_id, example.gpus, "preempted"], [job_id, example.gpus, "completed"]]

    # One that was started and stopped runs once it is handed back, with no planner to lift any gate.
    example.submit(cluster, "b")
    planner.run_until(lambda: runs("b"))
    planner.run_for(0.5)
    stop("b")
    planner.loop.close()
    released = hand_back(planner.loop.settings, "operator")
    assert (released.done, released.failed) == ([f"Job default/{example.prefix}b is released."], [])
    until(lambda: runs("b"))


def test_a_stage_may_begin_before_its_operator_says_that_the_last_one_has_ended(control_plane, operate, plan):
    [operator] = operate(operators.JobSetOperator)
    operator.report = lambda *_, **status: None
    kinds.jobset(control_plane, "a")
    planner = plan("JobSet")
    planner.run_until(lambda: len(planner.actions) > 1 or sum(gpus_of(control_plane, "a").values()) == 16)
    assert [type(action) for action in planner.actions] == [StartJob]


def test_the_stand_ins_refuse_what_the_real_operators_refuse(control_plane, operate):
    cluster = control_plane
    operate(operators.JobSetOperator, operators.TrainerOperator)
    for submit in (kinds.jobset, kinds.train_job, kinds.ray_job, kinds.job):
        submit(cluster, submit.__name__.replace("_", ""))

    def patch(resource, name, spec):
        cluster.call("PATCH", resource.path("default", name), {"spec": spec})

    jobs = cluster.call("GET", operators.JOBSETS.path("default", "jobset"))["spec"]["replicatedJobs"]
    jobs[0]["template"]["spec"]["template"]["spec"]["affinity"] = {"podAffinity": {}}
    patch(operators.TRAIN_JOBS, "trainjob", {"suspend": False})
    patch(JOBS, "job", {"suspend": False})
    until(lambda: cluster.job("job")["status"].get("active"))
    for resource, name, spec, why in (
        (operators.JOBSETS, "jobset", {"replicatedJobs": jobs}, "replicatedJobs is immutable"),
        (operators.TRAIN_JOBS, "trainjob", {"runtimePatches": [{"manager": "a/b"}]}, "only change while"),
        (operators.RAY_JOBS, "rayjob", {"shutdownAfterJobFinishes": False}, "not allowed to be suspended"),
    ):
        with pytest.raises(OutageError, match=why):
            patch(resource, name, spec)
