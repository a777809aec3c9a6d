"""Discovering a real cluster, and writing its first configuration."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, StrictUndefined

from gpuplan.config.connections import KubernetesSettings, PrometheusSettings, SlurmSettings
from gpuplan.config.documents import validate
from gpuplan.config.settings import FORMAT_VERSION, Settings
from gpuplan.integrations.interface import Discovery, FoundNode, FoundService
from gpuplan.integrations.kubernetes.discovery import discover_kubernetes
from gpuplan.integrations.slurm.manager import discover_slurm
from gpuplan.model.cluster import DEFAULT_POOL
from gpuplan.model.errors import GpuplanError, InputError, OutageError
from gpuplan.model.gpu_units import machine_of, name_with, unit_in

TEMPLATE = Path(__file__).with_name("first_config.yaml.jinja")


def write_first_config(
    path: Path, managers: Collection[str], kubeconfig: Path | None, prometheus: str | None
) -> tuple[Settings, Sequence[str]]:
    """Write the file. Returns its settings, and notes on what it leaves out."""
    if path.exists():
        raise InputError(f"{path}: exists already. Move it away, or name another file with --config.")
    if path.suffix.lower() == ".json":
        raise InputError(f"{path}: would hold YAML, with comments. Give it a name that ends in .yaml.")
    if kubeconfig and "kubernetes" not in managers:
        raise InputError("--kubeconfig: is only for `gpuplan init kubernetes`.")
    if prometheus is not None:
        validate(PrometheusSettings, {"url": prometheus}, "--prometheus")
    kubeconfig = kubeconfig.expanduser().resolve() if kubeconfig else None
    text, notes = first_config(_discover(managers, kubeconfig), kubeconfig, prometheus)
    validate(Settings, yaml.safe_load(text), "The configuration that was discovered")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(
            f"{path}: cannot be written ({error.strerror}). Name another with --config."
        ) from None
    return Settings.load(path), notes


def first_config(
    found: Mapping[str, Discovery], kubeconfig: Path | None = None, prometheus: str | None = None
) -> tuple[str, Sequence[str]]:
    """The text of the configuration, and notes on what it leaves out."""
    cluster = DiscoveredCluster(found)
    for manager in found:
        needs = (
            "a gpu Gres in slurm.conf" if manager == "slurm" else "GPUs from a device plugin or a DRA driver"
        )
        if all(pool["manager"] != manager for pool in cluster.pools):
            raise GpuplanError(f"Found no GPU node of {manager}'s own. A node needs {needs}.")
    owners: dict[str, list[str]] = {}
    for manager, discovery in found.items():
        for owner in discovery.owners:
            owners.setdefault(owner, []).append("accounts" if manager == "slurm" else "namespaces")
    jinja = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    jinja.filters["text"] = _quoted
    text = jinja.from_string(TEMPLATE.read_text(encoding="utf-8")).render(
        version=FORMAT_VERSION,
        managers=list(found),
        cluster=cluster,
        queues=list(dict.fromkeys(queue for discovery in found.values() for queue in discovery.queues)),
        owners=owners,
        kubeconfig=kubeconfig,
        prometheus=prometheus,
    )
    return text, cluster.notes


def _discover(managers: Collection[str], kubeconfig: Path | None) -> dict[str, Discovery]:
    found = {}
    if "slurm" in managers:
        try:
            found["slurm"] = discover_slurm(SlurmSettings())
        except OutageError as error:
            fix = "Run this where Slurm's commands are on the PATH, and `scontrol ping` answers."
            raise OutageError(f"{error}\n{fix}") from None
    if "kubernetes" in managers:
        found["kubernetes"] = discover_kubernetes(KubernetesSettings(kubeconfig=kubeconfig))
    return found


def _quoted(name: object) -> str:
    """On one line whatever it holds, so that it is safe in a comment too."""
    return yaml.safe_dump(str(name), default_style='"', allow_unicode=True, width=math.inf).strip()


class DiscoveredCluster:
    """The pools, nodes and services of a first configuration.

    Each manager has a pool for each type and unit of GPU, with its spot nodes apart.
    `notes` tell of whatever was left out.
    """

    def __init__(self, found: Mapping[str, Discovery]) -> None:
        self.pools: list[dict[str, Any]] = []
        self.nodes: list[dict[str, Any]] = []
        self.services: list[dict[str, Any]] = []
        self.notes: list[str] = []
        for manager, discovery in found.items():
            self._add_nodes(manager, discovery, prefix=f"{manager}-" if len(found) > 1 else "")
        for discovery in found.values():
            self.notes += discovery.notes
            for service in discovery.services:
                self._add_service(service)

    def _add_nodes(self, manager: str, discovery: Discovery, prefix: str) -> None:
        taken = {machine_of(name) for group in self.nodes for name in group["names"]}
        by_kind: dict[object, list[FoundNode]] = defaultdict(list)
        units = Counter(node.name for node in discovery.nodes)
        for node in discovery.nodes:
            if node.name in taken:
                note = f"Both managers have node {node.name}, so it is left out of {manager}'s pools."
                self.notes += [] if note in self.notes else [note]
            elif node.gpus:
                kind = (node.gpu_type or "").casefold(), node.unit, node.resource, node.share, node.spot
                by_kind[kind].append(node)
        for nodes in by_kind.values():
            pool = self._add_pool(manager, nodes[0], prefix)
            alike = defaultdict(list)
            for node in nodes:
                name = name_with(node.name, node.unit) if units[node.name] > 1 else node.name
                alike[node.gpus, _whole(node.cpus), _whole(node.memory_gb)].append(name)
            for (gpus, cpus, memory_gb), names in alike.items():
                shape = {"gpus": gpus, "cpus": cpus, "memory_gb": memory_gb}
                self.nodes.append({"name": _unused(pool, self.nodes), "pool": pool, **shape, "names": names})

    def _add_pool(self, manager: str, node: FoundNode, prefix: str) -> str:
        """Returns its name, which tells its unit if its type does not."""
        unit = "" if unit_in(node.gpu_type).is_like(node.unit) else node.unit.label
        words = (node.gpu_type or "").casefold() or ("" if unit else DEFAULT_POOL), unit, "spot" * node.spot
        name = _unused(prefix + "-".join(filter(None, words)), self.pools)
        hardware = {"gpu_type": node.gpu_type or None, "resource": node.resource, "share": node.share}
        self.pools.append({"name": name, "manager": manager, "spot": node.spot, **hardware})
        return name

    def _add_service(self, found: FoundService) -> None:
        """It goes in the pool that has most of its replicas, and its peak is its present size."""
        size, rooms, replicas = found.replica_gpus, Counter[str](), Counter[str]()
        pod = size // found.pods_per_replica
        own = {pool["name"] for pool in self.pools if pool["manager"] == "kubernetes"}
        for group in self.nodes:
            if group["pool"] in own and group["gpus"] >= pod:
                rooms[group["pool"]] += len(group["names"]) * (group["gpus"] // pod * pod)
                replicas[group["pool"]] += sum(self._is_in(group, node) for node in found.nodes)
        pool = max(rooms, key=lambda name: (replicas[name], rooms[name]), default=None)
        floors = [service["min_gpus"] for service in self.services if service["pool"] == pool]
        if not found.replicas:
            self.notes.append(f"{found.kind} {found.deployment} has no replicas, so it is left out.")
        elif pool is None or sum(floors) + size > rooms[pool]:
            self.notes.append(f"No pool has room for {found.kind} {found.deployment}, so it is left out.")
        else:
            peak = min(found.replicas, rooms[pool] // size)
            self.services.append(
                {
                    "name": _unused(found.deployment.rpartition("/")[2], self.services),
                    "deployment": found.deployment,
                    "kind": found.kind,
                    "pool": pool,
                    "replica_gpus": size,
                    "min_gpus": size,
                    "max_gpus": peak * size,
                    "swap_cap": math.ceil(peak / 4) * size,
                    "model": found.model,
                }
            )

    def _is_in(self, group: dict[str, Any], node: str) -> bool:
        """A machine of one unit is listed under its plain name."""
        is_listed = any(node in each["names"] for each in self.nodes)
        return (node if is_listed else machine_of(node)) in group["names"]


def _unused(name: str, entries: list[dict[str, Any]]) -> str:
    taken = {entry["name"] for entry in entries}
    candidates = (name, *(f"{name}-{n}" for n in range(2, len(taken) + 2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def _whole(amount: float | None) -> int | None:
    """Like nodes differ by a few megabytes."""
    return int(amount or 0) or None
