"""The kinds of service that gpuplan can scale. `interface` says what each must do."""

from gpuplan.config.services import ServiceKind, ServiceSettings
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import UNREADABLE
from gpuplan.integrations.kubernetes.services.deployment import Deployment
from gpuplan.integrations.kubernetes.services.inferenceservice import InferenceService
from gpuplan.integrations.kubernetes.services.interface import Service
from gpuplan.integrations.kubernetes.services.leaderworkerset import LeaderWorkerSet
from gpuplan.integrations.kubernetes.services.statefulset import StatefulSet

KINDS: dict[ServiceKind, type[Service]] = {
    "Deployment": Deployment,
    "StatefulSet": StatefulSet,
    "LeaderWorkerSet": LeaderWorkerSet,
    "InferenceService": InferenceService,
}


def find(settings: ServiceSettings, inventory: Inventory) -> Service | str:
    """The service, or else why there is nothing to scale."""
    try:
        return KINDS[settings.kind].find(settings, inventory)
    except UNREADABLE as error:
        return f"{settings.kind} {settings.deployment} cannot be read ({error!r:.200})"


def plannable(settings: ServiceSettings, inventory: Inventory) -> Service | str:
    """The service if it matches its settings, or else why it cannot be planned."""
    service = find(settings, inventory)
    return service if isinstance(service, str) else service.mismatch or service


def services_of(inventory: Inventory) -> tuple[list[Service], list[str]]:
    """The services that can be planned, and a warning for each of the others."""
    services, warnings = [], []
    for settings in inventory.settings.services:
        if isinstance(found := plannable(settings, inventory), str):
            warnings.append(f"Service {settings.name} is not planned: {found}.")
        else:
            services.append(found)
    return services, warnings
