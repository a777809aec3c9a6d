"""The `size` flow: a task for each replay of a sweep."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import as_completed
from prefect.task_runners import ThreadPoolTaskRunner

from gpuplan.controller.supervision.sweep_workers import Workers
from gpuplan.simulation.sizing import SizingOption, SizingTargets, SizingTrial


def sweep(
    workers: Workers,
    targets: SizingTargets,
    options: Sequence[SizingOption],
    on_progress: Callable[[float], None],
) -> list[SizingTrial]:
    """Replay each option, as a Prefect task that stays in this process and waits for a worker.

    Prefect's own Dask runner would have the workers report to the Prefect server, which is on loopback.
    """

    @task(name="replay", cache_policy=NO_CACHE, persist_result=False)
    def replay(index: int) -> SizingTrial:
        return workers.run(targets, options[index])

    threads: Any = ThreadPoolTaskRunner(max_workers=workers.slots)

    @flow(name="size", task_runner=threads, persist_result=False)
    def size() -> list[SizingTrial]:
        # After a failure or Ctrl-C, the runner would otherwise wait for the replays that are under way.
        with closing(workers):
            futures = [
                replay.with_options(task_run_name=_name(option)).submit(index)
                for index, option in enumerate(options)
            ]
            for done, future in enumerate(as_completed(list(futures)), start=1):
                future.result()
                on_progress(done / len(futures))
            return [future.result() for future in futures]

    return size()


def _name(option: SizingOption) -> str:
    aim = "" if option.served is None else f", served {option.served:g}"
    return f"{option.policy} on {'+'.join(map(str, option.nodes.values()))} nodes{aim}"
