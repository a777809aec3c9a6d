import pytest

from gpuplan.ingest.jobs import job_specs, job_table
from gpuplan.model.errors import InputError
from gpuplan.storage.history import History
from tests.ingest.job_files import read_jobs

TABLE = """\
id,submitted,gpus,run_seconds,queue,cpus,memory_gb,gpu_memory_gb,earliest,deadline,after,checkpointable
c,1772409600,3,60,spot,16,128,40,1772413200,2026-03-03T00:00Z,007 b,yes
d,1772409601,1,60,,,,,,,,
"""


def test_a_jobs_needs_survive_the_file_and_the_database(engine, tmp_path):
    (tmp_path / "jobs.csv").write_text(TABLE)
    history = History(engine, "real")
    history.add_jobs(read_jobs(tmp_path / "jobs.csv"))
    needy, plain = jobs = list(job_specs(history.jobs()))
    assert (needy.queue, needy.cpus, needy.memory_gb, needy.gpu_memory_gb) == ("spot", 16, 128, 40)
    assert (needy.earliest, needy.deadline) == (1772413200, 1772496000)
    assert (needy.after, needy.checkpointable) == (("007", "b"), True)
    assert (plain.cpus, plain.deadline, plain.after, plain.checkpointable) == (0, None, (), False)
    assert list(job_specs(job_table([], jobs, 0))) == jobs


def checkpoint_times(folder, interval, restart):
    header = "id,submitted,gpus,run_seconds,checkpoint_interval_seconds,restart_seconds"
    rows = f"a,1772409600,1,60,{interval},{restart}\nb,1772409601,1,60,,"
    (folder / "jobs.csv").write_text(f"{header}\n{rows}\n")
    return read_jobs(folder / "jobs.csv")


def test_checkpoint_times_survive_the_file_and_the_database(engine, tmp_path):
    history = History(engine, "real")
    history.add_jobs(checkpoint_times(tmp_path, "10m", 0))
    jobs = list(job_specs(history.jobs()))
    assert [(job.checkpoint_interval_seconds, job.restart_seconds) for job in jobs] == [
        (600, 0),
        (None, None),
    ]
    assert list(job_specs(job_table([], jobs, 0))) == jobs


@pytest.mark.parametrize("bad", ["-5", "soon", "1e300"])
def test_a_bad_checkpoint_time_is_a_bad_row(tmp_path, bad):
    with pytest.raises(InputError, match="checkpoint_interval_seconds"):
        checkpoint_times(tmp_path, bad, 0)
    with pytest.raises(InputError, match="restart_seconds"):
        checkpoint_times(tmp_path, 0, bad)
