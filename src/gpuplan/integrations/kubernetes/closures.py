"""Closing Kubernetes' nodes for a drain, by cordoning them while its window lasts."""

from collections.abc import Callable, Sequence

from gpuplan.integrations.kubernetes.objects import Object
from gpuplan.model.cluster import Maintenance
from gpuplan.model.gpu_units import machine_of
from gpuplan.model.units import Instant

DRAINS = "gpuplan/drains"
"""An annotation with the drains that keep a node cordoned. gpuplan never uncordons a node that lacks it."""


def closing(
    wanted: Sequence[Maintenance], withdrawn: Sequence[Maintenance], now: Instant
) -> Callable[[Object], None]:
    """A function that cordons or uncordons a node object as these windows want."""
    under_way = {w.name: set(map(machine_of, w.nodes)) for w in wanted if w.start <= now}
    over = {window.name for window in withdrawn}

    def change(node: Object) -> None:
        metadata, spec = node["metadata"], node["spec"]
        had = set(filter(None, metadata.get("annotations", {}).get(DRAINS, "").split(",")))
        has = (had - over) | {name for name, machines in under_way.items() if metadata["name"] in machines}
        if not had and (spec.get("unschedulable") or not has):
            return
        if has:
            metadata.setdefault("annotations", {})[DRAINS] = ",".join(sorted(has))
            spec["unschedulable"] = True
        else:
            del metadata["annotations"][DRAINS]
            spec.pop("unschedulable", None)

    return change
