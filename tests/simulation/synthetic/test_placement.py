import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import start_instants
from gpuplan.model.units import DAY
from gpuplan.simulation.synthetic.jobs import synthetic_jobs
from gpuplan.simulation.synthetic.usage import placed

START = 1_772_452_800


def test_a_synthetic_past_waits_for_room_and_never_overfills_a_node():
    settings = Settings(nodes=[{"name": "n", "count": 2, "gpus": 8}])
    jobs = placed(synthetic_jobs(settings, START, START + 7 * DAY, load=1.5), settings, START + 40 * DAY)
    changes = [
        (node, time, sign * int(gpus))
        for start, seconds, seats in zip(start_instants(jobs), jobs.run_seconds, jobs.ran_on, strict=True)
        for node, gpus in (seat.split("=") for seat in seats.split())
        for time, sign in ((start, 1), (start + seconds, -1))
    ]
    held = pd.DataFrame(sorted(changes), columns=["node", "time", "gpus"]).groupby("node")["gpus"].cumsum()

    assert held.max() == 8
    assert (jobs["started"] >= jobs["submitted"]).all()
