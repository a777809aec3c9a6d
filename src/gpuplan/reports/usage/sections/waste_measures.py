"""What the measures of waste share: the result that each returns, and the samples that several read."""

from dataclasses import dataclass, replace
from typing import TypeAlias

import pandas as pd

from gpuplan.ingest.jobs import start_instants, to_instants
from gpuplan.integrations.kubernetes.pod_names import with_owners
from gpuplan.reports.usage.attempts import RUN, UNATTRIBUTED, samples_by_job
from gpuplan.reports.usage.gpu_shares import gpu_shares
from gpuplan.reports.usage.inputs import ReportData, price_of
from gpuplan.reports.usage.sections import Finding, ReportTable, Unit

AMOUNTS: dict[str, Unit] = {"gpu_hours": "hours", "cost": "money"}
IMPORT_JOBS = "No job ran in the period. Import the jobs, as `sacct` output or a CSV, with `gpuplan import`."
IMPORT_DEMAND = "No service has demand in the period. Configure the services, and import their demand."
IMPORT_SAMPLES = "Import utilization samples, from DCGM or `nvidia-smi`, with `gpuplan import`."

IDLE_BELOW = 0.02
NOTEBOOK = r"notebook|jupyter|interactive|vscode|code-server|rstudio"


@dataclass(frozen=True, slots=True)
class UnknownWaste:
    """A kind of waste that the history cannot show. `why` also says what to import."""

    why: str


@dataclass(frozen=True, slots=True)
class MeasuredWaste:
    """A kind of waste that was measured. With no `finding`, there was none.

    The table has the columns `gpu_hours` and `cost`.
    """

    table: ReportTable
    finding: Finding | None


WasteResult: TypeAlias = UnknownWaste | MeasuredWaste


@dataclass(frozen=True, slots=True, eq=False)
class WorkloadSamples:
    """The utilization samples of each workload, with its GPUs taken together.

    An owner is one attempt of a job, or a pod that is no job's, such as a notebook or a replica.

    A reading stands for the `seconds` up to its `time`, and has the busiest and the fullest of its owner's
    GPUs. It `follows` if no hole parts it from the owner's last. Each owner's are together, in time order.
    """

    owners: pd.DataFrame
    readings: pd.DataFrame

    def readings_of(self, chosen: "pd.Series[bool]") -> pd.DataFrame:
        return self.readings[self.readings["owner"].isin(self.owners.index[chosen])]

    def describe(self, rows: pd.DataFrame, noun: str) -> pd.DataFrame:
        """Replaces the `owner` column by its name, under `noun`, and its team."""
        names = self.owners.loc[rows["owner"], ["job", "team"]].rename(columns={"job": noun})
        return names.reset_index(drop=True).join(rows.drop(columns="owner").reset_index(drop=True))


def measured(table: ReportTable, what: str, remedy: str) -> MeasuredWaste:
    """The result for a table of waste. It keeps the rows that waste something, the worst first."""
    rows = table.rows[table.rows["gpu_hours"] > 0]
    order = "cost" if rows["cost"].notna().all() else "gpu_hours"
    rows = rows.sort_values(order, ascending=False, kind="stable", ignore_index=True)
    finding = Finding(what, remedy, float(rows["gpu_hours"].sum()), money(rows), table.name)
    kept = ReportTable(table.name, table.title, rows, {**table.units, **AMOUNTS}, table.note)
    return MeasuredWaste(kept, finding if len(rows) else None)


def sampled_workloads(data: ReportData, attempts: pd.DataFrame) -> WorkloadSamples:
    samples = _samples(data)
    samples = samples.assign(owner=samples.groupby(RUN, dropna=False).ngroup(), sliced=samples["mig"] != "")
    owners = _owners(data, samples, attempts)
    readings = _readings(samples, data)
    first = readings.drop_duplicates("owner").set_index("owner").reindex(owners.index)
    # Samples that begin late may have missed earlier work.
    from_start = first["time"] - 2 * first["seconds"] <= owners["started"]
    owners["seen_from_start"] = from_start & (owners["started"] >= data.start)
    readings["gpus"] = readings["gpus"] * readings["owner"].map(owners["gpu_share"])
    owners["gpus"] = owners["gpus"].fillna(readings.groupby("owner")["gpus"].max())
    price = price_of(data.settings, readings["owner"].map(owners["pool"]), readings["time"] - 1)
    return WorkloadSamples(owners, readings.assign(price=price))


