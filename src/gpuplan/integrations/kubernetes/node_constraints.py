"""Whether a pod may use a node, judged as the scheduler judges taints, selectors and node affinity.

Pod affinity, topology spread and volumes' zones are not read. A start that they block is withdrawn.
"""

from gpuplan.integrations.kubernetes import spot
from gpuplan.integrations.kubernetes.objects import Object, labels

# These taints are temporary, and meanwhile the node is drained or down for every job alike.
_TEMPORARY_TAINTS = spot.NOTICES | {
    f"node.kubernetes.io/{key}" for key in ("unschedulable", "not-ready", "unreachable")
}


def constraints_of(pod_spec: Object) -> Object:
    affinity = pod_spec.get("affinity", {}).get("nodeAffinity", {})
    return {
        "name": pod_spec.get("nodeName"),
        "selector": pod_spec.get("nodeSelector", {}),
        "tolerations": pod_spec.get("tolerations", []),
        "terms": affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms"),
    }


def admits(node: Object, constraints: Object) -> bool:
    """Whether a pod's tolerations, node selector and required node affinity let it use the node."""
    every = node["spec"].get("taints", ())
    taints = (t for t in every if t["effect"] != "PreferNoSchedule" and t["key"] not in _TEMPORARY_TAINTS)
    return (
        constraints["name"] in (None, node["metadata"]["name"])
        and constraints["selector"].items() <= labels(node).items()
        and all(any(tolerates(o, t) for o in constraints["tolerations"]) for t in taints)
        and (constraints["terms"] is None or any(_meets(node, term) for term in constraints["terms"]))
    )


def tolerates(toleration: Object, taint: Object) -> bool:
    return (
        toleration.get("effect", "") in ("", taint["effect"])
        and toleration.get("key", "") in ("", taint["key"])
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
    )


def _meets(node: Object, term: Object) -> bool:
    """An empty term matches no node."""
    tests = [(rule, labels(node).get(rule["key"])) for rule in term.get("matchExpressions", ())]
    tests += [(rule, node["metadata"]["name"]) for rule in term.get("matchFields", ())]
    return bool(tests) and all(_holds(rule, value) for rule, value in tests)


def _holds(rule: Object, value: str | None) -> bool:
    operator, values = str(rule["operator"]), list(rule.get("values", ()))
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    try:
        above = int(value or "") - int(values[0])
    except ValueError:
        return False
    return above > 0 if operator == "Gt" else above < 0
