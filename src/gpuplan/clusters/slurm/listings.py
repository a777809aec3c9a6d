"""Saved text listings of squeue, sinfo, scontrol and sacctmgr. A live cluster is read as JSON."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import tzinfo
from typing import NamedTuple, TypeVar

from gpuplan.clusters.slurm.hosts import Host, entries_in, read_hosts
from gpuplan.domain.outage import Outage
from gpuplan.history.slurm.notation import gpus_in, hosts_in, instant_in
from gpuplan.history.slurm.rows import Fault, Row, rows_in

T = TypeVar("T")


class Listed(NamedTuple):
    """`gpus` is None if the listing does not show them."""

    id: str
    state: str
    gpus: int | None


def listed_jobs(text: str, header: str | None = None) -> tuple[list[Listed], list[Fault]]:
    """From `scontrol show job` or squeue. Give `header` if squeue printed none."""
    return _read(_rows(text, "JobId", header), _job)


def listed_hosts(text: str) -> tuple[list[Host], list[Fault]]:
    """From `scontrol show node` or `sinfo`."""
    groups, faults = _read(_rows(text, "NodeName"), _nodes)
    return read_hosts({"nodes": [node for group in groups for node in group]}), faults


def listed_outages(text: str, zone: tzinfo | None = None) -> tuple[list[Outage], list[Fault]]:
    """From `sacctmgr --parsable2 show event`. Events of the whole cluster are not outages."""

    def outage(cells: Mapping[str, str]) -> Outage:
        start, end = instant_in(cells["timestart"], zone), instant_in(cells["timeend"], zone)
        if start is None:
            raise ValueError("has no start")
        return Outage(cells["nodename"], start, end or math.inf)

    outages, faults = _read(_rows(text, "NodeName"), outage)
    return [outage for outage in outages if outage.node], faults


def _rows(text: str, first_key: str, header: str | None = None) -> Iterable[Row | Fault]:
    if text.startswith(f"{first_key}="):
        entries = enumerate(entries_in(text, first_key), start=1)
        return (Row(row, {key.lower(): value for key, value in entry.items()}) for row, entry in entries)
    lines = text.replace("CPUS(A/I/O/T)", "CPUS").replace("NODELIST(REASON)", "REASON").split("\n")
    if header is None and re.fullmatch(r"[\w ]+", lines[0]):
        lines = ["|".join(line.split(maxsplit=len(lines[0].split()) - 1)) for line in lines]
    return rows_in(lines, header)


def _read(rows: Iterable[Row | Fault], read: Callable[[Mapping[str, str]], T]) -> tuple[list[T], list[Fault]]:
    found, faults = [], []
    for row in rows:
        if isinstance(row, Fault):
            faults.append(row)
            continue
        try:
            found.append(read(row.cells))
        except KeyError as error:
            faults.append(Fault(row.line, f"has no {error.args[0]}; add that column"))
        except ValueError as error:
            faults.append(Fault(row.line, str(error)))
    return found, faults


def _first(cells: Mapping[str, str], *names: str) -> str:
    return cells[next((name for name in names if name in cells), names[0])]


def _job(cells: Mapping[str, str]) -> Listed:
    totals = [
        gpus_in(cells[name])[0] for name in ("tres_alloc", "alloctres", "reqtres", "tres") if name in cells
    ]
    return Listed(cells["jobid"], _first(cells, "state", "jobstate", "st"), max(totals, default=None))


def _nodes(cells: Mapping[str, str]) -> list[dict[str, object]]:
    state = _first(cells, "state").replace("*", "+NOT_RESPONDING")
    node: dict[str, object] = {
        "state": re.findall(r"\w+", state),
        "gres": cells["gres"],
        "cpus": _first(cells, "cpus", "cpuefctv", "cputot").rpartition("/")[2],
        "real_memory": _first(cells, "memory", "realmemory").rstrip("+"),
        "features": cells.get("avail_features") or cells.get("availablefeatures"),
        "partitions": _first(cells, "partition", "partitions").rstrip("*"),
    }
    node |= {key: int(str(node[key])) for key in ("cpus", "real_memory")}
    return [node | {"name": name} for name in hosts_in(_first(cells, "nodelist", "nodename"))]
