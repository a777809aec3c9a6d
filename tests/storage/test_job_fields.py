from gpuplan.ingest.jobs import job_specs, job_table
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
