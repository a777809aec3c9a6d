"""Which nodes a pod may use: taints and tolerations, its node selector, and required node affinity."""

from gpuplan.history.kubernetes.objects import Object, labels

# A cordon makes the node drained, for every job alike.
_CORDON = "node.kubernetes.io/unschedulable"


def constraints_of(pod_spec: Object) -> Object:
    affinity = pod_spec.get("affinity", {}).get("nodeAffinity", {})
    return {
        "name": pod_spec.get("nodeName"),
        "selector": pod_spec.get("nodeSelector", {}),
        "tolerations": pod_spec.get("tolerations", []),
        "terms": affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms"),
    }


def admits(node: Object, constraints: Object) -> bool:
    taints = (t for t in node["spec"].get("taints", ()) if t["effect"] != "PreferNoSchedule")
    return (
        constraints["name"] in (None, node["metadata"]["name"])
        and constraints["selector"].items() <= labels(node).items()
        and all(
            t["key"] == _CORDON or any(_tolerates(o, t) for o in constraints["tolerations"]) for t in taints
        )
        and (constraints["terms"] is None or any(_meets(node, term) for term in constraints["terms"]))
    )


def _tolerates(toleration: Object, taint: Object) -> bool:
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
