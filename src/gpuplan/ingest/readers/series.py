"""Telling apart the series that are parts of a demand from those that repeat others: copies and totals.

Series of one service are added up, but a copy counts once and a total is left out. Labels decide what could
be a copy, such as `job` or `prometheus_replica`, and values confirm it. Pods are never copies, since a load
balancer gives them equal loads. What stays in doubt is added up, and the import says so. `--column
copy=cluster` counts series that differ only in `cluster` once, and `--column part=cluster` adds them.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from gpuplan.ingest.export import Correction, ReadOptions
from gpuplan.model.wording import counted, listed

Labels: TypeAlias = Mapping[str, str]
Points: TypeAlias = "pd.Series[float]"  # Indexed by instant.

# What relabelling rules usually call the same thing.
SYNONYMS = {
    "pod_name": "pod", "kubernetes_pod_name": "pod", "k8s_pod_name": "pod", "kubernetes_pod": "pod",
    "kubernetes_namespace": "namespace", "k8s_namespace_name": "namespace", "model_name": "model",
    "kubernetes_node": "node", "node_name": "node", "hostname": "node", "host": "node", "scrape_job": "job",
}  # fmt: skip
TARGETS = ("pod", "instance")
# Series that differ in these measure different things: in other places, or other shares of a target's work.
PLACE_LABELS = {
    *TARGETS,
    "namespace",
    "node",
    "zone",
    "region",
    "app",
    "deployment",
    "via_pod",
    "via_instance",
}
WORK_LABELS = {
    "model", "engine", "gpu", "rank", "worker", "workerid", "replicaid", "finished_reason", "status", "code",
    "status_code", "method", "route", "path", "handler", "tenant", "user",
}  # fmt: skip
# These say who recorded a series.
RECORDERS = re.compile(r"(via_)?job|prometheus.*|_*(receive_|rule_|ha_)?replica_*|scrape.*|monitor")
# A second scrape job sets these too.
OF_A_SCRAPE = {"service", "endpoint", "container", "instance", "app", "source"}
TOTAL_WORDS = {"total", "all", "sum", "overall", "aggregate", "*"}
LABEL_COLUMNS = {*PLACE_LABELS, *SYNONYMS, *WORK_LABELS, *OF_A_SCRAPE, "cluster"} - {"service", "gpu"}

# How far apart two series are, as a share of their size.
SAME, CLOSE, ALIKE = 1e-4, 0.05, 0.15
FEWEST_VALUES = 3
MOST_COMPARED, MOST_SHOWN = 50, 3


@dataclass(slots=True)
class Parts:
    """The series that may be added up, by their position among those given, and what became of the rest."""

    points: dict[int, Points]
    repeats: list[str] = field(default_factory=list)  # A clause on each kind of copy or total, sure or not.
    notes: list[str] = field(default_factory=list)

    def add(self, clause: str, is_sure: bool = True, fix: str = "") -> None:
        self.repeats.append(clause)
        if len(self.notes) < MOST_SHOWN:
            lead = "Counted once:" if is_sure else "Added up, although"
            self.notes.append(Correction(f"{lead} {clause}. {fix}".strip()))


def parts_of(
    source: object,
    labels: Sequence[Labels],
    points: Sequence[Points],
    options: ReadOptions,
    owner: str | None = None,
) -> Parts:
    """Count each copy of one metric's series once, and leave out their totals.

    `--column copy=LABEL` and `--column part=LABEL` say what a label tells apart. `owner` names services.
    """
    told = {_plain_name(owner): "owner"} if owner else {}
    for role in {"copy", "part"} & options.columns.keys():
        names = [_plain_name(name) for name in options.columns[role].split(",")]
        if any(name in _plain(own) for own in labels for name in names):
            options.use(f"--column {role}")
            told |= dict.fromkeys(names, role)
        else:
            why = f"{source}: no series has the label {options.columns[role]!r}."
            options.pass_over(f"--column {role}", why)
    deduplicator = _Deduplicator(labels, points, told)
    deduplicator.merge_copies()
    deduplicator.drop_totals()
    deduplicator.remark_on_twins()
    return deduplicator.parts


def is_label(column: str) -> bool:
    """Whether a table's column of this name may tell its series apart."""
    return column.removeprefix("exported_") in LABEL_COLUMNS or bool(RECORDERS.fullmatch(column))


def summed(parts: Iterable[Points]) -> Points:
    """The sum at each instant. It is unknown where a part has NaN, which stands for a bad row."""
    return pd.concat(parts).groupby(level=0).sum(skipna=False)


