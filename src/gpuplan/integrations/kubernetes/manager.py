"""Kubernetes as a `ClusterManager`."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial

from gpuplan.config.connections import KubernetesSettings
from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import CheckResult, Documents, ReleaseResult, SteeringResult
from gpuplan.integrations.kubernetes.actions import ActionRunner
from gpuplan.integrations.kubernetes.api import ActionRefusedError, RejectedError
from gpuplan.integrations.kubernetes.attempts import ended_attempts
from gpuplan.integrations.kubernetes.checks import check
from gpuplan.integrations.kubernetes.closures import closing
from gpuplan.integrations.kubernetes.events import EventWriter
from gpuplan.integrations.kubernetes.moves import Moves
from gpuplan.integrations.kubernetes.objects import Object, uid_of
from gpuplan.integrations.kubernetes.release import release
from gpuplan.integrations.kubernetes.resources import NODES, Resource
from gpuplan.integrations.kubernetes.snapshot import KubernetesSnapshotBuilder
from gpuplan.integrations.kubernetes.start_stop import follow_up
from gpuplan.integrations.kubernetes.watches import WatchingApi
from gpuplan.integrations.kubernetes.workloads import Workloads
from gpuplan.model.cluster import Maintenance
from gpuplan.model.jobs import Attempt
from gpuplan.model.snapshot import Action, Refusal, Snapshot
from gpuplan.model.spot import kept_off_spot
from gpuplan.model.units import Instant

# How long a cycle may spend on Events. The rest are written while the event loop waits.
EVENT_SECONDS = 0.1


class Kubernetes:
    """The `ClusterManager` of Kubernetes' pools. It lists objects, and from the first `wait` watches them.

    It keeps its `moves` in the `journal`, and begins them only if it `may_wait` for a later look.
    """

    def __init__(
        self,
        settings: Settings,
        read_only: bool = False,
        journal: Documents | None = None,
        may_wait: bool = False,
    ) -> None:
        own = settings.kubernetes or KubernetesSettings()
        self._settings, self._api, self._grace = settings, WatchingApi(own), own.start_grace_seconds
        self._observed_at, self._read_only = 0.0, read_only
        self._events, self._read_moves = EventWriter(self._api), partial(Moves, journal, may_wait)
        self._last = Snapshot(0, (), (), (), {})

    def observe(self, now: Instant) -> Snapshot:
        """Take a snapshot. Unless it is read-only, it also follows up on starts and moves."""
        self._api.changed.clear()
        workloads, self._observed_at = self._read(), now
        warnings = [] if self._read_only else follow_up(self._api, workloads, now, self._grace)
        if (moves := self._read_moves()).under_way and not self._read_only:
            warnings += moves.finish(self._api, workloads, now)
            workloads = self._read()
        self._last = self._snapshot(workloads, now, moves)
        return replace(self._last, warnings=[*self._last.warnings, *warnings])

    def observe_if_closed(
        self, wanted: Sequence[Maintenance], withdrawn: Sequence[Maintenance], now: Instant
    ) -> Snapshot:
        nodes, change = deepcopy(self._api.items(NODES)), closing(wanted, withdrawn, now)
        for node in nodes:
            change(node)
        workloads = Workloads(self._settings, lambda kind: nodes if kind == NODES else self._api.items(kind))
        return self._snapshot(workloads, now, self._read_moves())

    def close_nodes(
        self, wanted: Sequence[Maintenance], withdrawn: Sequence[Maintenance], now: Instant
    ) -> None:
        change = closing(wanted, withdrawn, now)
        for node in self._api.items(NODES):
            self._api.edit(NODES, node, change)

    def ended_since(self, since: Instant, until: Instant = math.inf) -> Sequence[Attempt]:
        def with_deleted(resource: Resource) -> list[Object]:
            return list(
                {
                    uid_of(obj): obj for obj in (*self._api.deleted(resource), *self._api.items(resource))
                }.values()
            )

        ended = ended_attempts(Workloads(self._settings, with_deleted), int(since))
        return [attempt for attempt in ended if (attempt.ended or 0) <= until]

    def apply(self, actions: Sequence[Action]) -> Sequence[Refusal]:
        if not actions:
            return []
        moves = self._read_moves()
        return ActionRunner(self._api, self._read, self._events, moves, self._now(), self._grace).run(actions)

    def steer(
        self, order: Sequence[str], explain: Callable[[str], str], kept: Collection[str] = ()
    ) -> SteeringResult:
        """See to the workloads that the cycle has left waiting, and tell their owners why."""
        workloads, warnings = self._read(), []
        waiting = {job.id: job for job in self._last.waiting}
        held = [each for each in workloads.unfinished() if each.id in waiting and each.is_suspended]
        # One that has become gpuplan's since the snapshot has yet to have its chance.
        passed_over = [each for each in held if each.is_applied and waiting[each.id].managed]
        for kind in workloads.kinds:
            try:
                kind.hold_back(self._api, [each for each in passed_over if isinstance(each, kind)])
            except (RejectedError, ActionRefusedError) as error:
                warnings.append(f"{kind.name} could not be told which jobs wait: {error}")
        self._events.explain_waits(
            workloads, {each.id: waiting[each.id] for each in held}, self._last.unplanned, explain
        )
        deadline = time.monotonic() + EVENT_SECONDS
        self._events.flush(lambda: time.monotonic() > deadline)
        return SteeringResult(warnings=warnings)

    def wait(self, least: float, most: float) -> None:
        """Wait for `least` seconds, and then until something changes, but no longer than `most` in all."""
        self._api.watch()
        began = time.monotonic()

        def is_over() -> bool:
            return time.monotonic() - began >= (least if self._api.changed.is_set() else most)

        self._events.flush(is_over)
        time.sleep(max(began + least - time.monotonic(), 0))
        self._api.changed.wait(max(began + most - time.monotonic(), 0))

    def close(self) -> None:
        self._api.close()

    def release(self) -> ReleaseResult:
        return release(self._api, self._read, self._now())

    def check(self) -> list[CheckResult]:
        return check(self._api, self._settings)

    def _snapshot(self, workloads: Workloads, now: Instant, moves: Moves) -> Snapshot:
        seen = KubernetesSnapshotBuilder(workloads, now, self._grace, moves).snapshot()
        return kept_off_spot(seen, workloads.inventory.nodes.spot, self._settings.may_stop)

    def _read(self) -> Workloads:
        return Workloads(self._settings, self._api.items)

    def _now(self) -> Instant:
        """Nothing is noted as done before the observation that it was decided on."""
        return max(time.time(), self._observed_at)
