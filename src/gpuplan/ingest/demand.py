"""The demand table, and the conversion of its samples to GPUs.

The table has one row for each sample of a service, which holds until that service's next sample. A stored
sample may be in replicas or rates. The settings turn those into GPUs each time it is read, so a corrected
capacity also corrects the past.
"""

from collections.abc import Iterable, Sequence

import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.ingest.jobs import TIME, to_instants, to_times
from gpuplan.model.services import DemandSample
from gpuplan.model.units import HOUR

DEMAND_COLUMNS = {"time": TIME, "service": "str", "gpus": "float64"}
REQUESTS, TOKENS = RATES = ("requests_per_second", "tokens_per_second")
MEASURES = ("gpus", *RATES, "replicas")

# A silence between two samples is no gap in the record unless it is longer than this.
SHORTEST_GAP = 1.5 * HOUR


def demand_table(samples: Iterable[DemandSample]) -> pd.DataFrame:
    rows = [(sample.time, sample.service, sample.gpus) for sample in samples]
    table = pd.DataFrame(rows, columns=list(DEMAND_COLUMNS))
    return table.assign(time=to_times(table["time"])).astype(DEMAND_COLUMNS)


def samples(table: pd.DataFrame) -> list[DemandSample]:
    columns = to_instants(table["time"]), table["service"], table["gpus"]
    return [DemandSample(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]


def ordered(imported: pd.DataFrame) -> pd.DataFrame:
    """The demand table in order of time, with those other `MEASURES` that `imported` has."""
    columns = DEMAND_COLUMNS | {measure: "float64" for measure in MEASURES if measure in imported}
    table = imported.reindex(columns=list(columns)).astype(columns)
    return table.sort_values("time", kind="stable", ignore_index=True)


def gpus_for_each(measure: str, services: Sequence[ServiceSettings]) -> dict[str, float]:
    """The GPUs that one of `measure` takes, for the services whose settings say."""
    capacities = [(s, 1 if measure == "replicas" else getattr(s, f"replica_{measure}")) for s in services]
    return {s.name: s.replica_gpus / capacity for s, capacity in capacities if capacity}


def in_gpus(imported: pd.DataFrame, services: Sequence[ServiceSettings]) -> "pd.Series[float]":
    """Each sample in GPUs, from the first of `MEASURES` that can tell, or NaN.

    Replicas beside a rate are ignored: they are what the service held, not what it wanted.
    """
    table = imported.reindex(columns=["service", *MEASURES])
    table["replicas"] = table["replicas"].where(table[list(RATES)].isna().all(axis="columns"))
    gpus = table["gpus"].astype("float64")
    for measure in MEASURES[1:]:
        if table[measure].notna().any():
            gpus = gpus.fillna(table[measure] * table["service"].map(gpus_for_each(measure, services)))
    return gpus.astype("float64")


def usable(imported: pd.DataFrame, services: Sequence[ServiceSettings]) -> pd.DataFrame:
    """The demand table of the samples that are known in GPUs."""
    table = imported[["time", "service"]].assign(gpus=in_gpus(imported, services))
    return table.dropna().astype(DEMAND_COLUMNS).reset_index(drop=True)
