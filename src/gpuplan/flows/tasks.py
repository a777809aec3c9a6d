"""Running a plain function as a Prefect task."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE

P = ParamSpec("P")
ResultT = TypeVar("ResultT")


def as_task(name: str, function: Callable[P, ResultT], *args: P.args, **kwargs: P.kwargs) -> ResultT:
    """The arguments stay out of Prefect's sight: it would walk and hash every table and model in them."""

    @task(name=name, cache_policy=NO_CACHE, persist_result=False)
    def call() -> ResultT:
        return function(*args, **kwargs)

    return call()
