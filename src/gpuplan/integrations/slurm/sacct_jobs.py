"""sacct's records as rows of the job table, and as attempts: their nodes, pools, teams and descriptions."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import pandas_dtype

from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.ingest.description import read_description, team_of, warning_about
from gpuplan.ingest.jobs import JOB_COLUMNS, RAW_ID, TIME_COLUMNS, job_specs, to_times
from gpuplan.ingest.sheets.distinct import Faults, good_rows, read_distinct
from gpuplan.integrations.slurm import notation
from gpuplan.integrations.slurm.notes import split_notes
from gpuplan.model.errors import InputError
from gpuplan.model.gpu_units import WHOLE, GpuUnit
from gpuplan.model.jobs import Attempt
from gpuplan.model.units import Instant

# A few characters can name 100,000 hosts, so a small file could take any amount of time and memory.
MOST_HOSTS = 50_000_000
"""Hosts in the node lists of all of sacct's jobs with GPUs."""
MOST_HOSTS_PER_LIST = 100
"""Hosts in each distinct node list, on average."""
SPARE_HOSTS = 500_000
"""Hosts that those lists may have beyond that average, in all."""
MOST_KEYS = 200
"""Keys in all of sacct's comments together. Each is a column, so beyond this the rarest are ignored."""
_PLACED = {"hosts": "float64", "pool": "str", "ran_on": object, "held": "float64", "pools": "float64"}
_SAID = {"kind": "str", "checkpointable": "boolean"} | dict.fromkeys(
    ("priority", "deadline", "gpu_memory_gb", "checkpoint_interval_seconds", "restart_seconds"), "float64"
)


