"""An installation's deployments and flow runs, among all those on a Prefect server.

They are known by the installation's tag. The configuration's path cannot tell them apart, since staging and
production may each have theirs at the same path, on different machines.
"""

from collections.abc import Iterator
from pathlib import Path

from prefect import get_client
from prefect.client.schemas.filters import FlowFilter, FlowFilterName
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import DeploymentResponse
from prefect.runtime import deployment, flow_run

from gpuplan.config.names import FLOWS, TAG_PREFIX, Names
from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import CheckResult


def belongs(item: DeploymentResponse | FlowRun, names: Names, config: Path) -> bool:
    """Whether it is this installation's. Release 0.1 had no name and no tag, so there the path decides."""
    if tags := [tag for tag in item.tags if tag.startswith(TAG_PREFIX)]:
        return names.tag in tags
    given = item.parameters.get("config")
    is_same = (
        isinstance(given, str) and Path(given).is_absolute() and Path(given).resolve() == config.resolve()
    )
    return is_same and not names.installation


def deployments_of(flow: str, names: Names, config: Path) -> list[DeploymentResponse]:
    found: list[DeploymentResponse] = []
    with get_client(sync_client=True) as client:
        wanted = FlowFilter(name=FlowFilterName(any_=[flow]))
        while page := client.read_deployments(flow_filter=wanted, offset=len(found)):
            found += page
    return [each for each in found if belongs(each, names, config)]


def tag_this_run(names: Names) -> list[str]:
    """Mark the flow run that is under way as this installation's. Returns warnings."""
    tags = set(flow_run.tags)
    others = {tag for tag in tags if tag.startswith(TAG_PREFIX)} - {names.tag}
    if names.tag in tags and not others:
        return []
    with get_client(sync_client=True) as client:
        client.update_flow_run(flow_run.id, tags=[*sorted(tags - others - {names.tag}), names.tag])
    if deployment.id and (others or names.installation):
        return [
            f"The deployment {deployment.name} runs this installation's configuration, so it needs the tag "
            f"{names.tag} and no other installation's. Deploy it again, or restart `gpuplan up`."
        ]
    return []


def check_schedules(settings: Settings, config: Path) -> Iterator[CheckResult]:
    """Check that each flow is scheduled once: by `gpuplan up`, or by the user's own deployments."""
    names = settings.names
    for flow in FLOWS:
        active = _scheduled(flow, names, config)
        ups = [each for each in active if each.name == names.deployment and not each.work_pool_name]
        theirs = ", ".join(f"{flow}/{each.name}" for each in active if each not in ups)
        if settings.prefect.schedules:
            if theirs:
                what = f"Your deployment {theirs} has a schedule, and `gpuplan up` adds a second."
                yield CheckResult("warning", what, "Set prefect.schedules: false, or delete yours.")
            continue
        if theirs:
            yield CheckResult("ok", f"{theirs} has a schedule.")
        else:
            what = f"No deployment of {flow} with the tag {names.tag} has a schedule, so it never runs."
            yield CheckResult(
                "error", what, "Deploy it (docs/guides/prefect.md), or remove prefect.schedules."
            )
        if ups:
            what = f"An earlier `gpuplan up` left {flow}/{names.deployment} with an active schedule."
            yield CheckResult("warning", what, _how_to_delete(flow, ups[0]))


def check_former_schedules(former: Names, config: Path) -> Iterator[CheckResult]:
    """They are only reported. If this is a renamed copy of an installation, they are the original's."""
    for flow in FLOWS:
        for each in _scheduled(flow, former, config):
            what = f"{flow}/{each.name}, from before the name was changed, still has an active schedule."
            yield CheckResult("warning", what, _how_to_delete(flow, each))


def _scheduled(flow: str, names: Names, config: Path) -> list[DeploymentResponse]:
    found = deployments_of(flow, names, config)
    return [each for each in found if not each.paused and any(schedule.active for schedule in each.schedules)]


def _how_to_delete(flow: str, found: DeploymentResponse) -> str:
    return f"Unless another installation uses it, run `prefect deployment delete {flow}/{found.name}`."
