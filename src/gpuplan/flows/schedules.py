"""`python -m gpuplan.flows.schedules CONFIG START_ID` schedules both flows, and runs them when due."""

import asyncio
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import Flow, get_client
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Interval
from prefect.types.entrypoint import EntrypointType

from gpuplan.config.names import Names
from gpuplan.controller.configuration import Configuration
from gpuplan.controller.supervision.servers import require_prefect
from gpuplan.flows.replan import replan
from gpuplan.flows.retrain import retrain
from gpuplan.model.errors import OutageError
from gpuplan.storage.state_folder import beat

POLL_SECONDS = 2
# Steps count from here, and so do the schedules. Replans keep their lead ahead of it.
EPOCH = datetime.fromtimestamp(0, UTC)
# A run that comes due while the last is still going is dropped, not queued.
ONE_AT_A_TIME = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)


async def serve(config: Path, start_id: str) -> None:
    """Deploy both flows, and run them for ever.

    `start_id` is the same for each restart within one `up`, so that only the first start retrains at once.
    """
    settings = Configuration(config).load()
    runner = Runner(name=settings.names.deployment, query_seconds=POLL_SECONDS, prefetch_seconds=0)
    ahead = EPOCH - timedelta(seconds=settings.solve_lead_seconds)
    for flow, seconds, anchor in (
        (replan, settings.replan_seconds, ahead),
        (retrain, settings.retrain_seconds, EPOCH),
    ):
        deployment_id = await _deploy(
            runner, flow, settings.names, config, timedelta(seconds=seconds), anchor
        )
        # Each also runs at once, or a new installation would wait a day for its first model.
        once = f"gpuplan-{start_id}" if flow is retrain else None
        async with get_client() as client:
            await _forget_runs_of_other_files(client, deployment_id, config)
            await client.create_flow_run_from_deployment(deployment_id, idempotency_key=once)
    beating = asyncio.create_task(_beat(settings.state_dir))
    await runner.start()
    beating.cancel()


async def _forget_runs_of_other_files(client: PrefectClient, deployment_id: UUID, config: Path) -> None:
    """A copied state folder has the original's scheduled runs, which would act on the original."""
    waiting = FlowRunFilter.model_validate(
        {"deployment_id": {"any_": [deployment_id]}, "state": {"type": {"any_": ["SCHEDULED"]}}}
    )
    for run in await client.read_flow_runs(flow_run_filter=waiting):
        if run.parameters.get("config", str(config)) != str(config):
            with suppress(ObjectNotFound):
                await client.delete_flow_run(run.id)


async def _beat(state_dir: Path) -> None:
    """Show `up` that the runner does not hang."""
    while True:
        with suppress(OSError):
            beat(state_dir, "flows")
        await asyncio.sleep(POLL_SECONDS)


async def _deploy(
    runner: Runner, flow: Flow[..., Any], names: Names, config: Path, every: timedelta, anchor: datetime
) -> UUID:
    return await runner.aadd_flow(
        flow,
        name=names.deployment,
        tags=[names.tag],
        schedule=Interval(every, anchor_date=anchor),
        parameters={"config": str(config)},
        concurrency_limit=ONE_AT_A_TIME,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


if __name__ == "__main__":
    try:
        require_prefect()
    except OutageError as error:
        sys.exit(str(error))
    asyncio.run(serve(Path(sys.argv[1]), sys.argv[2]))
