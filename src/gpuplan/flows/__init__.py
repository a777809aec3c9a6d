"""The Prefect flows `replan`, `retrain` and `size`, and the schedules that run the first two."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from gpuplan.environment import set_library_defaults, tune_garbage_collector

P = ParamSpec("P")
ResultT = TypeVar("ResultT")

set_library_defaults()
tune_garbage_collector()  # Prefect starts a new process for each scheduled run.


def as_task(name: str, function: Callable[P, ResultT], *args: P.args, **kwargs: P.kwargs) -> ResultT:
    """Call a plain function as a Prefect task.

    The arguments stay out of Prefect's sight, since it would walk and hash every table and model in them.
    """
    from prefect import task
    from prefect.cache_policies import NO_CACHE

    @task(name=name, cache_policy=NO_CACHE, persist_result=False)
    def call() -> ResultT:
        return function(*args, **kwargs)

    return call()
