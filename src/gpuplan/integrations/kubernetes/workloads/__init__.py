"""The kinds of workload that gpuplan can start and stop. `interface` says what each must do.

A kind is a subclass of `Workload` that has a `name`. It is found here, so nothing else needs to list it.
Its docstring is shown in the manual's Kubernetes reference.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from gpuplan.config.settings import Settings
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import Object, controller_of, is_gated, uid_of
from gpuplan.integrations.kubernetes.recorded_attempts import recorded_attempts
from gpuplan.integrations.kubernetes.resources import JOBS, PODS, Resource
from gpuplan.integrations.kubernetes.workloads.interface import Workload
from gpuplan.model.errors import InputError


@cache
def every_kind() -> dict[str, type[Workload]]:
    modules = (
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    )
    classes = (value for module in modules for value in vars(module).values() if isinstance(value, type))
    return {kind.name: kind for kind in classes if issubclass(kind, Workload) and hasattr(kind, "name")}


def kinds_of(settings: Settings) -> list[type[Workload]]:
    """The kinds that are switched on."""
    names = settings.kubernetes.kinds if settings.kubernetes else ()
    if unknown := [name for name in names if name not in every_kind()]:
        raise InputError(
            f"kubernetes.kinds: '{unknown[0]}' is not known; choose from {', '.join(every_kind())}."
        )
    return [every_kind()[name] for name in dict.fromkeys(names)]


@cache
def _makers_of_jobs() -> set[str]:
    return {kind.resource.kind for kind in every_kind().values() if JOBS in kind.parts}


def owners_of(kinds: Sequence[type[Workload]]) -> list[Resource]:
    """The resources through which pods are traced to their owners. Jobs are read even if only observed."""
    owners = (each for kind in kinds if kind.owns_pods for each in (kind.resource, *kind.parts))
    return list(dict.fromkeys([*owners, JOBS]))


class Workloads:
    """The workloads of the kinds that are switched on. One that is part of another is left out."""

    def __init__(self, settings: Settings, read: Callable[[Resource], Sequence[Object]]) -> None:
        self.kinds = kinds_of(settings)
        self.inventory = Inventory(settings, read, owners_of(self.kinds))
        found = [workload for kind in self.kinds for workload in kind.find(self.inventory)]
        held = {
            uid_of(pod) for each in found if each.resource is PODS for pod in each.all_pods if _is_held(pod)
        }
        found = [each for each in found if not _only_makes(each, held)]
        self._parts = {uid_of(part) for each in found for _, part in each.owned if part is not each.obj}
        self._all = [workload for workload in found if not self._is_part(workload)]
        self._by_id = {workload.id: workload for workload in self._all if not workload.has_ended}

    def __iter__(self) -> Iterator[Workload]:
        return iter(self._all)

    def unfinished(self) -> list[Workload]:
        return list(self._by_id.values())

    def get(self, job_id: str) -> Workload | None:
        """The workload with that id, unless it is over."""
        return self._by_id.get(job_id)

    def _is_part(self, workload: Workload) -> bool:
        """The Jobs of a JobSet are no jobs of their own, even if that kind is switched off."""
        if workload.resource == JOBS and controller_of(workload.obj).get("kind") in _makers_of_jobs():
            return True
        return uid_of(workload.obj) in self._parts


def _is_held(pod: Object) -> bool:
    return is_gated(pod["spec"]) or bool(recorded_attempts(pod))


def _only_makes(workload: Workload, held: set[str]) -> bool:
    """Whether it runs without gpuplan, and makes pods that gpuplan holds. Those are then the jobs.

    Its own label says nothing, since a Job with no labels is given those of its template.
    """
    if not (held and workload.owns_pods and any(uid_of(pod) in held for pod in workload.all_pods)):
        return False
    return not (workload.is_suspended or recorded_attempts(workload.obj))
