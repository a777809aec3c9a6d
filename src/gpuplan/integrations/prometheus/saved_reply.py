"""Reading a saved JSON reply of Prometheus's `query_range` as demand, or as DCGM's utilization.

Series with no metric name, as from `rate()`, are requests a second, unless an option such as
`--column tokens_per_second=value` says otherwise. A counter ending in `_total` or `_count` gives its rises,
and a gauge gives the unit that its name states. `NaN` is a gap. Series are summed by the label that names
their service, or by the one in `--column service=LABEL`.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from gpuplan.config.connections import REPLICA_LABELS
from gpuplan.config.settings import Settings
from gpuplan.ingest.demand import RATES, REQUESTS, TOKENS, ordered
from gpuplan.ingest.export import BadRow, Correction, Export, ReadOptions
from gpuplan.ingest.jobs import YEAR_2200, to_times
from gpuplan.ingest.readers import demand_columns
from gpuplan.ingest.readers.demand_columns import DemandUnit
from gpuplan.ingest.readers.mapping import OF_LABELS
from gpuplan.ingest.readers.series import Points, on_one_grid, parts_of
from gpuplan.ingest.sheets.sheet import column_name
from gpuplan.integrations.prometheus.dcgm import series_export
from gpuplan.integrations.prometheus.replies import MetricSeries, series_in, without_copies
from gpuplan.model.errors import InputError

# A scrape adds its own `service`, so the model's name comes first.
SERVICE_LABELS = ("model_name", "model", "deployment", "service", "app")
OF_A_GPU = {"UUID", "gpu", "modelName"}
VALUE = ("value", "values", "*")
NOT_TRAFFIC = ("_bucket", "_sum", "_created", "_running", "_waiting", "_swapped")


class MeasuredSeries(NamedTuple):
    """A series, with its values in the unit of a measure of demand."""

    series: MetricSeries
    measure: str
    points: Points


def is_reply(document: Any) -> bool:
    return (
        isinstance(document, dict)
        and document.get("status") in ("success", "error")
        and ("data" in document or "errorType" in document)
    )


def reply_export(path: Path, document: Any, settings: Settings, options: ReadOptions) -> Export:
    """Read a saved reply as a service's demand, or as DCGM's samples."""
    given = _with_values(path, document)
    series = without_copies(
        given, settings.prometheus.replica_labels if settings.prometheus else REPLICA_LABELS
    )
    why = f"{path}: is a Prometheus reply, which takes one UNIT=value, and a label as service, copy or part."
    for ours in options.columns.keys() - OF_LABELS:
        options.pass_over(f"--column {ours}", why)
    if any(_name(one).startswith("DCGM_") if _name(one) else OF_A_GPU & set(one.labels) for one in series):
        export = series_export(path, series, options, "a Prometheus reply")
    else:
        export = _demand_export(path, series, settings, options)
    points = sum(len(one["values"]) if "values" in one else 1 for one in document["data"]["result"])
    left_out = {
        "values that are NaN or infinite": points - sum(len(one.values) for one in given),
        "copies of a series from another Prometheus server": len(given) - len(series),
    }
    return replace(export, left_out={**export.left_out, **{why: n for why, n in left_out.items() if n}})


def _demand_export(
    path: Path, series: list[MetricSeries], settings: Settings, options: ReadOptions
) -> Export:
    owners, _ = _owners(path, series, settings, options, must_tell=False)
    left_out = {"series of other services": owners.count(None)}
    read: list[MeasuredSeries] = []
    metric_names: dict[tuple[str, str], str] = {}
    bad_rows, meanings = [], []
    for number, (one, owner) in enumerate(zip(series, owners, strict=True), 1):
        points = pd.Series(one.values, dtype="float64")
        if owner is None:
            continue
        if not points.between(0, demand_columns.LARGEST).all():
            bad_rows.append(BadRow(f"series {number}", "has values below 0 or too large; correct the query"))
            continue
        unit, is_counter, sentence = _meaning(path, _name(one), options)
        if (other := metric_names.setdefault((unit.measure, unit.side), _name(one))) != _name(one):
            raise InputError(
                f"{path}: {other} and {_name(one)} would count the same demand twice. Query one."
            )
        meanings.append(sentence)
        amounts = demand_columns.counter_rates(points) if is_counter else points / float(unit.per)
        read.append(MeasuredSeries(one, unit.measure, amounts))
    if (TOKENS, "both") in metric_names and (
        sides := metric_names.keys() & {(TOKENS, "read"), (TOKENS, "written")}
    ):
        whole = metric_names[TOKENS, "both"]
        meanings.append(
            Correction(f"{whole or 'The value'} has all the tokens, so their parts are not added to it.")
        )
        read = [each for each in read if _name(each.series) not in {metric_names[side] for side in sides}]
    read, notes = _each_once(path, read, options)
    owners, understood = _owners(path, [each.series for each in read], settings, options)
    understood += [*meanings, *notes]
    parts: dict[tuple[str, str], list[Points]] = defaultdict(list)
    for (_, measure, amounts), owner in zip(read, owners, strict=True):
        if owner is None:
            left_out["series of other services"] += 1
        else:
            parts[measure, owner].append(amounts)
    samples = _summed(parts)
    if samples.empty and not bad_rows:
        raise InputError(f"{path}: has one value of each counter, which gives no rate. Use query_range.")
    left_out[demand_columns.GAP_REASON] = int((gaps := demand_columns.are_gaps(samples)).sum())
    counted = {reason: count for reason, count in left_out.items() if count}
    table, sentences = ordered(samples[~gaps]), tuple(dict.fromkeys(understood))
    return Export("demand", "a Prometheus reply", table, (), sentences, counted, tuple(bad_rows))


def _each_once(
    path: Path, read: list[MeasuredSeries], options: ReadOptions
) -> tuple[list[MeasuredSeries], list[str]]:
    """The readings without each metric's copies and totals, and sentences on those."""
    aligned, notes = on_one_grid([each.points for each in read])
    metrics = defaultdict[str, list[MeasuredSeries]](list)
    for each, points in zip(read, aligned, strict=True):
        metrics[_name(each.series)].append(each._replace(points=points))
    kept = []
    for own in metrics.values():
        labels = [each.series.labels for each in own]
        parts = parts_of(path, labels, [each.points for each in own], options, options.columns.get("service"))
        kept += [own[n]._replace(points=points) for n, points in parts.points.items()]
        notes += parts.notes
    return kept, notes


