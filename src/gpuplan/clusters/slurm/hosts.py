"""Slurm's nodes and reservations."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpuplan.domain.cluster import NodeState
from gpuplan.domain.outage import Maintenance
from gpuplan.history.slurm.notation import gpus_in, hosts_in, instant_in, local_zone, number_in, words_in

_FAILED = {"DOWN", "FUTURE", "ERROR"}
_DRAINED = {"DRAIN", "DRAINED", "DRAINING", "FAIL", "FAILING", "NOT_RESPONDING", "INVALID_REG", "INVAL"}
# A node is unknown for some seconds after the controller restarts.
_IN_TRANSIT = {"UNKNOWN", "REBOOT_ISSUED", "POWERING_DOWN"}


@dataclass(frozen=True, slots=True)
class Host:
    name: str
    gpus: int
    gpu_type: str | None
    cpus: float
    memory_gb: float
    state: NodeState
    features: frozenset[str]
    partitions: frozenset[str]


@dataclass(frozen=True, slots=True)
class Reservation:
    window: Maintenance
    is_for_maintenance: bool


def read_hosts(document: Mapping[str, Any]) -> list[Host]:
    """From `scontrol --json show node` or `sinfo --json`, which may list a node once for each partition."""
    hosts: dict[str, Host] = {}
    for host in map(_host, document["nodes"] if "nodes" in document else _ungrouped(document["sinfo"])):
        hosts[host.name] = replace(host, partitions=host.partitions | hosts.get(host.name, host).partitions)
    return list(hosts.values())


def read_reservations(text: str) -> list[Reservation]:
    """Those that take GPUs. One of licences, or of some of a node's cores, leaves them to other jobs."""
    found = []
    for entry in entries_in(text, "ReservationName"):
        start, end = (instant_in(entry[key], local_zone()) for key in ("StartTime", "EndTime"))
        nodes = hosts_in(entry["Nodes"])
        if start and end and nodes and ("CoreIDs" not in entry or gpus_in(entry.get("TRES", ""))[0]):
            window = Maintenance(entry["ReservationName"], start, end, nodes)
            found.append(Reservation(window, "MAINT" in entry.get("Flags", "").split(",")))
    return found


def entries_in(text: str, first_key: str) -> Iterator[dict[str, str]]:
    """The `Key=value` entries of `scontrol show`. A value ends at its first space."""
    for entry in re.split(f"(?m)^(?={first_key}=)", text)[1:]:
        yield dict(reversed(re.findall(r"(?<!\S)([\w:/]+)=(\S*)", entry)))


def _host(entry: Mapping[str, Any]) -> Host:
    states = {word.upper() for word in (*words_in(entry["state"]), *words_in(entry.get("state_flags")))}
    memory = (number_in(entry["real_memory"]) or 0) - (number_in(entry.get("specialized_memory")) or 0)
    return Host(
        entry["name"],
        *gpus_in(entry["gres"] or ""),
        cpus=float(number_in(entry.get("effective_cpus") or entry["cpus"]) or 0),
        memory_gb=memory / 1024,
        state="failed" if states & _FAILED else "drained" if states & (_DRAINED | _IN_TRANSIT) else "up",
        features=frozenset(words_in(entry["features"])),
        partitions=frozenset(words_in(entry["partitions"])),
    )


def _ungrouped(groups: list[Any]) -> Iterator[dict[str, Any]]:
    for group in groups:
        for name in group["nodes"]["nodes"]:
            yield {
                "name": name,
                "state": group["node"]["state"],
                "gres": group["gres"]["total"],
                "cpus": group["cpus"]["minimum"],
                "real_memory": group["memory"]["minimum"],
                "features": group["features"]["total"],
                "partitions": group["partition"]["name"],
            }
