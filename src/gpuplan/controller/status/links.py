"""The pages of Prefect and MLflow that the dashboard and `gpuplan up` send a person to."""

from gpuplan.config.connections import MlflowSettings, PrefectSettings
from gpuplan.config.settings import Settings


def prefect_page(settings: Settings) -> str:
    # Prefect is configured by the address of its API, which lies under that of its pages.
    return _root(settings.prefect).removesuffix("/api")


def mlflow_page(settings: Settings, experiment_id: str | None = None, run_id: str | None = None) -> str:
    """One run of an experiment, or all of its runs, or else the list of experiments."""
    runs = f"/{experiment_id}/runs" if experiment_id else ""
    if run_id:
        runs += f"/{run_id}"
    # Without the query, a browser that has never seen MLflow gets its empty pages for language-model traces.
    return f"{_root(settings.mlflow)}/#/experiments{runs}?workflowType=machine_learning"


def _root(server: PrefectSettings | MlflowSettings) -> str:
    return (server.url or f"http://127.0.0.1:{server.port}").rstrip("/")
