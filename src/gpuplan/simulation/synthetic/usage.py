"""What a usage report needs of a synthetic past: projects, daily habits, placement and utilization.

Each job ran in the first gap that held it. Most are healthy, and some show one of the patterns that triage
looks for. The shapes are plausible. They are not measurements.
"""

import zlib
from collections import Counter

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import job_table, start_instants, to_instants, to_times
from gpuplan.ingest.utilization import completed
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.units import DAY, HOUR, MINUTE, Floats, Instant, Ints
from gpuplan.simulation.synthetic.demand import timetabled_gpus
from gpuplan.simulation.synthetic.rng import KeyedRng

FAULTS = ("pulses", "cpus", "low", "spikes", "straggler", "late", "tensor")
SHAPES = {"healthy": 75, "small": 4} | dict.fromkeys(FAULTS, 3)
# Only jobs with a fault are sampled finely, and only short ones have one, which keeps the samples few.
FAULTY_SECONDS = (45 * MINUTE, 4 * HOUR)
FINE, COARSE = MINUTE, 30 * MINUTE
MEMORY_GB = 80

TICK = 10 * MINUTE

NOTEBOOK, NIGHTLY = "jupyter-notebook", "nightly-finetune"
PROJECTS = ("assistant", "search", "speech")
# Name: its team, the days between its runs, the hour at which it starts, and its hours.
HABITS = {NOTEBOOK: ("research", 4, 9, 14), NIGHTLY: ("product", 1, 2, 1.5)}


def job_samples(jobs: pd.DataFrame, seed: int, worse_from: Instant) -> pd.DataFrame:
    """Of whole attempts. The nightly job is slower from `worse_from` on."""
    rows = _rows(jobs.assign(start=start_instants(jobs)), seed)
    job = KeyedRng(str(seed), rows["key"].to_numpy())
    age, shape = rows["age"].to_numpy(), rows["shape"].to_numpy()
    moment = KeyedRng(str(seed), job.keys * 1_000_003 + age.astype(np.int64))
    noise = KeyedRng(str(seed), moment.keys * 67 + rows["rank"].to_numpy()).normal("noise")
    worse = (shape == NIGHTLY) & (rows["start"].to_numpy() >= worse_from)
    busy = np.clip(_busy(rows, job, moment) * np.where(worse, 0.68, 1) * (1 + 0.03 * noise), 0, 1)
    small = np.isin(shape, ("small", NOTEBOOK))
    memory = np.where(small, 3 + 5 * job.uniform("memory"), MEMORY_GB * (0.55 + 0.4 * job.uniform("memory")))
    measures = {
        "busy": busy,
        "tensor": busy * np.where(shape == "tensor", 0.03, 0.35 + 0.25 * job.uniform("tensor")),
        "memory_gb": np.where((shape == "late") & (busy == 0), 0, memory),
        "cpu": np.clip(np.where(shape == "cpus", 0.97, 0.35) + 0.02 * moment.normal("cpu"), 0, 1),
        "step_seconds": np.where(shape == NIGHTLY, np.where(worse, 1.75, 1.2) + 0.02 * noise, np.nan),
    }
    rounded = {name: values.round(3) for name, values in measures.items()}
    gpu = "GPU-" + rows["id"] + "-" + rows["rank"].astype("str")
    table = rows[["node"]].assign(time=to_times(rows["start"] + age), gpu=gpu, job=rows["id"], **rounded)
    return completed(table)


def replica_samples(settings: Settings, demand: pd.DataFrame) -> pd.DataFrame:
    """Each service by its timetable, on its pool's last GPUs, with its demand spread over them."""
    tables = [completed(pd.DataFrame({"time": to_times(pd.Series([]))}))]
    free = _gpu_places(settings)
    for service in settings.services:
        wanted = demand[(demand["service"] == service.name) & (to_instants(demand["time"]) % COARSE == 0)]
        namespace, _, name = (service.deployment or f"serving/{service.name}").partition("/")
        held = timetabled_gpus(service, wanted["time"])
        busy = (0.9 * wanted["gpus"] / held).clip(upper=1).round(3)
        for rank in range(min(service.max_gpus, len(free[service.pool]))):
            node, gpu = free[service.pool].pop()
            pod = f"{name}-7c9d5b6f4-{rank // service.replica_gpus:05d}"
            labels = {"node": node, "gpu": str(gpu), "namespace": namespace, "pod": pod}
            samples = wanted[["time"]].assign(busy=busy, memory_gb=30.0, **labels)
            tables.append(completed(samples[rank < held]))
    return pd.concat(tables, ignore_index=True)


def _rows(jobs: pd.DataFrame, seed: int) -> pd.DataFrame:
    """One for each GPU of each attempt, at each `age` at which it is sampled."""
    keys = np.array([zlib.crc32(job.encode()) for job in jobs["id"]], np.int64)
    shape = pd.Series(KeyedRng(str(seed), keys).choice("shape", SHAPES), jobs.index)
    can_show = jobs["run_seconds"].between(*FAULTY_SECONDS)
    shape = shape.mask((shape == "pulses") & (jobs["gpus"] > 2), "straggler")
    can_show &= (shape != "straggler") | (jobs["gpus"] > 1)
    shape = shape.mask(shape.isin(FAULTS) & ~can_show, "healthy")
    if "name" in jobs:
        shape = shape.mask(jobs["name"].isin((NOTEBOOK, NIGHTLY)), jobs["name"])
    counts = np.ceil(jobs["run_seconds"] / np.where(shape.isin(FAULTS), FINE, COARSE)).astype("int64")
    nodes = [_nodes(ran_on, size) for ran_on, size in zip(jobs["ran_on"], jobs["gpus"], strict=True)]
    gpus = jobs[["id", "start", "run_seconds"]].assign(
        key=keys, shape=shape, count=counts, node=pd.Series(nodes, jobs.index)
    )
    gpus = gpus.reset_index(drop=True).explode("node")
    gpus = gpus.assign(rank=gpus.groupby(level=0).cumcount()).reset_index(drop=True)
    rows = gpus.loc[gpus.index.repeat(gpus["count"])]
    age = (rows.groupby(level=0).cumcount() + 1) * rows["run_seconds"] // rows["count"]
    return rows.assign(age=age).reset_index(drop=True)


