"""Notebooks and other interactive sessions that held GPUs while nobody used them."""

import pandas as pd

from gpuplan.domain.units import HOUR, MINUTE
from gpuplan.reporting.usage.parts import Table, Unit
from gpuplan.reporting.usage.waste.owners import Sampled
from gpuplan.reporting.usage.waste.result import (
    AMOUNTS,
    IMPORT_SAMPLES,
    Result,
    Unknown,
    counted,
    measured,
    money,
    totals,
)

TIMEOUT_MINUTES = (30, 60, 120, 240, 480)
# The longest timeout that keeps this share of the shortest one's saving is the one to advise.
ENOUGH_SAVED = 0.8
UNITS: dict[str, Unit] = {"idle_hours": "hours", "timeout_minutes": "count"}


def find(sampled: Sampled) -> Result:
    spells = _idle_spells(sampled)
    if spells is None:
        return Unknown(
            f"No notebook has samples. {IMPORT_SAMPLES} A notebook is known by a word such as `notebook`, "
            "`jupyter` or `interactive` in its name or queue."
        )
    saved = {minutes: _saved(spells, minutes)["gpu_hours"].sum() for minutes in TIMEOUT_MINUTES}
    timeout = max(minutes for minutes in saved if saved[minutes] >= ENOUGH_SAVED * max(saved.values()))
    rows = totals(_saved(spells, timeout), ["owner"], ["idle_hours", "gpu_hours", "cost"])
    rows = sampled.describe(rows, "notebook").assign(timeout_minutes=timeout)
    note = "GPU-hours and cost are what the timeout would have saved: the part of each idle spell beyond it."
    return measured(
        Table("waste-notebooks", "Idle notebooks", rows, UNITS, note),
        f"{counted(len(rows), 'notebook')} held idle GPUs for over {timeout} minutes at a time.",
        f"Shut a notebook down once its GPUs have been idle for {timeout} minutes.",
    )


def timeouts(sampled: Sampled) -> Table | None:
    spells = _idle_spells(sampled)
    if spells is None or _saved(spells, TIMEOUT_MINUTES[0]).empty:
        return None
    saved = {minutes: _saved(spells, minutes) for minutes in TIMEOUT_MINUTES}
    rows = pd.DataFrame(
        [(m, len(s), s["resumed"].sum(), s["gpu_hours"].sum(), money(s)) for m, s in saved.items()],
        columns=["timeout_minutes", "shutdowns", "used_again_later", "gpu_hours", "cost"],
    ).astype({"cost": float})
    units: dict[str, Unit] = dict.fromkeys(rows.columns[:3], "count")
    note = "Where a notebook was used again later, its owner would have had to restart it."
    return Table("waste-timeouts", "What each notebook timeout would have saved", rows, units | AMOUNTS, note)


def _idle_spells(sampled: Sampled) -> pd.DataFrame | None:
    readings = sampled.readings_of(sampled.owners["notebook"])
    if readings.empty:
        return None
    spell = (~readings["idle"] | ~readings["follows"]).cumsum()
    last_work = readings["time"].mask(readings["idle"]).groupby(readings["owner"]).transform("max")
    idle = readings.assign(idle_hours=readings["seconds"] / HOUR, resumed=readings["time"] < last_work)
    first = dict.fromkeys(["owner", "gpus", "price", "resumed"], "first")
    return idle[idle["idle"]].groupby(spell).agg(first | {"idle_hours": "sum"})


def _saved(spells: pd.DataFrame, minutes: int) -> pd.DataFrame:
    gpu_hours = (spells["idle_hours"] - minutes * MINUTE / HOUR) * spells["gpus"]
    return spells.assign(gpu_hours=gpu_hours, cost=gpu_hours * spells["price"])[gpu_hours > 1e-9]
