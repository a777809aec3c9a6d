"""The API server, through the official client. Replies stay plain JSON, as the client's models are slow."""

import json
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from http import HTTPStatus
from typing import Any

import yaml
from urllib3.exceptions import HTTPError

from gpuplan.config.connections import KubernetesSettings
from gpuplan.integrations.kubernetes.objects import Object, key_of, uid_of
from gpuplan.integrations.kubernetes.resources import Resource
from gpuplan.model.errors import GpuplanError, OutageError
from gpuplan.model.units import MINUTE

CONNECT_SECONDS, READ_SECONDS = 3, 20
# How long a call waits for Kubernetes' own controllers. What is unfinished then, the next cycle finishes.
WAIT_SECONDS = 2.0
# Deleted objects are remembered for longer than the history reads back.
DELETED_SECONDS, MOST_DELETED = 30 * MINUTE, 10_000
PAGE, TRIES, CONNECTIONS = 2000, 5, 64


class ActionRefusedError(GpuplanError):
    """gpuplan finds that it cannot carry out one action. The cycle's other actions go ahead."""


class RejectedError(OutageError):
    """The API server answered a request with an error status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes refused ({status}): {message}")
        self.status = status


class KubernetesApi:
    """A client of the API server. An object is named by its resource and its key, `namespace/name`."""

    def __init__(self, settings: KubernetesSettings) -> None:
        self._settings = settings
        self._deleted: deque[tuple[float, Resource, Object]] = deque(maxlen=MOST_DELETED)

    def items(self, resource: Resource) -> list[Object]:
        """Its objects in every namespace. There are none if its definition is not installed."""
        return self._list(resource)[0]

    def deleted(self, resource: Resource) -> list[Object]:
        """The last state of each of its objects that this client has lately deleted, or seen deleted."""
        since = time.monotonic() - DELETED_SECONDS
        return [obj for at, of, obj in self._deleted.copy() if at > since and of == resource]

    def get(self, resource: Resource, key: str) -> Object | None:
        try:
            return self._seen(resource, self.call("GET", resource.path(*key.split("/", 1))))
        except RejectedError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def create(self, resource: Resource, obj: Object) -> Object:
        return self.call("POST", resource.path(obj.get("metadata", {}).get("namespace", "")), obj)

    def patch(self, resource: Resource, obj: Object, change: Object, part: str = "") -> Object:
        """A JSON merge patch. A field that the server does not know is refused, and not quietly dropped."""
        reply = self.call("PATCH", _path_of(resource, obj, part), change, {"fieldValidation": "Strict"})
        return self._seen(resource, reply)

    def edit(
        self, resource: Resource, obj: Object, change: Callable[[Object], None], part: str = ""
    ) -> Object:
        """Store what `change` does to a copy of the object. If that is out of date, it is read again."""
        for _ in range(TRIES):
            change(edited := deepcopy(obj))
            if not (patch := _merge_patch(obj, edited)):
                return obj
            patch.setdefault("metadata", {})["resourceVersion"] = obj["metadata"]["resourceVersion"]
            try:
                return self.patch(resource, obj, patch, part)
            except RejectedError as error:
                if error.status != HTTPStatus.CONFLICT:
                    raise
            fresh = self.get(resource, key_of(obj))
            if fresh is None or uid_of(fresh) != uid_of(obj):
                raise ActionRefusedError("it was deleted")
            obj = fresh
        raise ActionRefusedError("something else keeps changing it")

    def delete(self, resource: Resource, obj: Object) -> None:
        """Delete this very object, and not another that has taken its name."""
        last = self.call("DELETE", _path_of(resource, obj), {"preconditions": {"uid": uid_of(obj)}})
        self._deleted.append((time.monotonic(), resource, self._seen(resource, last)))

    def call(self, method: str, path: str, body: Object | None = None, query: Object | None = None) -> Object:
        with self._request(method, path, body, query or {}, READ_SECONDS) as response:
            text = response.read()
        try:
            reply: Object = json.loads(text)
        except ValueError:
            raise RejectedError(response.status, f"the reply to {path} is not JSON") from None
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise RejectedError(response.status, reply.get("message", path))
        return reply

    def _list(self, resource: Resource) -> tuple[list[Object], str | None]:
        """Its objects, and the version from which a watch goes on."""
        items: list[Object] = []
        query = {"limit": str(PAGE)}
        while True:
            try:
                page = self.call("GET", resource.path(), query=query)
            except RejectedError as error:
                if error.status == HTTPStatus.NOT_FOUND and resource.is_custom:
                    return [], None
                raise
            items += map(slimmed, page["items"])
            if not page["metadata"].get("continue"):
                return items, page["metadata"]["resourceVersion"]
            query["continue"] = page["metadata"]["continue"]

    def _seen(self, resource: Resource, obj: Object) -> Object:
        """Every object that a request returns passes through here."""
        return slimmed(obj)

    @contextmanager
    def _request(
        self, method: str, path: str, body: Object | None, query: Object, seconds: float
    ) -> Iterator[Any]:
        # It takes a second to load, and reading files needs none of it.
        from kubernetes import client, config

        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            request = self._client.param_serialize(
                method,
                path,
                query_params=list(query.items()),
                header_params={"Accept": "application/json", "Content-Type": kind},
                body=body,
                auth_settings=["BearerToken"],
            )
            yield self._client.call_api(*request, _request_timeout=(CONNECT_SECONDS, seconds))
        except (HTTPError, OSError, client.ApiException, config.ConfigException) as error:
            raise OutageError(f"Kubernetes does not answer: {error}") from None

    @cached_property
    def _client(self) -> Any:
        from kubernetes import client, config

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
        found.retries, found.connection_pool_maxsize = 1, CONNECTIONS
        return client.ApiClient(found)


def wait_for(is_done: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + WAIT_SECONDS
    while not (done := is_done()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return done


def slimmed(obj: Object) -> Object:
    """The object without its record of who wrote each field, which is about half of it."""
    obj.get("metadata", {}).pop("managedFields", None)
    return obj


def _path_of(resource: Resource, obj: Object, part: str = "") -> str:
    return resource.path(*key_of(obj).split("/", 1), part)


def _merge_patch(old: Object, new: Object) -> Object:
    patch: Object = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        if value != (earlier := old.get(key)):
            is_nested = isinstance(value, dict) and isinstance(earlier, dict)
            patch[key] = _merge_patch(old[key], value) if is_nested else value
    return patch
