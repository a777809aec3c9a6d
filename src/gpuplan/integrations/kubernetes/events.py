"""Telling a workload's owner what gpuplan does with it, in Events that `kubectl describe` shows."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from enum import StrEnum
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

# How often a waiting workload's Event may change, and how often it is written again so as not to expire.
CHANGE_SECONDS, RENEW_SECONDS = 5 * MINUTE, 30 * MINUTE
LONGEST_MESSAGE = 1024

log = logging.getLogger(__name__)


class EventReason(StrEnum):
    """The reasons of the Events that gpuplan writes on jobs. It writes none in a queue that is in shadow."""

    WAITING = "Waiting"
    """When the job should start, and what it waits for. This changes every five minutes at most."""
    CANNOT_FIT = "CannotFit"
    """The job can never fit, and why."""
    NOT_PLANNED = "NotPlanned"
    """Why gpuplan leaves the job alone, such as a misspelt queue or a selector that matches no node."""
    PRIORITY_CAPPED = "PriorityCapped"
    """The priority that the job asked for, and the most that its team may have."""
    STARTED = "Started"
    """The job's nodes, and why it was chosen."""
    STOPPED = "Stopped"
    """Why the job was stopped."""
    WITHDRAWN = "Withdrawn"
    """Why the job's start failed, and was taken back."""


class EventText(NamedTuple):
    """The reason and the message of an Event."""

    reason: EventReason
    message: str


class EventWriter:
    """Queues Events, and writes them when there is time. One that cannot be written is dropped."""

    def __init__(self, api: KubernetesApi) -> None:
        self._api = api
        self._urgent: list[Object] = []
        self._queued: dict[str, Object] = {}
        # By workload's uid: when it was last looked at, when it was last told, and what.
        self._told: dict[str, tuple[float, float, list[EventText]]] = {}

    def happened(self, workload: Workload, text: EventText) -> None:
        """Queue the Event of an action, and forget what the workload was told of its wait."""
        self._urgent.append(_event(workload, text, str(time.time())))
        if text.reason is EventReason.STARTED and asked_priority(workload.description):
            # It may never have waited, and so not have been told of the cap.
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
            has_fault = workload.id in faults
            had_fault = any(each.reason is EventReason.NOT_PLANNED for each in before)
            if not before or has_fault != had_fault or now - looked >= CHANGE_SECONDS:
                texts = list(_texts(workload, waiting.get(workload.id), faults.get(workload.id), explain))
                if texts != before or now - written >= RENEW_SECONDS:
                    written = now
                    self._queued |= {e["metadata"]["name"]: e for e in (_event(workload, n) for n in texts)}
                told[uid] = now, written, texts
        self._told = told

    def flush(self, is_time_up: Callable[[], bool]) -> None:
        """Write Events until time is up. Those of actions are all written, as the process may end soon."""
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


def _texts(
    workload: Workload, job: JobSpec | None, fault: str | None, explain: Callable[[str], str]
) -> Iterator[EventText]:
    if fault:
        yield EventText(EventReason.NOT_PLANNED, fault)
    elif job and job.managed and (why := explain(job.id).strip()):
        yield EventText(EventReason.CANNOT_FIT if why.startswith(NEVER) else EventReason.WAITING, why)
    yield from _capped(workload, job)


def _capped(workload: Workload, job: JobSpec | None) -> Iterator[EventText]:
    if job and job.managed and (asked := asked_priority(workload.description)) > job.priority:
        yield EventText(
            EventReason.PRIORITY_CAPPED,
            f"It asked for priority {asked:g}, and team {job.team} may have at most {job.priority:g}.",
        )


def _event(workload: Workload, text: EventText, occasion: str = "") -> Object:
    """An Event. Without an `occasion`, it replaces the workload's last Event of that reason."""
    subject, now = workload.subject | {"namespace": workload.namespace}, timestamp(time.time())
    digest = sha256(f"{subject['uid']} {text.reason} {occasion}".encode()).hexdigest()[:16]
    return {
        "metadata": {"namespace": workload.namespace, "name": f"gpuplan.{digest}"},
        "involvedObject": subject,
        "type": "Normal" if text.reason in (EventReason.WAITING, EventReason.STARTED) else "Warning",
        "reason": text.reason.value,
        "message": text.message[:LONGEST_MESSAGE],
        "source": {"component": "gpuplan"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
