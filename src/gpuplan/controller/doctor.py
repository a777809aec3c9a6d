"""The checks of `gpuplan doctor`. Each part is checked, whatever state the others are in."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from gpuplan.config.settings import Settings
from gpuplan.controller.supervision.servers import require_prefect, use_own_prefect
from gpuplan.environment import MLFLOW_TIMEOUTS
from gpuplan.ingest.capacity_advice import capacity_advice
from gpuplan.integrations.interface import CheckResult
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import MINUTE
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History
from gpuplan.storage.journal import Journal
from gpuplan.storage.presence import is_planner_present
from gpuplan.storage.renaming import Renaming, recent_renaming
from gpuplan.storage.shared_state import exchange, is_loop_beating, with_database
from gpuplan.storage.state_folder import as_ever_applied, last_beat, position, writable_folder

# The watchdog beats every ten seconds, unless it is waiting for a manager.
WATCHDOG_SILENCE = 2 * MINUTE

Check = Callable[[Settings], Iterable[CheckResult]]


def run_checks(settings: Settings, config: Path = Path()) -> Iterator[tuple[str, list[CheckResult]]]:
    """Check each part that the configuration uses, and yield its name with what was found."""
    checks: list[tuple[str, object, Check]] = [
        ("Configuration", True, _configuration),
        ("State folder", True, _state_folder),
        ("Database", True, _database),
        ("Slurm", settings.slurm, _slurm),
        ("Kubernetes", settings.kubernetes, _kubernetes),
        ("Prometheus", settings.prometheus, _prometheus),
        ("Prefect", settings.prefect.url, partial(_prefect, config)),
        ("MLflow", settings.mlflow.url, _mlflow),
        ("Workers", not settings.prefect.schedules, _workers),
        ("Watchdog", settings.managers and set(_applied(settings)) - settings.ranked_queues, _watchdog),
    ]
    for subject, is_used, check in checks:
        if not is_used:
            continue
        findings: list[CheckResult] = []
        try:
            findings.extend(check(settings))
        except GpuplanError as error:  # Its message holds the fix.
            findings.append(CheckResult("error", str(error)))
        except Exception as error:  # Whatever a client library raises, the other checks must still run.
            what = f"The check failed ({type(error).__name__}: {str(error)[:300]})."
            fix = f"Check {subject}'s settings, and that it is running."
            findings.append(CheckResult("error", what, fix))
        yield subject, findings


def _applied(settings: Settings) -> list[str]:
    return [q.name for q in settings.queues if q.apply] + [s.name for s in settings.services if s.apply]


def _configuration(settings: Settings) -> Iterator[CheckResult]:
    if not settings.managers:
        what = "It is valid. It names neither slurm nor kubernetes, so the cluster is simulated."
        yield CheckResult("ok", what)
        return
    applied = ", ".join(_applied(settings))
    scope = f"applies to {applied}" if applied else "all in shadow"
    yield CheckResult("ok", f"It is valid, and {scope}.")
    if not settings.queues:
        what = "No queue is listed, so jobs are only observed."
        yield CheckResult("warning", what, "List one under queues.")
    if settings.services and not settings.prometheus:
        what = "The services' demand is unknown, so they lend nothing."
        yield CheckResult("warning", what, "Set prometheus.url.")


def _state_folder(settings: Settings) -> Iterator[CheckResult]:
    yield CheckResult("ok", f"{writable_folder(settings.state_dir)} is writable.")
    if settings.database.url:
        with suppress(GpuplanError):  # The switch may have been set from another machine.
            with_database(settings.database.url, lambda engine: exchange(engine, settings.state_dir))
    if (switch := position(settings.state_dir)) != "running":
        yield CheckResult("warning", f"gpuplan is {switch}, so it applies nothing.", "Run `gpuplan resume`.")


def _database(settings: Settings) -> Iterator[CheckResult]:
    with open_database(settings) as engine:
        yield CheckResult("ok", f"It opens ({engine.dialect.name}), and its schema is current.")
        for advice in capacity_advice(History(engine, "real").demand_as_stored(), settings.services):
            yield CheckResult("warning", advice.what, advice.fix)
    if renaming := _renaming(settings):
        yield CheckResult("warning", str(renaming))


def _renaming(settings: Settings) -> Renaming | None:
    """A fault of the database is reported by its own check."""
    with suppress(GpuplanError), open_database(settings) as engine:
        return recent_renaming(Journal(engine), settings.names, time.time())
    return None


def _slurm(settings: Settings) -> list[CheckResult]:
    from gpuplan.integrations.slurm.manager import Slurm

    return Slurm(settings).check()


def _kubernetes(settings: Settings) -> Iterator[CheckResult]:
    from gpuplan.integrations.kubernetes.manager import Kubernetes

    yield from Kubernetes(settings).check()
    switched_off = sorted(set(_applied(as_ever_applied(settings))) - set(_applied(settings)))
    if switched_off and position(settings.state_dir) != "released":
        what = f"Back in shadow, but not handed back: {', '.join(switched_off)}."
        fix = "With the Helm chart, first name them in rbac.keepApplyFor, since releasing needs their rights."
        yield CheckResult("warning", what, f"Run `gpuplan release`, then `gpuplan resume`. {fix}")


def _prometheus(settings: Settings) -> list[CheckResult]:
    from gpuplan.integrations.prometheus.source import Prometheus

    return Prometheus(settings).check()


def _prefect(config: Path, settings: Settings) -> Iterator[CheckResult]:
    assert settings.prefect.url
    with TemporaryDirectory() as home:  # A fault of the state folder is not Prefect's.
        use_own_prefect(settings.prefect.url, Path(home))
        require_prefect()
        yield CheckResult("ok", f"Prefect at {settings.prefect.url} answers.")

        from gpuplan.controller.supervision.deployments import check_former_schedules, check_schedules

        yield from check_schedules(settings, config)
        if renaming := _renaming(settings):
            yield from check_former_schedules(renaming.former, config)


def _mlflow(settings: Settings) -> Iterator[CheckResult]:
    os.environ.update(MLFLOW_TIMEOUTS)  # A check stays short, even if the user allows other calls more time.
    from gpuplan.training.tracking import open_mlflow

    with open_mlflow(settings) as client:
        client.search_registered_models(max_results=1)
        own = client.get_experiment_by_name(settings.names.experiment("retrain"))
        # Until that exists, the newest experiment shows where the server would put its artifacts.
        like = [own] if own else client.search_experiments(max_results=1, order_by=["creation_time DESC"])
    yield CheckResult("ok", f"MLflow at {settings.mlflow.url} answers, and has a model registry.")
    if like and urlsplit(location := like[0].artifact_location).scheme in ("", "file"):
        what = f"Models go to {location} on each client's own disk, where no other machine finds them."
        fix = "Let the server serve artifacts, or name an object store, before the first retrain."
        yield CheckResult("warning", what, fix)


def _workers(settings: Settings) -> Iterator[CheckResult]:
    """Whether flows can run on machines that do not have this state folder."""
    in_the_folder = {
        "the simulated cluster": not settings.managers,
        "the database and the writer's lock": not settings.database.url,
        "the models": not settings.mlflow.url,
    }
    if held := [what for what, is_there in in_the_folder.items() if is_there]:
        what = f"Every worker must use this very state folder, which holds: {'; '.join(held)}."
        yield CheckResult(
            "warning", what, "For other machines, use a real cluster, database.url and mlflow.url."
        )
    else:
        yield CheckResult("ok", "They need no shared disk.")
    with open_database(settings) as engine:
        has_loop = is_planner_present(settings.state_dir) or is_loop_beating(engine, settings)
    if not has_loop and settings.schedule.watchdog_minutes * MINUTE <= settings.replan_seconds:
        what = "No event loop runs, so between replans the planner counts as silent, and a watchdog releases."
        fix = "Run `gpuplan up`, or raise schedule.watchdog_minutes above the time between replans."
        yield CheckResult("warning", what, fix)


def _watchdog(settings: Settings) -> Iterator[CheckResult]:
    beat = last_beat(settings.state_dir, "watchdog")
    if beat is not None and time.time() - beat <= WATCHDOG_SILENCE:
        yield CheckResult("ok", "It is running.")
    else:
        yield CheckResult(
            "error",
            "None is running, so held jobs and lent GPUs would stay so if the planner died.",
            "Run `gpuplan watchdog` as a service of its own, with the same state folder or PostgreSQL.",
        )