def is_notebook(rows: pd.DataFrame) -> "pd.Series[bool]":
    found = pd.Series(False, rows.index)
    for column in rows.columns.intersection(["name", "queue", "pod"]):
        found |= rows[column].astype("str").str.contains(NOTEBOOK, case=False, na=False)
    return found


def money(rows: pd.DataFrame) -> float | None:
    """The total cost. It is unknown if any part is, since the rest would pass for the whole."""
    return float(rows["cost"].sum()) if rows["cost"].notna().all() else None


def totals(rows: pd.DataFrame, by: list[str], columns: list[str]) -> pd.DataFrame:
    groups = rows.groupby(by, dropna=False, observed=True)
    return groups[columns].sum(skipna=False).reset_index()


def _samples(data: ReportData) -> pd.DataFrame:
    table = data.utilization[data.utilization["busy"].notna()]
    table = table[to_instants(table["time"]).between(data.start, data.end, inclusive="right")]
    table = with_owners(table, data.jobs["id"])
    jobless = (table["job"] == "") & (table["pod"] != "")
    named = table["job"].mask(jobless, table["namespace"] + "/" + table["pod"])
    return samples_by_job(replace(data, utilization=table.assign(job=named)))


def _owners(data: ReportData, samples: pd.DataFrame, attempts: pd.DataFrame) -> pd.DataFrame:
    settings = data.settings
    owners = samples.drop_duplicates("owner")[["owner", *RUN, "node", "namespace", "pod", "sliced"]]
    ran = attempts[attempts["id"].isin(owners["job"])]
    ran = ran.assign(job=ran["id"], started=start_instants(ran)).drop_duplicates(RUN)
    ran = ran[ran.columns.intersection([*RUN, "team", "pool", "gpus", "gpu_share", "name", "queue"])]
    owners = owners.merge(ran, on=RUN, how="left").set_index("owner").sort_index()
    teams = {space: team.name for team in settings.teams for space in team.namespaces}
    shares = gpu_shares(settings)
    billed = [
        shares.of_sample(node, sliced) for node, sliced in zip(owners["node"], owners["sliced"], strict=True)
    ]
    of_node = pd.DataFrame(billed, owners.index, ["pool", "share"]).astype({"pool": "str", "share": float})
    is_known = (owners["gpu_share"] < 1) | (of_node["pool"] == "")
    return owners.assign(
        team=owners["team"].fillna(owners["namespace"].map(teams).astype("str")).fillna(UNATTRIBUTED),
        pool=owners["pool"].where(is_known).fillna(of_node["pool"]),
        gpu_share=owners["gpu_share"].fillna(of_node["share"]),
        notebook=is_notebook(owners),
    )


def _readings(samples: pd.DataFrame, data: ReportData) -> pd.DataFrame:
    """Nodes are not sampled at the same instant, so an owner's samples are put on a grid of its own."""
    owner = samples.groupby("owner")
    interval, first = owner["seconds"].transform("median").clip(lower=1), owner["instant"].transform("min")
    by_gpu = samples.assign(
        slot=((samples["instant"] - first) / interval + 0.5) // 1,
        device=samples.groupby(["node", "gpu", "mig"]).ngroup(),
    ).groupby(["owner", "slot", "device"])
    each = by_gpu[["instant", "busy", "memory_gb"]].max().join(by_gpu["seconds"].sum())
    together = each.groupby(["owner", "slot"])
    rows = together.max().assign(gpus=together.size()).rename(columns={"instant": "time"}).reset_index()
    since_last = rows.groupby("owner")["time"].diff()
    return rows.assign(
        idle=rows["busy"] < IDLE_BELOW,
        follows=since_last <= 2 * rows["seconds"],
        seconds=rows["seconds"].clip(upper=rows["time"] - data.start),
    )
