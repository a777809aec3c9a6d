"""The API server, through the official client. Replies stay plain JSON, as the client's models are slow."""

import json
import os
import time
from collections.abc import Callable
from functools import cached_property
from http import HTTPStatus

import yaml
from kubernetes import client, config
from urllib3.exceptions import HTTPError

from gpuplan.config.connections import KubernetesSettings
from gpuplan.integrations.kubernetes.objects import UNFINISHED, Object, is_terminating
from gpuplan.model.errors import GpuplanError, OutageError

TIMEOUT_SECONDS = (3, 20)
# How long a call waits for Kubernetes' own controllers. What is unfinished then, the next cycle finishes.
WAIT_SECONDS = 2.0
PAGE = 2000
GROUPS = {
    "nodes": "",
    "pods": "",
    "jobs": "batch",
    "deployments": "apps",
    "horizontalpodautoscalers": "autoscaling",
    "scaledobjects": "keda.sh",
    "selfsubjectaccessreviews": "authorization.k8s.io",
}
_VERSIONS = {"autoscaling": "v2", "keda.sh": "v1alpha1"}


class ApiRefusedError(GpuplanError):
    """One action cannot be carried out. Others still may."""


class RejectedError(OutageError):
    """The server answered, and said no."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes refused ({status}): {message}")
        self.status = status


class KubernetesApi:
    """A client of the API server. An object is named by its resource and its key, `namespace/name`."""

    def __init__(self, settings: KubernetesSettings) -> None:
        self._settings = settings

    def items(self, resource: str, namespace: str = "", **selectors: str) -> list[Object]:
        items: list[Object] = []
        query = {"limit": str(PAGE), **selectors}
        while True:
            page = self.call("GET", _path(resource, namespace), query=query)
            items += page["items"]
            if not page["metadata"].get("continue"):
                return items
            query["continue"] = page["metadata"]["continue"]

    def staying_pods(self, owner: Object) -> list[Object]:
        """The pods of a Job or a Deployment that are neither finished nor terminating, read afresh."""
        namespace = owner["metadata"]["namespace"]
        selector = ",".join(map("=".join, owner["spec"]["selector"].get("matchLabels", {}).items()))
        pods = self.items("pods", namespace, labelSelector=selector, fieldSelector=UNFINISHED)
        return [pod for pod in pods if not is_terminating(pod)]

    def get(self, resource: str, key: str) -> Object | None:
        try:
            return self.call("GET", _path(resource, *key.split("/", 1)))
        except RejectedError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def patch(
        self, resource: str, obj: Object, change: Object, part: str = "", guard: bool = False
    ) -> Object:
        """A JSON merge patch. With `guard`, it is rejected if the object has changed since it was read."""
        metadata = obj["metadata"]
        if guard:
            version = {"resourceVersion": metadata["resourceVersion"]}
            change = change | {"metadata": change.get("metadata", {}) | version}
        return self.call("PATCH", _path(resource, metadata["namespace"], metadata["name"], part), change)

    def create(self, resource: str, obj: Object) -> Object:
        return self.call("POST", _path(resource), obj)

    def call(self, method: str, path: str, body: Object | None = None, query: Object | None = None) -> Object:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            request = self._client.param_serialize(
                method,
                path,
                query_params=list((query or {}).items()),
                header_params={"Accept": "application/json", "Content-Type": kind},
                body=body,
                auth_settings=["BearerToken"],
            )
            response = self._client.call_api(*request, _request_timeout=TIMEOUT_SECONDS)
            text = response.read()
        except (HTTPError, OSError, client.ApiException, config.ConfigException) as error:
            raise OutageError(f"Kubernetes does not answer: {error}") from None
        try:
            reply: Object = json.loads(text)
        except ValueError:
            raise RejectedError(response.status, f"the reply to {path} is not JSON") from None
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise RejectedError(response.status, reply.get("message", path))
        return reply

    @cached_property
    def _client(self) -> client.ApiClient:
        given, found = self._settings, client.Configuration()
        try:
            if not (given.kubeconfig or given.context) and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(found)
            else:
                file = given.kubeconfig and str(given.kubeconfig)
                config.load_kube_config(file, given.context, found, persist_config=False)
        except (config.ConfigException, OSError, yaml.YAMLError, TypeError, ValueError) as error:
            # A YAML error quotes the line, which may hold a token.
            why = "it is not YAML" if isinstance(error, yaml.YAMLError) else str(error).rstrip(".")
            raise OutageError(
                f"Cannot use {given.kubeconfig or 'the default Kubernetes configuration'}: {why}. "
                "Check kubernetes.kubeconfig and kubernetes.context."
            ) from None
        found.retries = 1
        return client.ApiClient(found)


def wait_for(is_done: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + WAIT_SECONDS
    while not (done := is_done()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return done


def _path(resource: str, namespace: str = "", *rest: str) -> str:
    group = GROUPS[resource]
    root = f"/apis/{group}/{_VERSIONS.get(group, 'v1')}" if group else "/api/v1"
    return "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", resource, *rest]))
