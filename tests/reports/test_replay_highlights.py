from dataclasses import replace

from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import Reason, StopJob
from gpuplan.model.units import DAY, HOUR
from gpuplan.reports.replay_highlights import stopped_job
from gpuplan.simulation.metrics import Trace, replay_metrics
from tests.scheduler.builders import NOW, cluster


def test_only_a_job_that_gpuplan_stopped_is_shown_as_stopped():
    job = JobSpec("a", 4, submitted=NOW, checkpointable=True)
    attempts = [
        Attempt(job, NOW, {"node-0": 4}, 0, NOW + 3 * HOUR, "preempted"),
        Attempt(job, NOW + 5 * HOUR, {"node-0": 4}, 1, NOW + 6 * HOUR, "completed"),
    ]
    # With no stop on record, its node failed.
    failed = Trace(cluster(), NOW, NOW + DAY, [job], attempts, {}, {}, {}, {}, {})
    stopped = replace(failed, stops=[(NOW + 3 * HOUR, StopJob("a", Reason("heuristic", "It gave way.")))])

    assert stopped_job(failed, replay_metrics(failed)).startswith("In all, ")
    assert "on 4 GPUs. It gave way. It lost" in stopped_job(stopped, replay_metrics(stopped))