def on_one_grid(points: Sequence[Points]) -> tuple[Sequence[Points], list[str]]:
    """Move series that were sampled at different instants to shared ones, and say so.

    Otherwise no two would have a time in common at which to be compared or added.
    """
    gaps = [np.diff(np.sort(own.index)) for own in points if len(own) > 1]
    if len(gaps) < 2:
        return points, []
    instants = np.unique(np.concatenate([own.index for own in points]))
    if len(instants) == max(map(len, points)) or np.diff(instants).min() > 0.9 * min(map(np.min, gaps)):
        return points, []
    step = max(round(float(np.quantile([np.median(own) for own in gaps], 0.9, method="higher"))), 1)

    def moved(own: Points) -> Points:
        first = own.index.min() if len(own) else 0
        times = (np.round((own.index - first) / step) + round(first / step)) * float(step)
        return own.groupby(times).mean()

    sentence = f"The series were sampled at different instants, so they are read every {step:,} s."
    return [moved(own) for own in points], [sentence]


class _Deduplicator:
    """Takes the copies and totals out of `parts`. `told` is the role that the user gave to some labels."""

    def __init__(self, labels: Sequence[Labels], points: Sequence[Points], told: Mapping[str, str]) -> None:
        self._given, self._told = labels, told
        self._labels = [{k: v for k, v in _plain(own).items() if told.get(k) != "copy"} for own in labels]
        self._work_labels = WORK_LABELS | {name for name, role in told.items() if role != "copy"}
        if not all("model" in own for own in self._labels):  # Only then is `service` not a scrape's.
            self._work_labels.add("service")
        self._kept = dict(enumerate(points))
        self.parts = Parts(self._kept)

    def merge_copies(self) -> None:
        """The fullest copy counts, and the others fill its gaps."""
        shared = sorted(n for n in {*self._work_labels, "pod"} if all(n in own for own in self._labels))
        earlier: dict[object, list[int]] = defaultdict(list)
        merged, doubted = [], []
        for new in sorted(self._kept, key=lambda n: (-self._kept[n].count(), -len(self._labels[n]))):
            own = self._labels[new]
            kind = tuple(own[name] for name in shared)
            keys = [*((kind, own[name]) for name in TARGETS if name in own), kind]
            candidates = dict.fromkeys(old for key in keys for old in earlier[key][:MOST_COMPARED])
            verdicts = {self._verdict(old, new): old for old in reversed(candidates)}
            if (old := verdicts.get("copy")) is not None:
                merged.append((old, new))
                self._kept[old] = self._kept[old].combine_first(self._kept.pop(new))
                continue
            if (old := verdicts.get("doubt")) is not None:
                doubted.append((old, new))
            for key in keys:
                earlier[key].append(new)
        if merged:
            more = f", as are {counted(len(merged) - 1, 'more pair')}" if len(merged) > 1 else ""
            fix = f"If they are parts of the demand, give --column part={self._named(*merged[0])}."
            self.parts.add(f"{self._pair(*merged[0])} are copies of one series{more}", fix=fix)
        if doubted:
            fix = f"If so, give --column copy={self._named(*doubted[0])}."
            self.parts.add(f"{self._pair(*doubted[0])} may be one series, recorded twice", False, fix)

    def drop_totals(self) -> None:
        """A total has a word like `all` in a label of its parts, or lacks that label and is their sum."""
        said = {
            n: {pair for pair in self._labels[n].items() if not self._is_recorder(pair[0])}
            for n in self._kept
        }
        stated = {n: {pair for pair in own if pair[1].lower() not in TOTAL_WORDS} for n, own in said.items()}
        most = max(map(len, stated.values()), default=0)
        for total in sorted((n for n in stated if len(stated[n]) < most), key=lambda n: -len(stated[n])):
            parts = [n for n in self._kept if stated[total] < stated[n]]
            if not parts or self._are_told_apart(total, parts[0]):
                continue
            sums = summed(self._kept[n] for n in parts)
            whole, added = _overlap(self._kept[total], sums)
            name, others = _shown(self._given[total]), f"{len(parts):,} other series"
            if _distance(whole, added) <= CLOSE:
                # Where its parts were not recorded, it is all there is.
                self._kept[total] = self._kept[total].drop(sums.index, errors="ignore")
                self.parts.add(f"{name} is the total of {others}")
            elif said[total] - said[parts[0]] - stated[total]:
                for n in parts:
                    self._kept[n] = self._kept[n].drop(self._kept[total].index, errors="ignore")
                self.parts.add(f"{name} is the total of {others}, and is used though their sum differs")
            elif len(parts) > 1 and whole.any() and (whole >= added).all():
                self.parts.add(f"{name} may be the total of {others}", False, "If so, remove it or them.")
        for empty in [n for n, own in self._kept.items() if own.empty and self.parts.repeats]:
            del self._kept[empty]

    def remark_on_twins(self) -> None:
        """Pods with equal loads are added, but the user may know better."""
        seen: dict[object, int] = {}
        for new, own in self._kept.items():
            old = seen.setdefault((self._labels[new].get("model"), own.to_numpy().tobytes()), new)
            if old != new and own.nunique() >= FEWEST_VALUES and not self._told:
                fix = f"If they are copies, give --column copy={self._named(old, new)}"
                self.parts.notes.append(f"{self._pair(old, new)} are equal, but count as separate. {fix}.")
                return

    def _verdict(self, old: int, new: int) -> Literal["copy", "part", "doubt"]:
        one, other, differing = self._labels[old], self._labels[new], self._differing(old, new)
        if not differing and self._given[old] != self._given[new] and "copy" in self._told.values():
            return "copy"
        clashing = {name for name in differing if name in one and name in other}
        is_one_target = any(name in one and name not in differing for name in TARGETS)
        rest = {name for name in clashing if not self._is_recorder(name)}
        if {"job", "via_job"} & clashing:  # Two scrape jobs may reach one server at two addresses.
            # An `endpoint` like /v1/chat is the target's own.
            of_scrape = OF_A_SCRAPE - self._work_labels if is_one_target else {"instance"}
            rest = {name for name in rest if name not in of_scrape or one[name].startswith("/")}
        if rest & (self._work_labels | PLACE_LABELS) or self._are_told_apart(old, new):
            return "part"
        a, b = _overlap(self._kept[old], self._kept[new])
        if (distance := _distance(a, b)) <= SAME and len(set(a)) >= FEWEST_VALUES:
            return "copy"
        # With a place or a share on one side only, the other may be a total.
        narrowing = self._work_labels - {"service"} if is_one_target else self._work_labels | PLACE_LABELS
        if rest or distance == np.inf or differing & narrowing:
            return "part"
        if is_one_target and abs(a.sum() - b.sum()) <= ALIKE * max(a.sum(), b.sum()):
            return "copy"
        if distance <= CLOSE and all(name.startswith("prometheus") for name in differing):
            return "copy"
        return "doubt" if distance <= CLOSE or (is_one_target and clashing) else "part"

    def _are_told_apart(self, old: int, new: int) -> bool:
        return any(self._told.get(name) == "part" for name in self._differing(old, new))

    def _is_recorder(self, name: str) -> bool:
        return bool(RECORDERS.fullmatch(name)) and name not in self._work_labels

    def _differing(self, old: int, new: int) -> set[str]:
        return {name for name, _ in self._labels[old].items() ^ self._labels[new].items()}

    def _named(self, old: int, new: int) -> str:
        return ",".join(sorted({name for name, _ in self._given[old].items() ^ self._given[new].items()}))

    def _pair(self, old: int, new: int) -> str:
        names = self._named(old, new).split(",")
        return listed(_shown(self._given[n], names) for n in sorted((old, new)))


def _plain_name(label: str) -> str:
    name = label.strip().lower().replace(".", "_").removeprefix("exported_")
    return SYNONYMS.get(name, name)


def _plain(labels: Labels) -> dict[str, str]:
    """Under their usual names. Beside `exported_pod`, `pod` is only the way by which the series came."""
    return {
        f"via_{name}" if labels.get(f"exported_{name}") else _plain_name(name): value
        for name, value in labels.items()
        if value and name != "__name__"
    }


def _shown(labels: Labels, names: Collection[str] | None = None) -> str:
    pairs = (f'{k}="{v[:60]}"' for k, v in labels.items() if v and k != "__name__" and k in (names or labels))
    return "{" + ", ".join(pairs) + "}"


def _overlap(one: Points, other: Points) -> tuple[np.ndarray, np.ndarray]:
    if not one.index.equals(other.index):
        one, other = one.align(other, join="inner")
    a, b = one.to_numpy(), other.to_numpy()
    known = ~np.isnan(a + b)
    return a[known], b[known]


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    size = max(one.sum(), other.sum())
    return float(np.abs(one - other).sum() / size) if size else float("inf")