class SacctJobs:
    """Makes jobs of numbered records, and gathers their `faults` and the `warnings` about their comments."""

    def __init__(self, path: Path, settings: Settings, faults: Faults) -> None:
        self.faults, self.warnings, self.unpooled, self.keys_left_out = faults, list[str](), 0, 0
        self._path, self._settings, self._node_pools = path, settings, NodePools(settings, "slurm")
        self._finder, self._extra_hosts = cache(self._node_finder), 0

    def reasons_not_to_count(self, records: pd.DataFrame) -> "pd.Series[str]":
        """Why each record has no GPUs, if so. Shards count only where a pool says what share they are."""

        def reason(gres: str, hostlist: str) -> str | None:
            if not (units := notation.counted_units(gres)):
                return "jobs without GPUs"
            unit, _, gpu_type = units[0]
            if unit.sharing and not self._node_pools.pools_of(self._hosts(hostlist) or [""], gpu_type, unit):
                return f"jobs on {unit.sharing}, which no pool has as its gpu_resource"
            return None

        hostlists = records["nodelist"].where(records["gres"].str.contains("shard|mps"), "")
        return read_distinct(reason, [records["gres"], hostlists], self.faults, {"why": "str"})["why"]

    def table(self, records: pd.DataFrame, now: Instant) -> pd.DataFrame:
        """The job table's rows, by the records' index. A running job of unknown age has run until `now`."""
        # The table has a copy of a node list for each row, so their size is checked before that is made.
        keys = [records["gres"], records["nodelist"]]
        placed = read_distinct(self._placed, keys, self.faults, _PLACED)
        if placed["hosts"].sum() > MOST_HOSTS:
            raise InputError(f"{self._path}: its jobs ran on over {MOST_HOSTS:,} hosts in all. Split it.")
        records = good_rows(records, self.faults)
        placed = good_rows(placed, self.faults).astype({"ran_on": "str"})
        said, work, had_notice = self._comments(records)
        team_for = partial(team_of, manager="slurm", settings=self._settings)
        teams = read_distinct(team_for, [records["account"]], {}, {"team": "str", "most": "float64"})
        has_run, hosts, gpus = records["started"].notna(), placed["hosts"].clip(lower=1), records["gpus"]
        if self._node_pools.pools:
            self.unpooled = int((has_run & (placed["held"] > 0) & (placed["pools"] == 0)).sum())
        # Spans let the bill charge each node to its own pool.
        spread = placed["ran_on"].where(has_run & (placed["pools"] > 1))
        started = records["started"].clip(lower=records["submitted"])
        # A file may join several exports, so a running job's own age is the best guide.
        seen = (started + records["elapsed"] + records["suspended"].fillna(0)).fillna(now)
        outcome = records["outcome"].fillna("running").where(has_run, "waiting")
        columns = said | {
            "id": records["id"],
            "attempt": records["attempt"],
            "submitted": records["submitted"],
            "started": started,
            "gpus": placed["held"].where(has_run & (placed["held"] > 0), gpus),
            "run_seconds": records["ended"].clip(lower=started).fillna(seen) - started,
            "suspended_seconds": records["suspended"].where(has_run),
            "outcome": outcome.mask(had_notice & outcome.isin(("completed", "failed")), "preempted"),
            "ended_by_resize": (records["state"] == "RESIZING").astype("boolean").where(lambda is_so: is_so),
            "priority": said["priority"].fillna(1).clip(upper=teams["most"]),
            "team": teams["team"],
            "limit_seconds": records["limit_seconds"],
            "gpus_per_node": (gpus / hosts).where((hosts > 1) & (gpus % hosts == 0)),
            "pool": placed["pool"],
            "ran_on": placed["ran_on"].where(has_run),
            "held_spans": spread.str.replace(" ", "@0- ") + "@0-",
            "manager": pd.Series("slurm", records.index),
            "queue": _unless(records["partition"], ""),
            "gpu_memory_gb": _unless(said["gpu_memory_gb"], 0),
            "cpus": _unless(records["cpus"] / hosts, 0),
            "memory_gb": _unless(records["memory_gb"] / hosts, 0),
            "checkpointable": said["checkpointable"].fillna(False),
        }
        for name, dtype in JOB_COLUMNS.items():
            column = columns.get(name, pd.Series(index=records.index, dtype="float64"))
            columns[name] = to_times(column) if name in TIME_COLUMNS else column.astype(pandas_dtype(dtype))
        for key, name in {"user": "user", "name": "jobname", "account": "account", RAW_ID: RAW_ID}.items():
            if (own := _unless(records[name], "")).notna().any():
                work[key] = own.astype(object).fillna(work[key]).infer_objects() if key in work else own
        ordered = {name: columns[name] for name in JOB_COLUMNS} | dict(sorted(work.items()))
        return pd.DataFrame(ordered, copy=False)

    def ended_attempts(self, records: pd.DataFrame) -> Iterator[Attempt]:
        """The table's rows as attempts, with what the table does not keep. The records have all ended."""
        table = self.table(records, 0)
        record: Any
        row: Any
        rows = zip(job_specs(table), records.loc[table.index].itertuples(), table.itertuples(), strict=True)
        for job, record, row in rows:
            pools, nodes = self._placement(record.gres, self._hosts(record.nodelist))
            managed = self._settings.queue(job.queue) is not None
            started = row.started.timestamp()
            yield Attempt(
                replace(job, gpus=int(record.gpus), pools=pools, managed=managed),
                started,
                nodes,
                row.attempt,
                started + row.run_seconds,
                row.outcome,
                suspended_seconds=float(np.nan_to_num(row.suspended_seconds)),
                ended_by_resize=record.state == "RESIZING",
            )

    def _hosts(self, hostlist: str) -> tuple[str, ...]:
        hosts = notation.expand_hostlist(hostlist)
        self._extra_hosts += len(hosts) - MOST_HOSTS_PER_LIST
        if self._extra_hosts > SPARE_HOSTS:
            fault = f"its node lists, such as {hostlist[:60]!r}, name over {MOST_HOSTS_PER_LIST} hosts each"
            raise InputError(f"{self._path}: {fault} on average. Check them, or split the file.")
        return hosts

    def _placed(self, gres: str, hostlist: str) -> tuple[int, str | None, str | None, int, int]:
        pools, nodes = self._placement(gres, hosts := self._hosts(hostlist))
        ran_on = " ".join([f"{node}={gpus}" for node, gpus in nodes.items()]) or None
        return len(hosts), pools[0] if len(pools) == 1 else None, ran_on, sum(nodes.values()), len(pools)

    def _placement(self, gres: str, hosts: tuple[str, ...]) -> tuple[tuple[str, ...], dict[str, int]]:
        """A job's pools, and its GPUs by node. If it ran partly in the pools, only that part counts."""
        first, *_ = units = notation.counted_units(gres)
        if not hosts:
            return () if first.unit == WHOLE else self._node_pools.pools_for(
                (), first.gpu_type, first.unit
            ), {}
        pools, pooled, others = dict[str, None](), dict[str, int](), dict[str, int]()
        for unit, count, gpu_type in units:
            find = self._finder(gpu_type, unit)
            for machine, gpus in notation.spread(count, hosts[:count]).items():
                name, pool = find(machine)
                held = pooled if pool else others
                held[name] = held.get(name, 0) + gpus
                if pool and unit is first.unit:
                    pools[pool] = None
        return tuple(pools), pooled or others

    def _node_finder(self, gpu_type: str | None, unit: GpuUnit) -> Callable[[str], tuple[str, str | None]]:
        """A function from a machine to the name and the pool of its node for that unit."""

        def find(machine: str) -> tuple[str, str | None]:
            pools = self._node_pools.pools_of([machine], gpu_type, unit)
            return self._node_pools.name_of(machine, gpu_type, unit), pools[0] if pools else None

        return lru_cache(maxsize=notation.MOST_NODES)(find)

    def _comments(self, records: pd.DataFrame) -> tuple[dict[str, Any], dict[str, Any], "pd.Series[bool]"]:
        """The columns that comments give, those that describe the work, and who had notice to exit."""
        comments = records["comment"]
        codes, distinct = pd.factorize(comments.where(comments.str.contains(r"\{|#gpuplan:"), ""))
        split = [split_notes(comment) for comment in distinct.tolist()]
        said, work, faults = zip(*(read_description(text) for text, _ in split), ({}, {}, None), strict=True)

        def column(values: list[Any], dtype: Any = None) -> "pd.Series[Any]":
            return pd.Series(values[: len(split)], dtype=dtype).take(codes).set_axis(records.index)

        has_fault = np.array([fault is not None for fault in faults])[codes]
        warned = zip(records["id"][has_fault].tolist(), codes[has_fault].tolist(), strict=True)
        self.warnings += [warning_about(job, faults[code]) for job, code in warned]
        fields = {name: column([each.get(name) for each in said], dtype) for name, dtype in _SAID.items()}
        fields["after"] = column([" ".join(each.get("after", ())) or None for each in said], "str")
        keys = Counter(key for each in work for key in each)
        self.keys_left_out = max(len(keys) - MOST_KEYS, 0)
        described = {
            key: column([each.get(key, np.nan) for each in work]) for key, _ in keys.most_common(MOST_KEYS)
        }
        noticed = [bool(notes.pin and notes.pin.notice_ends is not None) for _, notes in split]
        return fields, described, column(noticed, bool)


def _unless(values: "pd.Series[Any]", unset: object) -> "pd.Series[Any]":
    return values.mask(values == unset)
