"""The pools' nodes: which of them work, which a pod may use, and how a pod is pinned to one."""

import json
from collections.abc import Sequence
from dataclasses import replace

from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.integrations.kubernetes import spot
from gpuplan.integrations.kubernetes.devices import (
    Devices,
    Offer,
    cpus_and_memory_gb,
    gpu_type_in,
    plain_resource,
)
from gpuplan.integrations.kubernetes.dra import GpuRequest
from gpuplan.integrations.kubernetes.node_constraints import admits, constraints_of, tolerates
from gpuplan.integrations.kubernetes.objects import Object, condition, is_finished, labels
from gpuplan.integrations.kubernetes.resources import PODS
from gpuplan.model.cluster import Node
from gpuplan.model.gpu_units import WHOLE, machine_of, name_with
from gpuplan.model.wording import listed

HOSTNAME = "kubernetes.io/hostname"


class Nodes:
    """The nodes of Kubernetes' pools. `in_pools` has them all, and `working` those that are ready.

    A machine is a node for each unit of GPU that it offers. The `interrupted` are `spot` nodes that have
    been given notice. Any other node that is cordoned, or has a notice's taint, only takes no new jobs.
    """

    def __init__(self, settings: Settings, objects: Sequence[Object], devices: Devices) -> None:
        self.node_pools, self._devices = NodePools(settings, "kubernetes"), devices
        self.in_pools: dict[str, Node] = {}
        self.working: dict[str, Node] = {}
        self.spot: set[str] = set()
        self.interrupted: frozenset[str] = frozenset()
        self.warnings: list[str] = []
        self._objects = {node["metadata"]["name"]: node for node in objects}
        self._offers: dict[str, dict[str, Offer]] = {}  # By machine, and then by node.
        self._eligible: dict[object, list[Node]] = {}
        for machine, obj in self._objects.items():
            self._add(machine, obj)
        self._drain_interrupted()
        self._warn(settings)

    def of(self, pod: Object) -> str:
        """The node whose GPUs the pod has, which is empty until it is scheduled."""
        machine = str(pod["spec"].get("nodeName", ""))
        if len(offers := self._offers.get(machine, {})) == 1 and (only := next(iter(offers))) in self.working:
            return only
        if not (ask := machine and self._devices.gpu_request_of_pod(pod)):
            return machine
        node = next((name for name, offer in offers.items() if offer.meets(ask)), None)
        gpu_type = gpu_type_in(pod["spec"].get("nodeSelector", {}), ask.resource)
        return node or self.node_pools.name_of(machine, gpu_type, None if ask.unit == WHOLE else ask.unit)

    def object_of(self, node: str) -> Object:
        return self._objects[machine_of(node)]

    def may_be_ours(self, node: str) -> bool:
        """Whether a node is in the pools, or may have been before it was removed or sliced afresh."""
        machine = machine_of(node)
        return machine not in self._objects or not self.in_pools.keys().isdisjoint(self._offers[machine])

    def left_beside(self, pods: Sequence[Object]) -> tuple[Node, ...]:
        """The working nodes, with the CPUs and memory that these pods leave for jobs.

        A machine's nodes share those, so the pods of its other nodes count too.
        """
        left, given, devices = dict(self.working), set(map(id, pods)), self._devices
        split = {machine for machine, offers in self._offers.items() if len(offers) > 1}
        others = (pod for pod in devices.items(PODS) if pod["spec"].get("nodeName") in split) if split else ()
        for pod in (*pods, *(pod for pod in others if id(pod) not in given and not is_finished(pod))):
            for name in self._offers.get(pod["spec"].get("nodeName", ""), ()):
                if (node := left.get(name)) and (id(pod) in given or name != self.of(pod)):
                    asked = devices.of_pod(pod)
                    cpus, memory = (node.cpus or 0) - asked.cpus, (node.memory_gb or 0) - asked.memory_gb
                    left[name] = replace(node, cpus=max(cpus, 0), memory_gb=max(memory, 0))
        return tuple(left.values())

    def eligible(self, pod_spec: Object, namespace: str) -> list[Node]:
        """The nodes that have such a pod's kind of GPU and admit it, even if they are down for now."""
        constraints, ask = (
            constraints_of(pod_spec),
            self._devices.gpu_request_of_template(pod_spec, namespace),
        )
        resources = [ask.resource] if ask else self._devices.resources
        constraints["tolerations"] = [*constraints["tolerations"], *_gpu_tolerations(resources)]
        if (key := (json.dumps(constraints), ask)) not in self._eligible:
            nodes = (node for node in self.in_pools.values() if self._may_have(node.name, ask))
            self._eligible[key] = [node for node in nodes if admits(self.object_of(node.name), constraints)]
        return self._eligible[key]

    def selector(self, node: str) -> dict[str, str]:
        """The node selector that matches this node's machine alone."""
        obj = self.object_of(node)
        return {HOSTNAME: labels(obj).get(HOSTNAME, obj["metadata"]["name"])}

    def tolerations_to_add(self, pod_spec: Object, node: str) -> list[Object]:
        """What the pod lacks for the node's GPU taints, on a cluster that does not add it."""
        own, offer = pod_spec.get("tolerations", ()), self._offers[machine_of(node)].get(node)
        taints = self.object_of(node)["spec"].get("taints", ())
        barring = [taint for taint in taints if not any(tolerates(each, taint) for each in own)]
        tolerations = _gpu_tolerations(offer.resources if offer else ())
        return [each for each in tolerations if any(tolerates(each, taint) for taint in barring)]

    def _add(self, machine: str, obj: Object) -> None:
        offers, is_labelled = self._devices.offers(obj), spot.is_labelled(obj)
        cpus, memory_gb = cpus_and_memory_gb(obj)
        is_closed = obj["spec"].get("unschedulable") or spot.has_notice(obj)
        self._offers[machine] = {}
        # A machine whose device plugin is down offers nothing for now.
        for offer in offers or [Offer(WHOLE, 0, gpu_type_in(labels(obj), self._devices.resources[0]), ())]:
            node = self.node_pools.node(
                machine, offer.gpus, offer.gpu_type, offer.unit, is_alone=len(offers) < 2, is_spot=is_labelled
            )
            self._offers[machine][node.name if node else name_with(machine, offer.unit)] = offer
            if node:
                node = replace(node, cpus=cpus, memory_gb=memory_gb, state="drained" if is_closed else "up")
                self.in_pools[node.name] = node
                if offer.gpus and condition(obj, "Ready"):
                    self.working[node.name] = node
                if self.node_pools.is_spot(node.pool, is_labelled):
                    self.spot.add(node.name)
            elif offer.gpus:
                name = name_with(machine, offer.unit) if offers[1:] else machine
                self.warnings.append(
                    f"Kubernetes node {name} is in no pool, so it is ignored; add it to nodes."
                )

    def _drain_interrupted(self) -> None:
        if not self.spot:
            return
        pods = filter(spot.is_disrupted, self._devices.items(PODS))
        disrupted = {pod["spec"].get("nodeName") for pod in pods if self._devices.gpu_request_of_pod(pod)}
        nodes = (self.working[name] for name in self.spot if name in self.working)
        leaving = [node for node in nodes if node.state == "drained" or machine_of(node.name) in disrupted]
        for node in leaving:
            self.in_pools[node.name] = self.working[node.name] = replace(node, state="drained")
        self.interrupted = frozenset(node.name for node in leaving)

    def _may_have(self, node: str, ask: GpuRequest | None) -> bool:
        offer = self._offers[machine_of(node)][node]
        return ask is None or not offer.gpus or offer.meets(ask)

    def _warn(self, settings: Settings) -> None:
        for node in settings.cluster_nodes():
            if node.pool not in self.node_pools.pools or node.name in self.working:
                continue
            machine, pool = machine_of(node.name), settings.pool(node.pool)
            instead = [self.working[name] for name in self._offers.get(machine, ()) if name in self.working]
            is_of_cards = self.node_pools.unit(node.pool) == WHOLE
            if stand_ins := [each for each in instead if is_of_cards or each.pool == node.pool]:
                own = stand_ins[0]
                if own.gpus == node.gpus and (share := self.node_pools.share(own.pool, own.name)) < 1:
                    self.warnings.append(
                        f"Kubernetes node {machine} is listed with {node.gpus} GPUs, but they are slices; "
                        f"give the pool '{node.pool}' a gpu_share of {share:.3g}."
                    )
            else:
                resource = pool.gpu_resource or self._devices.resources[0]
                why = (
                    f"is not ready, or offers no {resource}" if machine in self._objects else "does not exist"
                )
                self.warnings.append(f"Kubernetes node {node.name} {why}.")
        claims = self._devices.claims
        if claims.forbidden and any("resourceClaims" in pod["spec"] for pod in self._devices.items(PODS)):
            self.warnings.append(
                "Some pods claim devices, but any GPUs among those are not counted: gpuplan lacks the right "
                f"to list {listed(sorted(claims.forbidden))}. Grant it the rights that the Helm chart does."
            )


def _gpu_tolerations(resources: Sequence[str]) -> list[Object]:
    """Clouds taint GPU nodes with the resource's name, and give its toleration to pods, not to templates."""
    keys = (key for name in resources for key in (plain_resource(name), name) if "/" in key)
    return [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in dict.fromkeys(keys)]
