"""Checks between the sections of a configuration. Each message begins with the key to change."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuplan.config.settings import Settings


def check_consistency(settings: "Settings") -> None:
    _pools_have_nodes(settings)
    _each_pool_has_one_manager(settings)
    _sharing_names_what_exists(settings)
    _services_fit(settings)


def _pools_have_nodes(settings: "Settings") -> None:
    _require_unique("pools", (pool.name for pool in settings.pools))
    for index, pool in enumerate(settings.pools):
        if all(group.pool != pool.name for group in settings.nodes):
            raise ValueError(f"pools[{index}].name: no node is in '{pool.name}'; name a node's pool")


def _each_pool_has_one_manager(settings: "Settings") -> None:
    managed = {pool for manager in settings.managers for pool in settings.pools_of(manager)}
    for pool in settings.cluster_pools() if settings.managers else ():
        if pool.name not in managed:
            raise ValueError(f"pools: give '{pool.name}' a manager: {' or '.join(settings.managers)}")
    for index, service in enumerate(settings.services):
        if settings.managers and not (service.deployment and service.pool in settings.pools_of("kubernetes")):
            raise ValueError(
                f"services[{index}]: needs a deployment, in a pool of Kubernetes. Slurm has nothing "
                "to scale: keep GPUs that serve there in a job or a reservation"
            )


def _sharing_names_what_exists(settings: "Settings") -> None:
    _require_unique("teams", (team.name for team in settings.teams))
    _require_unique("queues", (queue.name for queue in settings.queues))
    _require_unique("teams[].accounts", (account for team in settings.teams for account in team.accounts))
    _require_unique("teams[].namespaces", (space for team in settings.teams for space in team.namespaces))
    names = [node.name for node in settings.cluster_nodes()]
    _require_unique("nodes[].names", names)
    for index, window in enumerate(settings.maintenance):
        if unknown := sorted(set(window.nodes) - set(names)):
            raise ValueError(
                f"maintenance[{index}].nodes: '{unknown[0]}' is no node; write one like '{names[0]}'"
            )


def _services_fit(settings: "Settings") -> None:
    _require_unique("nodes", (group.name for group in settings.nodes))
    _require_unique("services", (service.name for service in settings.services))
    for index, service in enumerate(settings.services):
        groups = [group for group in settings.nodes if group.pool == service.pool]
        if not groups:
            raise ValueError(f"services[{index}].pool: no node is in '{service.pool}'; name a node's pool")
        room = sum(g.count * (g.gpus - g.gpus % service.replica_gpus) for g in groups)
        floor = sum(other.min_gpus for other in settings.services if other.pool == service.pool)
        if (wanted := max(floor, service.max_gpus)) > room:
            raise ValueError(
                f"services[{index}]: needs room for {wanted} GPUs in pool '{service.pool}', which has "
                f"{room} for its replicas; lower min_gpus or max_gpus, or add nodes"
            )


def _require_unique(field: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{field}: '{name}' appears {count} times; give each a name of its own")
