import contextlib
import copy
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuplan.config.settings import Settings
from gpuplan.integrations.kubernetes.kubectl_export import is_kubernetes, jobs_export
from gpuplan.integrations.prometheus.pod_metrics import reply_export
from gpuplan.model.errors import InputError
from tests.ingest.mutations import mutated
from tests.integrations.prometheus import state_metrics

PATH = Path("export.json")
SETTINGS = Settings(
    nodes=[{"name": "node", "count": 2, "gpus": 8}],
    teams=[{"name": "research", "namespaces": ["vision"]}],
    kubernetes={},
)
CONTAINERS = [{"resources": {"limits": {"nvidia.com/gpu": "4"}}}]
JOB = {
    "apiVersion": "batch/v1",
    "kind": "Job",
    "metadata": {
        "namespace": "vision",
        "name": "train",
        "uid": "1",
        "creationTimestamp": "2026-03-02T09:00:00Z",
        "labels": {"gpuplan/queue": "batch"},
        "annotations": {"gpuplan/job": '{"kind": "training", "after": ["prepare"]}'},
    },
    "spec": {"activeDeadlineSeconds": 7200, "template": {"spec": {"containers": CONTAINERS}}},
    "status": {
        "startTime": "2026-03-02T09:00:00Z",
        "conditions": [{"type": "Complete", "status": "True", "lastTransitionTime": "2026-03-02T10:00:00Z"}],
    },
}
POD = {
    "kind": "Pod",
    "metadata": {"ownerReferences": [{"controller": True, "uid": "1"}]},
    "spec": {"nodeName": "node-1", "containers": CONTAINERS},
    "status": {"startTime": "2026-03-02T09:20:00Z"},
}
LIST = {"apiVersion": "v1", "kind": "List", "items": [JOB, POD]}


def reply(series):
    result = [{"metric": {"__name__": name, **labels}, "values": values} for name, labels, values in series]
    return json.loads(json.dumps({"status": "success", "data": {"result": result}}))


def test_a_job_is_read_with_its_team_and_description_and_its_pods_place_it():
    [alone] = jobs_export(PATH, JOB, SETTINGS).table.itertuples()
    assert (alone.id, alone.team, alone.queue, alone.kind) == (
        "vision/train",
        "research",
        "batch",
        "training",
    )
    assert (alone.gpus, alone.run_seconds, alone.after) == (4, 3600, "vision/prepare")
    [placed] = jobs_export(PATH, LIST, SETTINGS).table.itertuples()
    assert (placed.team, placed.run_seconds, placed.ran_on) == ("research", 2400, "node-1=4")


def test_an_unreadable_description_is_reported():
    job = copy.deepcopy(JOB)
    job["metadata"]["annotations"]["gpuplan/job"] = "{kind"
    assert "Job vision/train: its description is ignored" in jobs_export(PATH, job, SETTINGS).understood[0]


def test_a_broken_job_spoils_no_other():
    broken = copy.deepcopy(JOB)
    del broken["metadata"]["creationTimestamp"]
    export = jobs_export(PATH, LIST | {"items": [broken, JOB, JOB]}, SETTINGS)
    assert ([bad.place for bad in export.bad_rows], len(export.table)) == (["item 1"], 1)
    assert export.left_out == {"repeats": 1}


def test_a_real_list_of_jobs_is_read_and_other_kinds_are_refused(reference_data):
    documents = {
        path.stem: json.loads(path.read_text()) for path in reference_data.glob("data/formats/k8s-*/*.json")
    }
    jobs = jobs_export(PATH, documents.pop("jobs"), SETTINGS).table
    assert jobs["outcome"].value_counts().to_dict() == {
        "completed": 6,
        "failed": 1,
        "running": 1,
        "waiting": 1,
    }
    assert jobs["gpus"].sum() == 4 + 8 + 8 + 2 * 4 + 2 * 8 + 1 + 2 * 2 + 1 + 2
    assert len(documents) == 4
    for document in documents.values():
        with pytest.raises(InputError, match="kubectl get jobs"):
            jobs_export(PATH, document, SETTINGS)


def test_jobs_are_rebuilt_from_their_pods():
    export = reply_export(PATH, reply(state_metrics.cluster()), SETTINGS)
    assert state_metrics.summary(export.table) == state_metrics.JOBS
    assert export.left_out == {"pods that serve": 1, "pods deleted before they ran": 1}
    assert all(part in " ".join(export.understood) for part in state_metrics.COVERAGE)
    assert set(export.table["team"]) == {"research"}


def test_two_exporters_count_once_and_a_missing_metric_is_named():
    twice = [(n, labels | {"instance": i}, v) for n, labels, v in state_metrics.cluster() for i in "ab"]
    assert state_metrics.summary(reply_export(PATH, reply(twice), SETTINGS).table) == state_metrics.JOBS
    with pytest.raises(InputError, match="not kube_pod_owner"):
        reply_export(PATH, reply(one for one in twice if one[0] != "kube_pod_owner"), SETTINGS)


@given(st.data())
def test_damaged_objects_give_a_result_or_a_clear_error(data):
    if is_kubernetes(document := data.draw(mutated(LIST))):
        with contextlib.suppress(InputError):
            assert (jobs_export(PATH, document, SETTINGS).table["gpus"] >= 1).all()


@given(mutated(reply(state_metrics.pod("a", "Job/a", 1, 1, 1, 1.05, gone=1.1))))
def test_damaged_series_give_a_result_or_a_clear_error(document):
    with contextlib.suppress(InputError):
        assert (reply_export(PATH, document, SETTINGS).table["gpus"] >= 1).all()
