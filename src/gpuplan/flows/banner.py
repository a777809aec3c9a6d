"""What `gpuplan up` says about the installation that it runs."""

from gpuplan.config.settings import Settings
from gpuplan.flows.servers import HOST
from gpuplan.storage.switch import position


def cluster_name(settings: Settings) -> str:
    return " and ".join(name.capitalize() for name in settings.managers) or "the simulated cluster"


def banner(settings: Settings) -> str:
    host = f"[{settings.web.host}]" if ":" in settings.web.host else settings.web.host
    lines = {
        "Cluster": cluster_name(settings),
        "Mode": _mode(settings),
        "Dashboard": f"http://{host}:{settings.web.port}",
        "Prefect": settings.prefect.url or f"http://{HOST}:{settings.prefect.port}",
        "MLflow": settings.mlflow.url or f"http://{HOST}:{settings.mlflow.port}",
        "Logs": settings.state_dir / "logs",
    }
    schedules = (
        f"Replanning every {settings.replan_seconds / 60:g} min, "
        f"and retraining every {settings.schedule.retrain_hours:g} h. Ctrl-C stops everything."
    )
    return "\n".join([*(f"{name:<10} {text}" for name, text in lines.items()), schedules])


def _mode(settings: Settings) -> str:
    if (switch := position(settings.state_dir)) != "running":
        return f"shadow: {switch} until `gpuplan resume`"
    if not settings.managers:
        return "apply"
    parts = {f"queue {queue.name}": queue.apply for queue in settings.queues}
    parts |= {f"service {service.name}": service.apply for service in settings.services}
    if not (applied := [name for name, applies in parts.items() if applies]):
        return "shadow: nothing on the cluster is changed"
    return f"apply to {', '.join(applied)}" + ("" if all(parts.values()) else "; shadow for the rest")
