"""Where and when the jobs of a synthetic past ran: each in the first gap that holds it."""

from collections import Counter

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpuplan.config.settings import Settings
from gpuplan.domain.units import MINUTE, Floats, Instant, Ints
from gpuplan.history.jobs import start_instants, to_times
from gpuplan.history.synthetic.holdings import timetabled_gpus

TICK = 10 * MINUTE


def gpu_places(settings: Settings) -> dict[str, list[tuple[str, int]]]:
    places: dict[str, list[tuple[str, int]]] = {}
    for node in settings.cluster_nodes():
        places.setdefault(node.pool, []).extend((node.name, gpu) for gpu in range(node.gpus))
    return places


def seated(jobs: pd.DataFrame, settings: Settings, until: Instant) -> pd.DataFrame:
    """Fill in `started` and `ran_on`. A job with no gap before `until` keeps its start, and gets no nodes."""
    jobs = jobs.assign(start=start_instants(jobs)).sort_values("start", ignore_index=True)
    ticks = np.arange(jobs["start"].min() // TICK * TICK, until - TICK, TICK)
    places = gpu_places(settings)
    taken = {pool: _held_by_services(settings, pool, len(own), ticks) for pool, own in places.items()}
    starts, seats = jobs["start"].copy(), jobs["ran_on"].astype(object)
    for row, ready, seconds, gpus in jobs.loc[seats.isna(), ["start", "run_seconds", "gpus"]].itertuples():
        first, length = int(np.searchsorted(ticks, ready)), int(seconds // TICK) + 1
        for pool, grid in taken.items():
            if gap := _first_gap(grid[:, first:], gpus, length):
                wait, chosen = gap
                grid[chosen, first + wait : first + wait + length] = True
                nodes = Counter(places[pool][place][0] for place in chosen)
                starts[row], seats[row] = ticks[first + wait], " ".join(f"{n}={k}" for n, k in nodes.items())
                break
    return jobs.drop(columns="start").assign(started=to_times(starts), ran_on=seats.astype("str"))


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
