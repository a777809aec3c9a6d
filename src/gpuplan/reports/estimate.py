"""The estimate of a job's run time and cost, as `gpuplan estimate` prints it."""

from itertools import groupby
from typing import Literal

from pydantic import BaseModel
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from gpuplan.model.units import DAY, HOUR, MINUTE
from gpuplan.model.wording import printable


class _Range(BaseModel):
    p10: float
    p50: float
    p90: float


class _Option(BaseModel):
    pool: str | None
    gpu_type: str | None
    gpu_memory_gb: float
    gpu_share: float = 1.0
    price: float | None
    gpus: int
    needed_memory_gb: float
    seconds: _Range | None
    cost: _Range | None


class EstimateView(BaseModel):
    """What is printed of an estimate's JSON, whether it was worked out here or by a server."""

    version: Literal[1]
    assumed: dict[str, bool | float | str]
    currency: str | None
    options: list[_Option]
    basis: list[str]
    warnings: list[str]


def draw_estimate(estimate: EstimateView) -> Group:
    parts: list[RenderableType] = []
    for title, options in groupby(estimate.options, lambda option: _title(option, estimate.currency)):
        parts += [Text(printable(title), "bold"), _table(list(options))]
    notes = ["Ranges run from the 10th to the 90th percentile, and leave out the wait in the queue."]
    notes += estimate.basis
    if assumed := estimate.assumed:
        said = (f"{name}={str(value).lower().removesuffix('.0')}" for name, value in assumed.items())
        notes.append(f"Assumed: {', '.join(said)}. Change any with --set NAME=VALUE.")
    bullets = Table.grid(padding=(0, 1))
    for note in notes:
        bullets.add_row("-", Text(printable(note)))
    return Group(*parts, Text("What this rests on", "bold"), bullets)


def _title(offer: _Option, currency: str | None) -> str:
    title = f"{(offer.gpu_type or 'a100').upper()}{'' if offer.gpu_type else ' (assumed)'}"
    title += f", {offer.gpu_memory_gb:g} GB"
    if offer.gpu_share < 1:
        title += f", in slices of {offer.gpu_share:.0%} of a GPU"
    if offer.price is not None:
        title += f", at {offer.price / offer.gpu_share:g}{f' {currency}' if currency else ''} for a GPU-hour"
    return f"Pool {offer.pool}: {title}" if offer.pool else title


def _table(options: list[_Option]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    costs = () if options[0].price is None else ("Cost", "Cost range")
    for heading in ("GPUs", "Memory each", "Time", "Time range", *costs):
        table.add_column(heading, justify="right", overflow="fold")
    for option in options:
        cells = [str(option.gpus), f"{option.needed_memory_gb:,.0f} GB"]
        for values, shown in ((option.seconds, _duration), (option.cost, _figure)):
            if values:
                cells += [shown(values.p50), f"{shown(values.p10)} to {shown(values.p90)}"]
        table.add_row(*cells, *(() if option.seconds else ("", "does not fit")))
    return table


def _duration(seconds: float) -> str:
    for name, unit, least in (("days", DAY, 2), ("h", HOUR, 1.5), ("min", MINUTE, 1.5)):
        if seconds >= least * unit:
            return f"{seconds / unit:,.{int(seconds < 10 * unit)}f} {name}"
    return f"{seconds:.0f} s"


def _figure(amount: float) -> str:
    return f"{amount:,.{2 if amount < 10 else 0}f}"
