"""Real output of Slurm 21.08 to 25.11."""

import json
import math
from dataclasses import replace
from datetime import UTC

import pytest

from gpuplan.config.settings import Settings
from gpuplan.integrations.slurm.jobs import read_jobs
from gpuplan.integrations.slurm.nodes import read_nodes, read_reservations
from gpuplan.integrations.slurm.sacct_records import attempts, read_json, read_text
from gpuplan.integrations.slurm.snapshot import SlurmSnapshotBuilder

each_version = pytest.mark.parametrize("version", ["slurm-22.05.8", "slurm-24.11.5"])


@pytest.fixture
def formats(reference_data):
    return reference_data / "data" / "formats"


def accounting(path):
    text = path.read_text(errors="replace")
    return read_json(json.loads(text)) if path.suffix == ".json" else read_text(text.split("\n"), UTC)


def jobs_in(path):
    jobs, warnings = read_jobs(json.loads(path.read_text())["jobs"])
    assert not warnings
    return jobs


@each_version
def test_every_form_of_sacct_tells_the_same_story(formats, version):
    def story(name):
        records = accounting(formats / version / name).records.fillna({"started": 0}).itertuples()
        return sorted((r.id, r.submitted, r.started, r.gpus, r.user, r.jobname) for r in records)

    expected = story("sacct.json")
    assert len(expected) == 28
    for name in ("alloc.psv", "alloc_no_window.psv", "steps.psv", "all_fields.psv", "epoch_us_delim.txt"):
        assert story(f"sacct_{name}") == expected, name
    assert [row[0] for row in expected if row not in story("sacct_alloc_no_duplicates.psv")] == ["17"]
    assert sum(row[3] for row in story("sacct_by_id.psv")) == 16 + 3


@each_version
def test_steps_arrays_and_requeues_are_counted_once(formats, version):
    read = accounting(formats / version / "sacct_steps.psv")
    found = {(record.id, record.attempt): record for record in attempts(read.records).itertuples()}
    expected = {("2", 0): 4, ("12", 0): 4, ("14_3", 0): 1, ("17", 0): 2, ("17", 1): 2, ("25", 0): 0}
    assert {key: found[key].gpus for key in expected} == expected
    assert found["17", 0].submitted == found["17", 1].submitted
    assert (found["24", 0].jobname, math.isnan(found["21", 0].started)) == ("pipe|name", True)
    assert (found["24", 0].comment, read.faults) == ("a|b\nline two", {})


@pytest.mark.parametrize(
    ("name", "records", "gpus", "steps", "repeats", "faults"),
    [
        ("gcm/sample-sacct-multiple-multiline.txt", 2, 1024 + 256, 2, 2, 0),
        ("gcm/sample-sacct-one-multiline.txt", 2, 1024 + 256, 2, 0, 0),
        ("gcm/sample-sacct-output-invalid-utf8.txt", 2, 9, 9, 0, 0),
        ("gcm/sample-sacct-output-midnight-edge-case.txt", 306, 0, 880, 0, 0),
        ("gcm/sample-sacct-output-with-invalid-lines.txt", 0, 0, 0, 0, 1),
        ("gcm/sample-sacct-output.txt", 0, 0, 68, 0, 0),
        ("gcm/sample-sacct-running-output.txt", 0, 0, 10, 0, 0),
        ("sarc/slurm_21_8_8.json", 1, 1, 0, 0, 0),
        ("sarc/slurm_22_5_9.json", 1, 16, 0, 0, 0),
        ("sarc/slurm_23_2_6.json", 1, 2, 0, 0, 0),
        ("sarc/slurm_23_11_5.json", 1, 2, 0, 0, 0),
    ],
)
def test_every_row_from_other_sites_is_accounted_for(formats, name, records, gpus, steps, repeats, faults):
    read = accounting(formats / name)
    assert (len(read.records), read.records["gpus"].sum()) == (records, gpus)
    assert (read.steps, read.repeats, len(read.faults)) == (steps, repeats, faults)


@pytest.mark.parametrize("version", ["24.05_0.0.41", "25.11_0.0.44"])
def test_gpus_are_found_where_the_totals_leave_them_out(formats, version):
    expected = dict.fromkeys(("completed", "gres", "pending", "per-task", "running"), 4)
    expected |= {"multi-nodes": 8, "multi-types": 1, "per-node": 2, "per-socket": 2, "type": 1}
    for case, gpus in expected.items():
        [job] = jobs_in(formats / "slurm-web" / f"{version}_slurm-job-gpus-{case}.json")
        assert (job.gpus, sum(job.nodes.values())) == (gpus, gpus if job.is_running else 0), case
    assert len(jobs_in(formats / "slurm-web" / f"{version}_slurm-jobs.json")) >= 14


@each_version
def test_both_json_shapes_give_the_same_snapshot(formats, version):
    folder = formats / version
    nodes = [{"name": "n", "names": ["n1", "n2", "n3", "n4"], "gpus": 8}]
    settings = Settings(nodes=nodes, slurm={}, queues=[{"name": "planned", "apply": True}])
    jobs = [job for job in jobs_in(folder / "squeue.json") if job.is_running or job.is_waiting]
    jobs = [replace(job, is_held_by_first_plugin=job.is_held) for job in jobs]
    nodes = read_nodes(json.loads((folder / "sinfo.json").read_text()))
    seen = SlurmSnapshotBuilder(settings, max(job.submitted for job in jobs), nodes, jobs, []).snapshot()
    assert seen.free_gpus() == {"n1": 8, "n2": 4, "n3": 6, "n4": 8}
    waiting = {job.id: job for job in seen.waiting}
    assert [job for job in waiting if "_" in job] == [f"14_{task}" for task in (1, 2, 4, 5, 6, 7, 8)]
    assert {job.id: (job.gpus, job.gpus_per_node) for job in seen.waiting if job.managed} == {
        "30": (4, None),
        "31": (8, 4),
    }
    assert (waiting["29"].gpus, set(waiting["29"].nodes), waiting["32"].after) == (16, {"n3", "n4"}, ("29",))


@each_version
def test_every_listing_of_nodes_agrees(formats, version):
    folder = formats / version
    nodes = set(read_nodes(json.loads((folder / "sinfo.json").read_text())))
    assert {(node.name, node.gpus, node.gpu_type, node.state) for node in nodes} == {
        ("n1", 8, "a100", "drained"),
        ("n2", 8, "a100", "up"),
        ("n3", 8, "h100", "up"),
        ("n4", 8, "h100", "up"),
    }
    for path in folder.glob("scontrol_show_node.json"):
        assert set(read_nodes(json.loads(path.read_text()))) == nodes


@each_version
def test_reservations(formats, version):
    whole, *others = read_reservations((formats / version / "scontrol_show_reservation.txt").read_text())
    assert (whole.window.nodes, whole.window.end - whole.window.start) == (("n1",), 3600)
    assert [other.window.nodes for other in others] == ([("n4",)] if "24" in version else [])
