import pytest

from gpuplan.config.connections import SlurmSettings
from gpuplan.integrations.slurm.actions import reach_goals, started_on
from gpuplan.integrations.slurm.commands import SlurmCommands, read_jobs
from gpuplan.integrations.slurm.snapshot import has_features
from gpuplan.model.errors import OutageError

HELD = {"job_id": 7, "job_state": "PENDING", "partition": "planned", "priority": 0}


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [("a100&ib", True), ("h100|a100", True), ("a100&(eth|h100)", False), ("[h100|a100]&ib", True)],
)
def test_constraints_on_a_node_with_a100_and_ib(constraint, expected):
    assert has_features(constraint, {"a100", "ib"}) is expected


def test_a_command_that_exits_0_and_changes_nothing_is_a_refusal():
    answer = '{"jobs": [{"job_id": 7, "job_state": "PENDING", "partition": "planned", "priority": 0}]}'
    commands = SlurmCommands(SlurmSettings(prefix=("sh", "-c", 'echo "$0"', answer)))
    failures = reach_goals(commands, read_jobs([HELD])[0], {"7": started_on(["n1"])})
    assert failures == {"7": "Slurm accepted 'scontrol update', but the job did not change"}


def test_a_command_that_hangs_is_an_outage():
    commands = SlurmCommands(SlurmSettings(prefix=("sh", "-c", "sleep 30"), timeout_seconds=0.1))
    with pytest.raises(OutageError, match="squeue did not answer"):
        commands.jobs()
