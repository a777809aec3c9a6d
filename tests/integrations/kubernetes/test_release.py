from gpuplan.cli import control
from gpuplan.integrations.kubernetes.manager import Kubernetes
from gpuplan.integrations.kubernetes.release import release
from tests.installations import config_of, small_cluster
from tests.integrations.kubernetes.test_snapshot import NOW, workloads_of


def job(name, labels, suspend=True):
    about = {"namespace": "lab", "name": name, "uid": name, "creationTimestamp": "2026-12-25T04:00:00Z"}
    pod = {"spec": {"containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]}}
    return {"metadata": about | {"labels": labels}, "spec": {"suspend": suspend, "template": pod}}


def test_a_release_names_a_job_that_waits_in_a_misspelt_queue(tmp_path, monkeypatch, capsys):
    jobs = [
        job("misspelt", {"gpuplan/queue": "btach"}),
        job("running", {"gpuplan/queue": "btach"}, suspend=False),
        job("kueues", {"gpuplan/queue": "btach", "kueue.x-k8s.io/queue-name": "lab"}),
        job("shadowed", {"gpuplan/queue": "batch"}),
        job("parked", {}),
    ]
    # It is given no API, since none of these jobs may be changed.
    released = release(None, lambda: workloads_of({"jobs": jobs}, queues=[{"name": "batch"}]), NOW)
    monkeypatch.setattr(Kubernetes, "__init__", lambda *_, **__: None)
    monkeypatch.setattr(Kubernetes, "release", lambda _: released)
    monkeypatch.setattr("gpuplan.controller.switching._require_planners_folder", lambda _: None)

    control.release(config_of(small_cluster(tmp_path, kubernetes={}, services=[]), tmp_path))

    named, last = capsys.readouterr().out.splitlines()
    assert last.startswith("Nothing else is held.")
    assert named.startswith("Job lab/misspelt still waits: it names the queue 'btach'")
