"""The rights that gpuplan needs, for each thing that its settings can switch on.

`python -m gpuplan.integrations.kubernetes.rights` prints them as the table that the Helm chart grants from.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import yaml

from gpuplan.integrations.kubernetes import devices, services
from gpuplan.integrations.kubernetes.objects import Object
from gpuplan.integrations.kubernetes.priority_checks import OPTIONAL_RIGHTS
from gpuplan.integrations.kubernetes.resources import EVENTS, JOBS, NODES, PODS, Resource, Right
from gpuplan.integrations.kubernetes.workloads import every_kind


class NeededRights(NamedTuple):
    """The rights that shadow mode needs, and those that applying needs besides."""

    observe: set[Right]
    apply: set[Right]


def _needs(read: Iterable[Resource], apply: Iterable[Right]) -> NeededRights:
    return NeededRights(
        {right for resource in read for right in resource.rights("list", "watch")}, set(apply)
    )


def always() -> NeededRights:
    return NeededRights(_needs([NODES, PODS, JOBS, *devices.READS], ()).observe | OPTIONAL_RIGHTS, set())


def of_workloads() -> dict[str, NeededRights]:
    """By the name in `kubernetes.kinds`. Any kind's pods are pinned, and its owners get Events."""
    common = *PODS.rights("get", "patch"), *EVENTS.rights("create", "patch")
    return {
        name: _needs([kind.resource, *kind.parts, *kind.reads], [*common, *kind.rights()])
        for name, kind in every_kind().items()
    }


def of_services() -> dict[str, NeededRights]:
    """By a service's `kind`."""
    return {name: _needs(kind.reads(), kind.rights()) for name, kind in services.KINDS.items()}


def chart_table() -> str:
    def both(needs: NeededRights) -> Object:
        return {"observe": _rules(needs.observe), "apply": _rules(needs.apply)}

    table = {
        "always": both(always()),
        "workloads": {name: both(needs) for name, needs in of_workloads().items()},
        "services": {name: both(needs) for name, needs in of_services().items()},
    }
    return "# Written by `make rights`.\n" + yaml.safe_dump(table, default_flow_style=None, width=200)


def _rules(rights: Iterable[Right]) -> list[Object]:
    verbs = defaultdict(list)
    for group, resource, verb in sorted(rights):
        verbs[group, resource].append(verb)
    return [
        {"apiGroups": [group], "resources": [name], "verbs": each} for (group, name), each in verbs.items()
    ]


if __name__ == "__main__":
    print(chart_table(), end="")
