import json

import pytest

from gpuplan.config.connections import SlurmSettings
from gpuplan.integrations.slurm.actions import reach_goals, started_on
from gpuplan.integrations.slurm.commands import SlurmCommands
from gpuplan.integrations.slurm.fit import has_features
from gpuplan.integrations.slurm.jobs import read_jobs
from gpuplan.model.errors import OutageError

HELD = {
    "job_id": 7,
    "job_state": "PENDING",
    "partition": "planned",
    "priority": 0,
    "admin_comment": "gpuplan:1:",
}
# As the parsers of 23.02 to 24.05 report it, going by their source.
NO_DATABASE = {"error": "Unable to connect to database", "error_number": 7000, "source": "slurmdb_qos_get"}


def answering(document, exit_code=0):
    script = f'echo "$0"; exit {exit_code}'
    return SlurmCommands(SlurmSettings(prefix=("sh", "-c", script, json.dumps(document))))


@pytest.mark.parametrize("exit_code", [0, 1])
def test_jobs_are_read_beside_errors_of_the_accounting_but_not_beside_others(exit_code):
    [job], _ = answering({"jobs": [HELD], "errors": [NO_DATABASE]}, exit_code).jobs()
    assert job.waits_for_gpuplan
    no_controller = {"error": "Socket timed out on send/recv operation", "source": "slurm_load_jobs"}
    with pytest.raises(OutageError, match="squeue failed"):
        answering({"jobs": [], "errors": [NO_DATABASE, no_controller]}, exit_code).jobs()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"shared": "none"}, True),
        ({"shared": ["none"], "exclusive": ["true"]}, True),
        ({"exclusive": ["NODE"]}, True),
        ({"exclusive": ["NO"], "oversubscribe": ["NO"]}, False),
        ({"shared": [], "exclusive": []}, False),
    ],
)
def test_an_exclusive_job_is_known_with_or_without_the_shared_field(fields, expected):
    assert read_jobs([HELD | fields])[0][0].is_exclusive is expected


@pytest.mark.parametrize(
    ("fields", "is_ours"),
    [
        ({}, True),
        ({"admin_comment": ""}, False),
        ({"state_reason": "JobHeldAdmin"}, False),
        ({"comment": "#gpuplan:held:0"}, False),
        ({"restart_cnt": 1, "comment": "#gpuplan:1:5:0:"}, False),
        ({"restart_cnt": 1, "comment": "#gpuplan:2:5:0::9"}, True),
        ({"restart_cnt": 1, "comment": "#gpuplan:2:5:0::9", "job_state": ["PENDING", "SPECIAL_EXIT"]}, False),
        ({"restart_cnt": 1, "comment": "#gpuplan:waits:1"}, True),
        ({"restart_cnt": 2, "comment": "#gpuplan:waits:1"}, False),
        ({"restart_cnt": 5, "comment": "#gpuplan:waits:5", "state_reason": "JobHoldMaxRequeue"}, False),
    ],
)
def test_whose_hold_it_is(fields, is_ours):
    assert read_jobs([HELD | fields])[0][0].waits_for_gpuplan is is_ours


def test_an_array_with_a_stride_has_an_id_that_slurm_takes():
    [job], _ = read_jobs([HELD | {"array_job_id": 7, "array_task_string": "1-3,5-9:2%4"}])
    assert (job.id, job.task_count) == ("7_[1-3,5,7,9]", 6)


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [("a100&ib", True), ("h100|a100", True), ("a100&(eth|h100)", False), ("[h100|a100]&ib", True)],
)
def test_constraints_on_a_node_with_a100_and_ib(constraint, expected):
    assert has_features(constraint, {"a100", "ib"}) is expected


def test_a_command_that_exits_0_and_changes_nothing_is_a_refusal():
    commands = answering({"jobs": [HELD]})
    failures = reach_goals(commands, read_jobs([HELD])[0], {"7": started_on(["n1"])})
    assert failures == {"7": "Slurm accepted 'scontrol update', but the job did not change"}


def test_a_command_that_hangs_is_an_outage():
    commands = SlurmCommands(SlurmSettings(prefix=("sh", "-c", "sleep 30"), timeout_seconds=0.1))
    with pytest.raises(OutageError, match="squeue did not answer"):
        commands.jobs()
