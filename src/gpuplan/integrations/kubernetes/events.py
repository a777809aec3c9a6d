"""Telling a workload's owner what gpuplan does with it, in Events that `kubectl describe` shows."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from hashlib import sha256
from http import HTTPStatus
from typing import NamedTuple

from gpuplan.ingest.description import asked_priority
from gpuplan.integrations.kubernetes.api import KubernetesApi, RejectedError
from gpuplan.integrations.kubernetes.job_specs import spec_of
from gpuplan.integrations.kubernetes.objects import Object, timestamp
from gpuplan.integrations.kubernetes.resources import EVENTS
from gpuplan.integrations.kubernetes.workloads import Workloads
from gpuplan.integrations.kubernetes.workloads.interface import Workload
from gpuplan.model.errors import OutageError
from gpuplan.model.jobs import JobSpec
from gpuplan.model.units import MINUTE
from gpuplan.model.wording import NEVER

# A waiting workload's Event is changed no more often than the first, and renewed before it expires.
CHANGE_SECONDS, RENEW_SECONDS = 5 * MINUTE, 30 * MINUTE
LONGEST_MESSAGE = 1024
WARNINGS = {"CannotFit", "NotPlanned", "PriorityCapped", "Stopped", "Withdrawn"}

log = logging.getLogger(__name__)


class Notice(NamedTuple):
    """The reason and the message of an Event."""

    reason: str
    message: str


class EventWriter:
    """Queues Events, and writes them when there is time. One that cannot be written is dropped."""

    def __init__(self, api: KubernetesApi) -> None:
        self._api = api
        self._urgent: list[Object] = []
        self._queued: dict[str, Object] = {}
        # By workload's uid: when it was last looked at, when it was last told, and what.
        self._told: dict[str, tuple[float, float, list[Notice]]] = {}

    def happened(self, workload: Workload, notice: Notice) -> None:
        """Tell of an action. Whatever is said of its wait afterwards is news."""
        self._urgent.append(_event(workload, notice, str(time.time())))
        if notice.reason == "Started" and asked_priority(workload.description):  # It may never have waited.
            self._urgent += (_event(workload, each) for each in _capped(workload, spec_of(workload)[0]))
        self._told.pop(uid := workload.subject["uid"], None)
        self._queued = {
            k: e
            for k, e in self._queued.items()
            if e["involvedObject"]["uid"] != uid or e["type"] != "Normal"
        }

    def explain_waits(
        self,
        workloads: Workloads,
        waiting: Mapping[str, JobSpec],
        faults: Mapping[str, str],
        explain: Callable[[str], str],
    ) -> None:
        """Tell each workload that waits why it does. Those of queues in shadow are told nothing."""
        now, settings, told = time.monotonic(), workloads.inventory.settings, {}
        for workload in filter(None, map(workloads.get, {**waiting, **faults})):
            queue, uid = settings.queue(workload.queue or ""), workload.subject["uid"]
            if workload.queue is None or (queue and not queue.apply):
                continue
            looked, written, before = told[uid] = self._told.get(uid, (-RENEW_SECONDS - 1, 0, []))
            has_fault, had_fault = workload.id in faults, any(n.reason == "NotPlanned" for n in before)
            if not before or has_fault != had_fault or now - looked >= CHANGE_SECONDS:
                notices = list(_notices(workload, waiting.get(workload.id), faults.get(workload.id), explain))
                if notices != before or now - written >= RENEW_SECONDS:
                    written = now
                    self._queued |= {e["metadata"]["name"]: e for e in (_event(workload, n) for n in notices)}
                told[uid] = now, written, notices
        self._told = told

    def flush(self, is_time_up: Callable[[], bool]) -> None:
        """Those of actions are all written, since the process that acted may end soon."""
        while self._urgent or (self._queued and not is_time_up()):
            event = self._urgent.pop(0) if self._urgent else self._queued.pop(next(iter(self._queued)))
            try:
                self._write(event)
            except OutageError as error:
                log.debug("An Event could not be written: %s", error)
                return

    def _write(self, event: Object) -> None:
        try:
            self._api.create(EVENTS, event)
        except RejectedError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            self._api.patch(EVENTS, event, {key: event[key] for key in ("message", "lastTimestamp")})


def _notices(
    workload: Workload, job: JobSpec | None, fault: str | None, explain: Callable[[str], str]
) -> Iterator[Notice]:
    if fault:
        yield Notice("NotPlanned", fault)
    elif job and job.managed and (text := explain(job.id).strip()):
        yield Notice("CannotFit" if text.startswith(NEVER) else "Waiting", text)
    yield from _capped(workload, job)


def _capped(workload: Workload, job: JobSpec | None) -> Iterator[Notice]:
    if job and job.managed and (asked := asked_priority(workload.description)) > job.priority:
        yield Notice(
            "PriorityCapped",
            f"It asked for priority {asked:g}, and team {job.team} may have at most {job.priority:g}.",
        )


def _event(workload: Workload, notice: Notice, occasion: str = "") -> Object:
    """Without an `occasion`, it takes the place of the workload's last Event of that reason."""
    subject, now = workload.subject | {"namespace": workload.namespace}, timestamp(time.time())
    digest = sha256(f"{subject['uid']} {notice.reason} {occasion}".encode()).hexdigest()[:16]
    return {
        "metadata": {"namespace": workload.namespace, "name": f"gpuplan.{digest}"},
        "involvedObject": subject,
        "type": "Warning" if notice.reason in WARNINGS else "Normal",
        "reason": notice.reason,
        "message": notice.message[:LONGEST_MESSAGE],
        "source": {"component": "gpuplan"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
