"""The bytes that a replan and a retrain leave in each store, on a synthetic cluster with a long queue."""

import sqlite3
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from gpuplan.config.settings import Settings
from gpuplan.controller.supervision.servers import connect
from gpuplan.ingest.jobs import job_specs
from gpuplan.installation import open_installation
from gpuplan.model.units import WEEK
from gpuplan.simulation.cluster import SimulatedCluster
from gpuplan.simulation.persistent_cluster import _SAVED, SavedCluster
from gpuplan.simulation.synthetic.jobs import synthetic_jobs

JOBS, REPEATS = 1060, 2
CLUSTER = {
    "nodes": [{"name": "node", "count": 25, "gpus": 8}],
    "services": [
        {"name": name, "min_gpus": 2, "max_gpus": 24, "swap_cap": 4} for name in ("chat", "code", "search")
    ],
    "planning": {"time_limit_seconds": 3},
}
DATABASES = ("gpuplan.db", "mlflow/mlflow.db", "prefect/prefect.db")


def queue_jobs(settings: Settings) -> None:
    """Four weeks of history, and a cluster on which every job is still waiting."""
    now = time.time()
    with open_installation(settings) as installation:
        installation.observe()
    cluster = SimulatedCluster(settings)
    jobs = synthetic_jobs(settings, now - 4 * WEEK, now, seed=1).tail(JOBS)
    for job in job_specs(jobs):
        cluster.submit(job, WEEK, "completed")
    cluster.observe(now)
    (settings.state_dir / "simulated-cluster.json").write_bytes(
        _SAVED.dump_json(SavedCluster(state=cluster.state))
    )


def sizes(state_dir: Path) -> Counter[str]:
    """A database's size is what its tables and indexes use of their pages."""
    time.sleep(6)  # Prefect stores logs and events in batches.
    files = (state_dir / "mlflow" / "artifacts").rglob("*")
    found = Counter({"mlflow/artifacts": sum(file.stat().st_size for file in files if file.is_file())})
    for name in DATABASES:
        with closing(sqlite3.connect(state_dir / name)) as database:
            found[name] = database.execute("SELECT sum(pgsize - unused) FROM dbstat").fetchone()[0]
    return found


def print_growth(name: str, run: Callable[[], object], state_dir: Path) -> None:
    before = sizes(state_dir)
    for _ in range(REPEATS):
        run()
    grown = {store: (size - before[store]) / REPEATS for store, size in sizes(state_dir).items()}
    print(f"One {name}:", ", ".join(f"{store} {size / 1000:,.0f} kB" for store, size in grown.items()))


def print_rows(state_dir: Path) -> None:
    pages = "SELECT sum(pgsize) FROM dbstat JOIN sqlite_master USING (name) WHERE tbl_name = ?"
    with closing(sqlite3.connect(state_dir / "gpuplan.db")) as database:
        for table in ("jobs", "demand", "utilization", "audit", "latest"):
            [rows] = database.execute(f"SELECT count(*) FROM {table}").fetchone()
            [size] = database.execute(pages, [table]).fetchone()
            print(f"{table}: {rows:,} rows of {size / rows:,.0f} bytes, with indexes and unused space")


def main() -> None:
    with TemporaryDirectory() as folder:
        config = Path(folder, "gpuplan.yaml")
        config.write_text(yaml.safe_dump(CLUSTER))
        settings = Settings.load(config)
        with connect(settings.state_dir) as wait_for_server:
            from gpuplan.flows.replan import replan
            from gpuplan.flows.retrain import retrain

            queue_jobs(settings)
            wait_for_server()
            print(replan(str(config)).summary())
            print_growth("replan", lambda: replan(str(config)), settings.state_dir)
            print_growth("retrain", lambda: retrain(str(config)), settings.state_dir)
            print_rows(settings.state_dir)


if __name__ == "__main__":
    main()
