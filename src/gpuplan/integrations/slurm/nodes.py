"""Slurm's nodes and reservations as its commands list them, whose shape differs by version."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpuplan.integrations.slurm.notation import (
    Gres,
    entries_in,
    expand_hostlist,
    gpus_in,
    instant_in,
    local_zone,
    number_in,
    units_in,
    words_in,
)
from gpuplan.model.cluster import Maintenance, NodeState
from gpuplan.model.gpu_units import WHOLE, GpuUnit

_FAILED = {"DOWN", "FUTURE", "ERROR"}
_TOLD_TO_DRAIN = {"DRAIN", "DRAINED", "DRAINING", "FAIL", "FAILING"}
_DRAINED = _TOLD_TO_DRAIN | {"NOT_RESPONDING", "INVALID_REG", "INVAL"}
# A node is unknown for some seconds after the controller restarts.
_IN_TRANSIT = {"UNKNOWN", "REBOOT_ISSUED", "POWERING_DOWN"}


@dataclass(frozen=True, slots=True)
class SlurmNode:
    """A node as Slurm describes it, in a pool or not. There is one for each `unit` that it has."""

    name: str
    gpus: int
    gpu_type: str | None
    cpus: float
    memory_gb: float
    state: NodeState
    features: frozenset[str]
    partitions: frozenset[str]
    unit: GpuUnit = WHOLE
    is_told_to_drain: bool = False


@dataclass(frozen=True, slots=True)
class SlurmReservation:
    """A reservation that takes GPUs, as a window of time on its nodes."""

    window: Maintenance
    is_for_maintenance: bool


def read_nodes(document: Mapping[str, Any]) -> list[SlurmNode]:
    """From `scontrol --json show node` or `sinfo --json`, which may list a node once for each partition."""
    nodes: dict[tuple[str, GpuUnit], SlurmNode] = {}
    for entry in document["nodes"] if "nodes" in document else _ungrouped(document["sinfo"]):
        for gres in units_in(entry["gres"] or "") or [Gres(WHOLE, 0, None)]:
            node, key = _node(entry, gres), (entry["name"], gres.unit)
            nodes[key] = replace(node, partitions=node.partitions | nodes.get(key, node).partitions)
    return list(nodes.values())


def read_reservations(text: str) -> list[SlurmReservation]:
    """The reservations that take GPUs. One of licences, or of some cores, leaves them to other jobs."""
    found = []
    for entry in entries_in(text, "ReservationName"):
        start, end = (instant_in(entry[key], local_zone()) for key in ("StartTime", "EndTime"))
        nodes = expand_hostlist(entry["Nodes"])
        if start and end and nodes and ("CoreIDs" not in entry or gpus_in(entry.get("TRES", ""))[0]):
            window = Maintenance(entry["ReservationName"], start, end, nodes)
            found.append(SlurmReservation(window, "MAINT" in entry.get("Flags", "").split(",")))
    return found


def _node(entry: Mapping[str, Any], gres: Gres) -> SlurmNode:
    states = {word.upper() for word in (*words_in(entry["state"]), *words_in(entry.get("state_flags")))}
    memory = (number_in(entry["real_memory"]) or 0) - (number_in(entry.get("specialized_memory")) or 0)
    return SlurmNode(
        entry["name"],
        gres.gpus,
        gres.gpu_type,
        cpus=float(number_in(entry.get("effective_cpus") or entry["cpus"]) or 0),
        memory_gb=memory / 1024,
        state="failed" if states & _FAILED else "drained" if states & (_DRAINED | _IN_TRANSIT) else "up",
        features=frozenset(words_in(entry["features"])),
        partitions=frozenset(words_in(entry["partitions"])),
        unit=gres.unit,
        is_told_to_drain=not states.isdisjoint(_TOLD_TO_DRAIN),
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
