"""The options that several commands share: the configuration, the API's address, and how to read a file."""

import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal
from zoneinfo import ZoneInfo

import typer

from gpuplan.model.errors import InputError

if TYPE_CHECKING:
    from gpuplan.config.settings import Settings
    from gpuplan.controller.configuration import Configuration
    from gpuplan.ingest.export import ReadOptions

DEFAULT_CONFIG = Path("gpuplan.yaml")
SMALLEST_CONFIG = """\
  nodes:
    - {name: node, count: 2, gpus: 8}
  services:
    - {name: chat, min_gpus: 1, max_gpus: 8, swap_cap: 2}"""

Config = Annotated[
    Path,
    typer.Option("--config", "-c", metavar="FILE", envvar="GPUPLAN_CONFIG", help="The configuration file."),
]
Api = Annotated[
    str | None,
    typer.Option(
        "--api",
        metavar="URL",
        envvar="GPUPLAN_API_URL",
        help="Ask the gpuplan at this address, with the token in GPUPLAN_API_TOKEN. It needs no --config.",
    ),
]

# These settle what a file cannot say for itself. Every command that reads tables has them.
_read_option = partial(typer.Option, rich_help_panel="Only if a file does not say", show_default=False)

DateOrder = Literal["day-first", "month-first"]
TimeUnit = Literal["milliseconds", "seconds", "minutes", "hours", "days"]

_COLUMN_HELP = (
    "Which column is which, like submitted=queued_on. It also gives a node's size (gpus_per_node=8), or what "
    "a label tells apart (copy=LABEL or part=LABEL). Repeatable. One that no file uses is refused."
)

Columns = Annotated[
    list[str] | None,
    _read_option("--column", metavar="OURS=THEIRS", help=_COLUMN_HELP),
]
TimeZone = Annotated[
    str | None,
    _read_option("--time-zone", metavar="ZONE", help="The zone of local times, like Europe/Berlin."),
]
Dates = Annotated[DateOrder | None, _read_option("--dates", help="The order in dates like 02/03/2026.")]
Origin = Annotated[
    str | None,
    _read_option("--origin", metavar="TIME", help="When relative times count from, like 2026-03-02T00:00Z."),
]
DurationUnit = Annotated[
    TimeUnit | None, _read_option("--duration-unit", help="The unit of durations that are bare numbers.")
]
Service = Annotated[
    str | None, _read_option("--service", metavar="NAME", help="The service whose demand it is.")
]
Node = Annotated[
    str | None, _read_option("--node", metavar="NAME", help="The node of samples that name none.")
]
Job = Annotated[str | None, _read_option("--job", metavar="ID", help="The job of samples that name none.")]


def api_address(context: typer.Context, api: str | None) -> str | None:
    """The address to ask, or None to read the installation. A typed option goes before the environment."""
    sources = {name: context.get_parameter_source(name) for name in ("api", "config")}
    typed = {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    if typed == {"api", "config"}:
        raise InputError("--api and --config each name an installation. Keep one.")
    return None if "config" in typed else api


def load_settings(config: Path) -> "Settings":
    """Load the configuration, which must be usable as the file has it."""
    configuration, settings = _load(config)
    if configuration.error:
        raise InputError(configuration.error)
    return settings


def load_last_good(config: Path) -> "tuple[Configuration, Settings]":
    """Load the configuration, or else the last good one with a warning, as an emergency needs."""
    configuration, settings = _load(config)
    warn(filter(None, [configuration.warning]))
    return configuration, settings


def _load(config: Path) -> "tuple[Configuration, Settings]":
    from gpuplan.controller.configuration import Configuration

    configuration = Configuration(config)
    try:
        return configuration, configuration.load()
    except InputError:
        if config.exists():
            raise
    raise InputError(
        f"{config}: no such configuration file. Name one with --config or GPUPLAN_CONFIG, run "
        f"`gpuplan demo` to get one, or write one like this:\n\n{SMALLEST_CONFIG}\n"
    )


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def read_options(
    columns: list[str] | None,
    time_zone: str | None,
    dates: DateOrder | None,
    origin: str | None,
    duration_unit: TimeUnit | None,
    service: str | None,
    node: str | None = None,
    job: str | None = None,
) -> "ReadOptions":
    """Check the reading options as they were typed, and gather them."""
    zone = None if time_zone is None else _zone(time_zone)
    moment = None if origin is None else _origin(origin, zone)

    from gpuplan.ingest.export import ReadOptions

    given = ReadOptions(_mapping(columns or []), zone, dates, moment, duration_unit, service, node, job)
    if origin and datetime.fromisoformat(origin).tzinfo is None:
        given.use("--time-zone")
    return given


def _mapping(pairs: list[str]) -> dict[str, str]:
    from gpuplan.ingest.sheets.sheet import column_name

    mapping: dict[str, str] = {}
    for pair in pairs:
        name, _, theirs = pair.partition("=")
        if not (ours := column_name(name)) or not theirs.strip():
            raise InputError(f"--column: {pair!r} must read OURS=THEIRS, like submitted=queued_on.")
        if mapping.setdefault(ours, theirs.strip()) != theirs.strip():
            raise InputError(f"--column: {ours} is given twice. Keep one.")
    return mapping


def _zone(name: str) -> ZoneInfo:
    from gpuplan.config.values import zone_name

    try:
        return ZoneInfo(zone_name(name))
    except ValueError as error:
        raise InputError(f"--time-zone: {name!r} {error}") from None


def _origin(text: str, zone: ZoneInfo | None) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"--origin: {text!r} is not a time. Write it like 2026-03-02T00:00Z.") from None
    if not 1970 <= moment.year <= 2200:
        raise InputError("--origin: must lie between 1970 and 2200.")
    return moment if moment.tzinfo else moment.replace(tzinfo=zone or UTC)
