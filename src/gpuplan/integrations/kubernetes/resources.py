"""The types of object that the API server has, and the rights to use them."""

from dataclasses import dataclass
from typing import NamedTuple


class Right(NamedTuple):
    """One verb on one resource or subresource, as RBAC grants it."""

    group: str
    resource: str
    verb: str


@dataclass(frozen=True, slots=True)
class Resource:
    """One type of object, such as `Resource("batch/v1", "Job", "jobs")`."""

    api_version: str
    kind: str
    plural: str

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def is_custom(self) -> bool:
        """Whether a cluster may lack it, as it may any resource outside the oldest groups."""
        return "." in self.group

    def path(self, namespace: str = "", *rest: str) -> str:
        root = f"/apis/{self.api_version}" if self.group else f"/api/{self.api_version}"
        return "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", self.plural, *rest]))

    def rights(self, *verbs: str, part: str = "") -> tuple[Right, ...]:
        return tuple(Right(self.group, f"{self.plural}/{part}".rstrip("/"), verb) for verb in verbs)


NODES = Resource("v1", "Node", "nodes")
PODS = Resource("v1", "Pod", "pods")
EVENTS = Resource("v1", "Event", "events")
JOBS = Resource("batch/v1", "Job", "jobs")
DEPLOYMENTS = Resource("apps/v1", "Deployment", "deployments")
