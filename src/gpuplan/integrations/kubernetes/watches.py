"""A client that keeps what it has listed up to date by watching it, and so can wait for a change."""

import json
import logging
import time
from http import HTTPStatus
from threading import Event, Lock, Thread

from gpuplan.config.connections import KubernetesSettings
from gpuplan.integrations.kubernetes.api import READ_SECONDS, KubernetesApi, slimmed
from gpuplan.integrations.kubernetes.objects import UNREADABLE, Object, uid_of
from gpuplan.integrations.kubernetes.resources import PODS, Resource
from gpuplan.model.errors import OutageError

# Each watch is renewed this often, so a connection that has died in silence is soon noticed.
RENEW_SECONDS = 30
# A watch that the server refuses is not asked for again this soon.
REFUSED_SECONDS = 60

log = logging.getLogger(__name__)


class WatchingApi(KubernetesApi):
    """A client that answers `items` from memory, once `watch` has been called.

    If a watch fails or is forbidden, its resource is listed again when it is next asked for.
    """

    def __init__(self, settings: KubernetesSettings) -> None:
        super().__init__(settings)
        self.changed = Event()
        self._is_watching, self._lock = False, Lock()
        self._watched: dict[Resource, dict[str, Object]] = {}
        self._refused_until: dict[Resource, float] = {}

    def watch(self) -> None:
        self._is_watching = True

    def close(self) -> None:
        """Each watch ends at its next event or renewal."""
        self._is_watching = False

    def items(self, resource: Resource) -> list[Object]:
        with self._lock:
            if self._is_watching and resource in self._watched:
                return list(self._watched[resource].values())
        items, version = self._list(resource)
        if self._is_watching and version and time.monotonic() >= self._refused_until.get(resource, 0):
            self._watched[resource] = {uid_of(obj): obj for obj in items}
            Thread(target=self._follow, args=[resource, version], daemon=True).start()
        return items

    def _seen(self, resource: Resource, obj: Object) -> Object:
        """What gpuplan has just written must show at once, though its event is still on the way."""
        with self._lock:
            known = self._watched.get(resource, {})
            if obj.get("kind") == resource.kind and uid_of(obj) in known:
                _keep_newer(known, obj)
        return slimmed(obj)

    def _follow(self, resource: Resource, version: str) -> None:
        try:
            while self._is_watching:
                version = self._stream(resource, version)
        except (OutageError, *UNREADABLE) as error:
            log.debug("The watch of %s has ended: %s", resource.plural, error)
        finally:
            with self._lock:
                del self._watched[resource]

    def _stream(self, resource: Resource, version: str) -> str:
        """Take in events until the server ends the watch. Returns the version that has been reached."""
        query = {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": RENEW_SECONDS,
        }
        with (
            self._request("GET", resource.path(), None, query, RENEW_SECONDS + READ_SECONDS) as reply,
            reply.response as lines,
        ):
            if reply.status == HTTPStatus.FORBIDDEN:
                self._refused_until[resource] = time.monotonic() + REFUSED_SECONDS
            for event in map(json.loads, lines):
                if event.get("type", "ERROR") == "ERROR" or not self._is_watching:
                    raise OutageError(str(event)[:200])
                version = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    self._take_in(resource, slimmed(event["object"]), event["type"] == "DELETED")
        return version

    def _take_in(self, resource: Resource, obj: Object, is_deleted: bool) -> None:
        matters = resource != PODS or _may_have_gpus(obj)
        with self._lock:
            if not is_deleted:
                _keep_newer(self._watched[resource], obj)
            elif self._watched[resource].pop(uid_of(obj), None) and matters:
                self._deleted.append((time.monotonic(), resource, obj))
        if matters:
            self.changed.set()


def _keep_newer(known: dict[str, Object], obj: Object) -> None:
    other = known.get(uid_of(obj), obj)
    if int(obj["metadata"]["resourceVersion"]) >= int(other["metadata"]["resourceVersion"]):
        known[uid_of(obj)] = obj


def _may_have_gpus(pod: Object) -> bool:
    """Whether it asks for any device. Other pods come and go all the time, and can wait for the next poll."""
    limits = (container.get("resources", {}).get("limits", {}) for container in pod["spec"]["containers"])
    return "resourceClaims" in pod["spec"] or any("/" in name for names in limits for name in names)
