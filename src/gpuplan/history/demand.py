"""The demand table: one row for each sample of a service, which holds until that service's next."""

from collections.abc import Iterable

import pandas as pd

from gpuplan.domain.workloads import DemandSample
from gpuplan.history.jobs import TIME, to_instants, to_times

DEMAND_COLUMNS = {"time": TIME, "service": "str", "gpus": "float64"}


def demand_table(samples: Iterable[DemandSample]) -> pd.DataFrame:
    rows = [(sample.time, sample.service, sample.gpus) for sample in samples]
    table = pd.DataFrame(rows, columns=list(DEMAND_COLUMNS))
    return table.assign(time=to_times(table["time"])).astype(DEMAND_COLUMNS)


def samples(table: pd.DataFrame) -> list[DemandSample]:
    columns = to_instants(table["time"]), table["service"], table["gpus"]
    return [DemandSample(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
