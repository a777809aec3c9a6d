"""The whole installation at a glance."""

from gpuplan.config.settings import Settings
from gpuplan.domain.units import MINUTE, Instant
from gpuplan.reporting.status import Pulse, ServiceView, Status
from gpuplan.runtime.modes import modes_of
from gpuplan.runtime.status.jobs import LiveJobs
from gpuplan.runtime.status.source import NotStartedError, Source, open_source
from gpuplan.runtime.status.steps import service_steps, steps_as_times
from gpuplan.storage import switch


def read_status(settings: Settings, now: Instant) -> Status:
    try:
        with open_source(settings, now) as source:
            return status_of(source)
    except NotStartedError:
        return _not_started(read_vitals(settings, now))


def status_of(source: Source) -> Status:
    status = read_vitals(source.settings, source.now)
    return _with_plan(status, source) if source.states else _not_started(status)


def _not_started(status: Status) -> Status:
    return status.model_copy(update={"warnings": [str(NotStartedError())]})


def read_vitals(settings: Settings, now: Instant) -> Status:
    """The part that needs no database."""
    position = switch.position(settings.state_dir)
    return Status(
        time=now,
        mode=modes_of(settings)[0] if position == "running" else position,
        synthetic=not settings.managers,
        planner=_pulse(settings, "planner", now),
        watchdog=_pulse(settings, "watchdog", now),
    )


def _pulse(settings: Settings, name: switch.Pulse, now: Instant) -> Pulse:
    beat = switch.last_beat(settings.state_dir, name)
    patience = settings.schedule.watchdog_minutes * MINUTE
    return Pulse(last_beat=beat, alive=beat is not None and now - beat <= patience)


def _with_plan(status: Status, source: Source) -> Status:
    basis, solve = source.state.basis, source.journal.last_solve()
    known = {
        "cycle": basis.snapshot.time,
        "solve": solve and solve.time,
        "gap": solve and solve.gap,
        "gpus": sum(node.gpus for node in basis.snapshot.nodes),
        "services": _services(source),
        "jobs": LiveJobs(source.state, source.mode).all(),
        "warnings": [*_alarms(status), *map(steps_as_times(basis), basis.warnings)],
    }
    return status.model_copy(update=known)


def _alarms(status: Status) -> list[str]:
    alarms = []
    if not status.planner.alive:
        alarms.append("The planner is silent, so this may be out of date. Start it with `gpuplan up`.")
    if status.mode in ("apply", "paused") and not (status.watchdog.alive or status.synthetic):
        alarms.append("No watchdog would release held jobs if the planner died. Run `gpuplan watchdog`.")
    return alarms


def _services(source: Source) -> list[ServiceView]:
    settings, basis = source.settings, source.state.basis
    applied = {service.name for service in settings.services if service.apply or not settings.managers}
    return [
        ServiceView(
            name=name,
            control=source.mode if name in applied else "shadow",
            gpus=sum(basis.snapshot.holdings[name].values()),
            saturated=name in basis.snapshot.saturated,
            demand_known=name not in basis.snapshot.blind,
            now=steps[0],
            peak=max(steps, key=lambda step: step.p90),
        )
        for name, steps in service_steps(source).items()
    ]