def _nodes(ran_on: object, gpus: int) -> list[str]:
    if not isinstance(ran_on, str):
        return [""] * gpus
    shares = (share.rpartition("=") for share in ran_on.split())
    return [node for node, _, count in shares for _ in range(int(count))]


def _busy(rows: pd.DataFrame, job: KeyedRng, moment: KeyedRng) -> Floats:
    age, level = rows["age"].to_numpy(), 0.84 + 0.12 * job.uniform("level")
    shapes = {
        "pulses": np.where(age % (4 * MINUTE) < 2 * MINUTE, level, 0.04),
        "cpus": 0.2 + 0.25 * moment.uniform("fed"),
        "low": 0.2 + 0.2 * job.uniform("low"),
        "small": 0.12 + 0.2 * job.uniform("low"),
        "spikes": np.where(age % (8 * MINUTE) < MINUTE, level, 0.02),
        "straggler": np.where(rows["rank"] == 0, level, 0.4),
        "late": np.where(age < 0.4 * rows["run_seconds"], 0, level),
        NOTEBOOK: np.where(age <= HOUR, 0.5, 0),
    }
    return np.select([rows["shape"].to_numpy() == name for name in shapes], list(shapes.values()), level)


def _gpu_places(settings: Settings) -> dict[str, list[tuple[str, int]]]:
    places: dict[str, list[tuple[str, int]]] = {}
    for node in settings.cluster_nodes():
        places.setdefault(node.pool, []).extend((node.name, gpu) for gpu in range(node.gpus))
    return places


def placed(jobs: pd.DataFrame, settings: Settings, until: Instant) -> pd.DataFrame:
    """Fill in `started` and `ran_on`. A job with no gap before `until` keeps its start, and gets no nodes."""
    jobs = jobs.assign(start=start_instants(jobs)).sort_values("start", ignore_index=True)
    ticks = np.arange(jobs["start"].min() // TICK * TICK, until - TICK, TICK)
    places = _gpu_places(settings)
    taken = {pool: _held_by_services(settings, pool, len(own), ticks) for pool, own in places.items()}
    starts, ran_on = jobs["start"].copy(), jobs["ran_on"].astype(object)
    for row, ready, seconds, gpus in jobs.loc[ran_on.isna(), ["start", "run_seconds", "gpus"]].itertuples():
        first, length = int(np.searchsorted(ticks, ready)), int(seconds // TICK) + 1
        for pool, grid in taken.items():
            if gap := _first_gap(grid[:, first:], gpus, length):
                wait, chosen = gap
                grid[chosen, first + wait : first + wait + length] = True
                nodes = Counter(places[pool][place][0] for place in chosen)
                starts[row], ran_on[row] = ticks[first + wait], " ".join(f"{n}={k}" for n, k in nodes.items())
                break
    return jobs.drop(columns="start").assign(started=to_times(starts), ran_on=ran_on.astype("str"))


def _held_by_services(settings: Settings, pool: str, gpus: int, ticks: Floats) -> NDArray[np.bool_]:
    """GPU by tick. Services are on their pool's last GPUs."""
    held = np.zeros(len(ticks), np.int64)
    for service in settings.services:
        if service.pool == pool:
            held += timetabled_gpus(service, to_times(pd.Series(ticks)))
    return np.arange(gpus)[:, None] >= gpus - held


def _first_gap(taken: NDArray[np.bool_], gpus: int, length: int) -> tuple[int, Ints] | None:
    """Its first tick, and its GPUs."""
    tick = 0
    while tick + length <= taken.shape[1]:
        window = taken[:, tick : tick + length]
        # How far each GPU's last use in the window is from the window's start.
        cleared = np.where(window.any(axis=1), length - window[:, ::-1].argmax(axis=1), 0)
        if len(free := np.flatnonzero(cleared == 0)) >= gpus:
            return tick, free[:gpus]
        tick += int(np.sort(cleared)[:gpus][-1]) or length
    return None


def habitual_jobs(since: Instant, until: Instant) -> pd.DataFrame:
    """Notebooks that are left open, and a job that runs each night: those that ended in the period."""
    attempts = []
    for name, (team, every, hour, hours) in HABITS.items():
        for day in range(int(since // DAY), int(until // DAY) + 1):
            start = day * DAY + hour * HOUR
            if day % every == 0 and since < (end := start + hours * HOUR) <= until:
                said = {"name": name, "user": f"{team}-0"}
                job = JobSpec(f"{name}-{day}", 1, submitted=start, team=team, description=said)
                attempts.append(Attempt(job, start, ended=end, outcome="completed"))
    return job_table(attempts, (), until)


def with_projects(jobs: pd.DataFrame) -> pd.DataFrame:
    """Each user works on one."""
    users = jobs.get("user", jobs["team"]).fillna("")
    return jobs.assign(project=[PROJECTS[zlib.crc32(user.encode()) % len(PROJECTS)] for user in users])
