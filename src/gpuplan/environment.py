"""Process-wide settings: the environment variables for Prefect, MLflow and BLAS, and garbage collection."""

import atexit
import gc
import os

NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}
# By default, a call to a server that is down is retried for minutes.
MLFLOW_TIMEOUTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
MLFLOW_OPTIONS = {
    "MLFLOW_SKIP_PIP_REQUIREMENTS_CHECK": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # A pooled connection lasts as long as the process, and would go on reading a file that has been replaced.
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
}


def set_library_defaults() -> None:
    """Set each variable that the user has not, for this process and its children.

    Prefect and MLflow read them once, when they are imported. So every package that imports or starts either
    one calls this in its `__init__.py`.
    """
    for name, value in (NO_TELEMETRY | MLFLOW_TIMEOUTS | MLFLOW_OPTIONS).items():
        os.environ.setdefault(name, value)


def use_one_blas_thread() -> None:
    """Keep NumPy and SciPy to one thread, unless the user has set OPENBLAS_NUM_THREADS.

    gpuplan's matrices are small, so further threads save no time, and they keep cores busy while they wait.
    Call this before importing either library.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def tune_garbage_collector() -> None:
    """Collect seldom, and not at exit.

    Importing and compiling make millions of lasting objects. By default, Python spends a quarter of a flow's
    start and end on scanning them.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
