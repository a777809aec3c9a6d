"""Slurm's ways to write resources, times, node lists and numbers. What is unreadable raises `ValueError`."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime, tzinfo
from functools import lru_cache
from itertools import groupby, islice, product
from typing import Any, NamedTuple

from gpuplan.ingest.jobs import YEAR_2200
from gpuplan.model.gpu_units import SLURM_SHARING, WHOLE, GpuUnit, unit_in
from gpuplan.model.units import DAY, Instant

UNSET = frozenset({"", "(null)", "N/A", "None", "None assigned", "Unknown", "NONE"})
NO_LIMIT = UNSET | {"UNLIMITED", "INFINITE", "Partition_Limit", "NOT_SET", "INVALID"}
MOST_NODES = 100_000
LONGEST_NAME, LONGEST_RANGE, MOST_RANGES_IN_A_NAME = 255, 64, 8
MOST_TASKS_OF_AN_ARRAY = 1000
# Slurm takes a job with no time limit to run for a year.
NO_LIMIT_SECONDS = 365 * DAY

_GRES = re.compile(r"(?:gres[:/])?(gpu|shard|mps)(?::(?!\d+$)([^:=]+))?(?::no_consume)?(?:[:=](\d+))?")
_DURATION = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?(?:\.\d+)?")
_HOSTS, _BRACKETS = re.compile(r"(?:[^,\[]++|\[[^\[\]]*+\])+"), re.compile(r"\[([^\]]*)\]")
_AMOUNT = re.compile(r"\d{1,20}(?:\.\d+)?")
_GB = {"K": 1024**-2, "M": 1 / 1024, "G": 1, "T": 1024, "P": 1024**2}


class Gres(NamedTuple):
    """So many `gpus` of one unit, and their type if they have just one."""

    unit: GpuUnit
    gpus: int
    gpu_type: str | None


@lru_cache(maxsize=4096)
def gpus_in(resources: str, name: str = "gpu") -> tuple[int, str | None]:
    """The GPUs in a TRES or GRES list, or its `shard` or `mps`, and their type if they have just one."""
    counts = _counts_by_type(resources, name)
    return counts.total(), _sole_type(counts)


@lru_cache(maxsize=4096)
def units_in(resources: str) -> tuple[Gres, ...]:
    """The same by unit: whole GPUs and each MIG profile, and then shards and MPS."""
    by_unit: dict[GpuUnit, Counter[str | None]] = {}
    for name in ("gpu", *SLURM_SHARING):
        for gpu_type, count in _counts_by_type(resources, name).items():
            unit = GpuUnit(unit_in(gpu_type).profile) if name == "gpu" else GpuUnit(sharing=name)
            by_unit.setdefault(unit, Counter())[gpu_type] = count
    units = (Gres(unit, counts.total(), _sole_type(counts)) for unit, counts in by_unit.items())
    return tuple(sorted((gres for gres in units if gres.gpus), key=lambda gres: gres.unit != WHOLE))


@lru_cache(maxsize=4096)
def counted_units(resources: str) -> tuple[Gres, ...]:
    """The units that a past job's GPUs count: its whole GPUs and slices, or else its shards or MPS."""
    units = units_in(resources)
    return tuple(gres for gres in units if gres.unit.sharing == units[0].unit.sharing)


def _counts_by_type(resources: str, name: str) -> Counter[str | None]:
    counts = Counter[str | None]()
    for entry in re.sub(r":\(null\)|\([^)]*\)", "", resources).split(","):
        if (found := _GRES.fullmatch(entry)) and found[1] == name:
            counts[found[2]] += int(found[3] or 1)
        elif not found and entry.startswith(("gres/gpu=", "gres/gpu:")):
            raise ValueError(f"{entry[:60]!r} is not a count of GPUs")
    if "=" in resources:  # A TRES list gives the total beside each type's part of it.
        counts[None] = max(counts.pop(None, 0) - counts.total(), 0)
    return counts


def _sole_type(counts: Counter[str | None]) -> str | None:
    types = [gpu_type for gpu_type in counts if gpu_type]
    return types[0] if len(types) == 1 else None


@lru_cache(maxsize=4096)
def cpus_and_memory_gb(tres: str) -> tuple[float, float]:
    amounts = dict(entry.partition("=")[::2] for entry in tres.split(","))
    return cpus_in(amounts.get("cpu", "")), gigabytes_in(amounts.get("mem", ""))


def cpus_in(amount: str) -> float:
    if amount and not _AMOUNT.fullmatch(amount):
        raise ValueError(f"{amount[:60]!r} is not a count of CPUs")
    return float(amount or 0)


def gigabytes_in(amount: str) -> float:
    """An amount of memory. With no unit, it is in megabytes."""
    number, unit = (amount[:-1], amount[-1]) if amount[-1:] in _GB else (amount or "0", "M")
    if not _AMOUNT.fullmatch(number):
        raise ValueError(f"{amount[:60]!r} is not an amount of memory")
    return float(number) * _GB[unit]


@lru_cache(maxsize=4096)
def seconds_in(duration: str) -> float | None:
    """A duration in seconds, or None for no limit. A bare number is minutes, and after days it is hours."""
    if duration in NO_LIMIT:
        return None
    if not (found := _DURATION.fullmatch(duration)):
        raise ValueError(f"{duration[:60]!r} is not a duration")
    days, first, second, third = (int(part or 0) for part in found.groups())
    if found[1] or found[4]:
        return float(((days * 24 + first) * 60 + second) * 60 + third)
    return float(first * 60 + second)