def _with_values(path: Path, document: Any) -> list[MetricSeries]:
    series = series_in(document, str(path))
    if not series and document["data"]["result"]:
        raise InputError(
            f"{path}: has no values but NaN. Check the query for a division by 0, and its range."
        )
    if not series:
        raise InputError(
            f"{path}: has no values: the query matched nothing. Check its names and its range, and that "
            "the window of a rate() spans at least two scrapes."
        )
    if not all(0 <= time < YEAR_2200 for one in series for time in one.values):
        raise InputError(f"{path}: has times outside 1970 to 2200. Save the reply again.")
    return series


def _name(series: MetricSeries) -> str:
    return series.labels.get("__name__", "")


def _owners(
    path: Path, series: list[MetricSeries], settings: Settings, options: ReadOptions, must_tell: bool = True
) -> tuple[list[str | None], list[str]]:
    """Each series' service, or None for one that is not wanted. A total may yet hide the others' label."""
    options.use("--service")
    told = options.columns.get("service", "")
    is_told = any(told in one.labels for one in series)
    if is_told:
        options.use("--column service")
    elif told:  # It may be meant for another file.
        options.pass_over("--column service", f"{path}: no series has the label {told!r}.", is_final=True)
    labels = [told] if is_told else SERVICE_LABELS
    label = next((label for label in labels if all(one.labels.get(label) for one in series)), None)
    if label is None and not must_tell:
        return [""] * len(series), []
    if label is None and is_told:
        raise InputError(f"{path}: not every series has the label {labels[0]!r}. Correct --column service.")
    if label is None:
        name = demand_columns.sole_service(path, options.service, settings.services)
        return [name] * len(series), [f"Service: {name}, the sum of {len(series):,} series."]
    names = [one.labels[label] for one in series]
    distinct = list(dict.fromkeys(names))
    found, sentences = demand_columns.services_by_name(distinct, options.service, settings.services)
    return [found.get(name) for name in names], [f"Series are summed by their label {label}.", *sentences]


def _meaning(path: Path, name: str, options: ReadOptions) -> tuple[DemandUnit, bool, str]:
    """The unit, whether the values are a running total, and a sentence on both."""
    # A mapping like gpus=num_gpus may be meant for a table beside the reply.
    meant = [ours for ours, theirs in options.columns.items() if theirs.lower() in (*VALUE, name.lower())]
    meant += [ours for ours, theirs in options.columns.items() if column_name(theirs) not in options.headings]
    units = [ours for ours in meant if demand_columns.unit_of(ours)]
    told = demand_columns.unit_of(units[0]) if units else None
    if told:
        options.use(f"--column {units[0]}")
    unit = told or (demand_columns.unit_of(name.removeprefix("vllm:")) if name else DemandUnit(REQUESTS))
    is_counter = name.endswith(("_total", "_count")) and unit is not None and unit.measure in RATES
    is_other = not told and name.endswith(NOT_TRAFFIC)
    if unit is None or is_other or (isinstance(unit.per, str) and not is_counter):
        raise InputError(
            f"{path}: {name or 'the series'} is not a rate, a counter, GPUs or replicas. Query a rate, like "
            f"rate(vllm:request_success_total[5m]), or give {demand_columns.how_to_name_units('value')}."
        )
    words = unit.measure.replace("_", " ")
    if is_counter:
        return unit, True, f"{name} is a counter. Its rises give {words}, and restarts are skipped."
    if name or told:
        return unit, False, f"{name or 'The value'} is read as {words}."
    fix = f"If not, give --column {TOKENS}=value, gpus=value or replicas=value."
    return unit, False, f"The series have no metric name, so they are assumed to be {words}. {fix}"


def _summed(parts: "dict[tuple[str, str], list[pd.Series[float]]]") -> pd.DataFrame:
    rows = [
        pd.DataFrame({"time": part.index, "service": service, measure: part.to_numpy()})
        for (measure, service), own in parts.items()
        for part in own
    ]
    table = pd.concat(rows) if rows else pd.DataFrame({"time": [], "service": []})
    table = table.groupby(["time", "service"], as_index=False).sum(min_count=1)
    return table.assign(time=to_times(table["time"]))
