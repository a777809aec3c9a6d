"""What the rivals share: services are scaled to a target, with no regard to risk."""

from collections.abc import Callable
from dataclasses import replace

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.control.ledger import Ledger
from gpuplan.control.memory import Memory
from gpuplan.control.policy import Decision
from gpuplan.domain.snapshot import Snapshot


def scale_services(
    settings: Settings,
    snapshot: Snapshot,
    memory: Memory,
    target: Callable[[ServiceSettings], int] = lambda service: service.max_gpus,
) -> Ledger:
    same_step = memory.step_start == settings.step_start(snapshot.time)
    ledger = Ledger(settings, snapshot, memory.swaps_spent if same_step else {}, warming={})
    for scale in (ledger.shrink, ledger.grow):
        for service in settings.services:
            scale(service, target(service))
    return ledger


def decide(settings: Settings, snapshot: Snapshot, memory: Memory, ledger: Ledger) -> Decision:
    step_start = settings.step_start(snapshot.time)
    return Decision(
        ledger.actions(), replace(memory, step_start=step_start, swaps_spent=ledger.swaps_spent())
    )