def shared_gpus_in(detail: str) -> frozenset[int]:
    """The GPUs of which a job has shards or MPS. Slurm lists their indices, or later its share of each."""
    if not (found := re.search(r"\b(?:shard|mps)[^,(]*(?:\(null\)[^,(]*)?\((IDX:)?([\d,/-]+)\)", detail)):
        return frozenset()
    if found[1]:
        return frozenset(map(int, indices_in(found[2])))
    return frozenset(index for index, share in enumerate(found[2].split(",")) if not share.startswith("0/"))


def local_zone() -> tzinfo | None:
    """This machine's zone. A prefix such as sudo may drop the request for epoch times."""
    return datetime.now().astimezone().tzinfo


class NoZoneError(Exception):
    """A local time was met, and no zone was given."""


def instant_in(text: str, zone: tzinfo | None = None, fold: int = 0) -> Instant | None:
    """Read a time, which names no zone. In the hour that clocks repeat, a `fold` of 1 is the second pass."""
    if text in UNSET:
        return None
    if text.isdecimal():
        instant = float(text)
    else:
        try:
            time = datetime.fromisoformat(text)
        except ValueError:
            raise ValueError(f"{text[:60]!r} is not a time") from None
        if not (time.tzinfo or zone):
            raise NoZoneError(text)
        instant = (time if time.tzinfo else time.replace(tzinfo=zone, fold=fold)).timestamp()
    if not 0 <= instant < YEAR_2200:
        raise ValueError(f"{text[:60]!r} is not a time between 1970 and 2200")
    return instant or None


@lru_cache(maxsize=4096)
def expand_hostlist(hostlist: str) -> tuple[str, ...]:
    """`n[08-10],login` is n08, n09, n10 and login."""
    nodes: list[str] = []
    for pattern in _HOSTS.findall("" if hostlist in UNSET else hostlist):
        parts = _BRACKETS.split(pattern)
        if sum(map(len, parts[::2])) > LONGEST_NAME or len(parts) > 2 * MOST_RANGES_IN_A_NAME + 1:
            raise ValueError(f"{hostlist[:60]!r} has too long a name for a host")
        choices = [list(islice(indices_in(p), MOST_NODES + 1)) if i % 2 else [p] for i, p in enumerate(parts)]
        nodes += map("".join, islice(product(*choices), MOST_NODES + 1))
        if len(nodes) > MOST_NODES:
            raise ValueError(f"{hostlist[:60]!r} names over {MOST_NODES:,} hosts")
    return tuple(nodes)


def indices_in(ranges: str) -> Iterator[str]:
    """`1-2,4-8:2%3` is 1, 2, 4, 6 and 8. A list that Slurm cut short ends at its last whole range."""
    for part in ranges.partition("%")[0].split(","):
        if part.endswith("..."):
            return
        if len(part) > LONGEST_RANGE:
            raise ValueError(f"{part[:60]!r} is too long for a range")
        if part.isdecimal():
            yield part
            continue
        span, _, stride = part.partition(":")
        low, _, high = span.partition("-")
        for index in range(int(low), int(high or low) + 1, int(stride or 1)):
            yield str(index).zfill(len(low))


def family_of(job: str) -> str:
    """The id of a task's array, such as 14 for `14_3`, or else the job's own."""
    return job.partition("_")[0]


def tasks_in(job: str) -> list[str]:
    """The first tasks of a waiting array such as `14_[1-8]`, or else the job itself."""
    array, _, ranges = job.partition("_[")
    if not ranges:
        return [job]
    if len(array) > LONGEST_NAME:
        raise ValueError(f"{job[:60]!r} is too long for a job id")
    return [f"{array}_{index}" for index in islice(indices_in(ranges.rstrip("]")), MOST_TASKS_OF_AN_ARRAY)]


@lru_cache(maxsize=256)
def count_tasks(job: str) -> int:
    ranges = job.partition("_[")[2].rstrip("]")
    return sum(1 for _ in indices_in(ranges)) if ranges else 1


def array_id(array: object, tasks: Iterable[int]) -> str:
    """An id such as `14_[1-3,7]`. It has no stride, which Slurm prints but does not take."""
    runs = groupby(enumerate(sorted(tasks)), key=lambda pair: pair[1] - pair[0])
    spans = ([task for _, task in run] for _, run in runs)
    return f"{array}_[{','.join(f'{span[0]}-{span[-1]}' if span[1:] else str(span[0]) for span in spans)}]"


def spread(gpus: int, nodes: tuple[str, ...]) -> dict[str, int]:
    """Share GPUs among nodes as evenly as can be, where Slurm gives only a total."""
    return {node: (gpus + len(nodes) - 1 - index) // len(nodes) for index, node in enumerate(nodes)}


def number_in(value: Any) -> int | None:
    """JSON has plain numbers up to 22.05, and then `{set, infinite, number}`."""
    if isinstance(value, dict):
        value = value["number"] if value["set"] and not value["infinite"] else None
    return None if value is None else int(value)


def words_in(value: Any) -> tuple[str, ...]:
    """JSON has text up to 22.05 where it later has lists."""
    return tuple(filter(None, value.split(",") if isinstance(value, str) else value or ()))


def entries_in(text: str, first_key: str) -> Iterator[dict[str, str]]:
    """The `Key=value` entries of `scontrol show`. A value ends at its first space."""
    for entry in re.split(f"(?m)^(?={first_key}=)", text)[1:]:
        yield dict(reversed(re.findall(r"(?<!\S)([\w:/]+)=(\S*)", entry)))


def job_id(raw: object, array: object, task: object, leader: object, offset: object) -> str:
    """The id that users see, which an array's task keeps when it gets a record of its own."""
    if array and task is not None:
        return f"{array}_{task}"
    return f"{leader}+{offset or 0}" if leader else str(raw)
