"""Slurm's jobs as `squeue --json` lists them, whose shape differs by version, and who may start each."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from gpuplan.integrations.slurm.notation import (
    Gres,
    array_id,
    count_tasks,
    cpus_and_memory_gb,
    expand_hostlist,
    family_of,
    gpus_in,
    indices_in,
    job_id,
    number_in,
    shared_gpus_in,
    spread,
    tasks_in,
    units_in,
    words_in,
)
from gpuplan.integrations.slurm.notes import Mark, Notes, PinNote, read_mark, room_after, split_notes
from gpuplan.model.gpu_units import GpuUnit, unit_in
from gpuplan.model.units import MINUTE, Instant

_HOLDING = {"RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "SIGNALING", "RESIZING"}
_WAITING = {"PENDING", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT"}
_ASKS = ("tres_per_job", "tres_per_node", "tres_per_task", "tres_per_socket")
_EXITED = {"COMPLETED", "FAILED", "COMPLETING"}
# Slurm lets only an administrator lift these, or someone has to see to the job first.
_ADMINISTRATORS_HOLDS = {"JobHeldAdmin", "JobHoldMaxRequeue", "ReservationDeleted"}


@dataclass(frozen=True, slots=True)
class SlurmJob:
    """A job in `squeue --json`. An array's waiting tasks are one job, with an id such as `14_[3-8]`.

    `gpus`, `cpus` and `memory_gb` are totals, and `tres` is Slurm's own list of them. `nodes` has the GPUs
    on each node that it runs on, and `shared_gpus` the indices of those of which it has shards.
    `completing_on` are the nodes on which its last attempt's processes have yet to go. `comment` is the
    owner's text, without the `notes`. One that `was_tried` has been before Slurm's scheduler.

    With `sharing`, its GPUs are counted in shards or MPS. `given` has them by unit, for each of its `nodes`.
    """

    id: str
    number: int
    state: str
    reason: str
    priority: int | None
    partitions: tuple[str, ...]
    account: str
    user: str
    name: str
    command: str
    qos: str
    comment: str
    notes: Notes
    mark: Mark | None
    submitted: Instant
    eligible: Instant
    started: Instant
    limit_seconds: float | None
    attempt: int
    gpus: int
    gpu_type: str | None
    gpus_per_node: int
    node_count: int
    cpus: float
    memory_gb: float
    tres: str
    nodes: Mapping[str, int]
    shared_gpus: Mapping[str, frozenset[int]]
    completing_on: tuple[str, ...]
    required: str
    excluded: str
    features: str
    licenses: str
    dependency: str
    reservation: str
    most_tasks: int
    is_exclusive: bool
    takes_all_memory: bool
    is_special_exit: bool
    was_tried: bool
    may_requeue: bool
    sharing: str
    given: Mapping[str, tuple[Gres, ...]]
    is_held_by_first_plugin: bool = False

    @property
    def unit(self) -> GpuUnit:
        """The one that it asks for. A job that names no type may be given slices even so."""
        return GpuUnit(sharing=self.sharing) if self.sharing else GpuUnit(unit_in(self.gpu_type).profile)

    @property
    def is_running(self) -> bool:
        return self.state in _HOLDING

    @property
    def is_waiting(self) -> bool:
        # 22.05 shows a requeued job as completing until its processes have gone.
        is_noted = self.notes.hold is not None and self.notes.hold[:2] == ("waits", self.attempt)
        is_requeued = self.attempt > 0 and (is_noted or self.reason in ("JobHeldUser", "BeginTime"))
        return self.state in _WAITING or (self.state == "COMPLETING" and is_requeued)

    @property
    def is_held(self) -> bool:
        """By anyone."""
        return self.is_waiting and self.priority == 0

    @property
    def waits_for_gpuplan(self) -> bool:
        """Whether it is held, and the hold is provably gpuplan's.

        Every proof names an attempt, so none outlasts a requeue that somebody else holds.
        """
        pin, hold = self.notes
        if not self.is_held or self.reason in _ADMINISTRATORS_HOLDS or (hold and hold.state == "held"):
            return False
        if hold and hold.attempt == self.attempt:
            return True
        if pin and (pin.attempt == self.attempt or not (pin.notice_ends is None or self.is_special_exit)):
            return True
        return self.attempt == 0 and (self.mark is not None or self.is_held_by_first_plugin)

    @property
    def is_held_by_others(self) -> bool:
        return self.is_held and not self.waits_for_gpuplan

    @property
    def is_left_to_slurm(self) -> bool:
        hold = self.notes.hold
        return self.is_waiting and not self.is_held and hold is not None and hold.state == "left"

    @property
    def pin(self) -> PinNote | None:
        """Its note is taken off once it runs, since the plugin's mark then says all that matters."""
        if self.notes.pin or not self.mark:
            return self.notes.pin
        if self.is_running:
            return PinNote(int(self.started), self.attempt, self.mark.own_nodes)
        if self.attempt and not same_nodes(self.required, self.mark.own_nodes):
            return PinNote(0, self.attempt - 1, self.mark.own_nodes)
        return None

    @property
    def notice_ends(self) -> Instant | None:
        """When it is to be requeued, if gpuplan is stopping it and nobody has cancelled or held it since."""
        is_wanted = self.is_running or self.state in _EXITED or self.is_waiting
        if self.notes.pin and self.may_requeue and is_wanted and not self.is_held_by_others:
            return self.notes.pin.notice_ends
        return None

    @property
    def is_being_stopped(self) -> bool:
        return self.notice_ends is not None

    @property
    def is_heterogeneous(self) -> bool:
        return "+" in self.id

    @property
    def own_nodes(self) -> str:
        return self.pin.own_nodes if self.pin else self.required

    @property
    def family(self) -> str:
        """The id of its array, or else its own."""
        return family_of(self.id)

    @property
    def task_count(self) -> int:
        return count_tasks(self.id)

    def is_in(self, queues: Collection[str]) -> bool:
        return any(name in queues for name in self.partitions)

    def is_only_for(self, queues: Collection[str]) -> bool:
        """Whether it is a plain GPU job that names no other partition."""
        return self.gpus > 0 and not self.is_heterogeneous and all(name in queues for name in self.partitions)

    def comment_with(self, notes: Notes) -> str | None:
        """The comment to write, or None if there is no room. A long one can be put back from the mark."""
        if room_after(comment := f"{self.comment}{notes}") >= 0:
            return comment
        return str(notes) if self.mark and self.mark.long_comment == self.comment else None


def same_nodes(hostlist: str, other: str) -> bool:
    return set(expand_hostlist(hostlist)) == set(expand_hostlist(other))


def read_jobs(entries: Iterable[Any], sharing: Collection[str] = ()) -> tuple[list[SlurmJob], list[str]]:
    """The jobs, and a warning for each that is unreadable."""
    jobs, warnings = [], []
    for entry in entries:
        try:
            asked = "".join(str(entry.get(key)) for key in _ASKS) if sharing else ""
            jobs.append(_job(entry, next((name for name in sharing if name in asked), "gpu")))
        except (KeyError, TypeError, ValueError, IndexError) as error:
            warnings.append(f"Slurm's job {entry.get('job_id')} is unreadable, and left out: {error!r}.")
    return jobs, warnings


def is_over(entry: Mapping[str, Any]) -> bool:
    """Whether a job has ended for good. Slurm lists those for minutes, and there may be thousands."""
    is_listed = not (_HOLDING | _WAITING | {"COMPLETING"}).isdisjoint(words_in(entry.get("job_state")))
    return not (is_listed or "#gpuplan:2:" in str(entry.get("comment")))


def tasks_of(job: SlurmJob, most: int | None = None) -> list[SlurmJob]:
    """An array's next tasks, or else the job itself."""
    return [job if task == job.id else replace(job, id=task) for task in tasks_in(job.id)[:most]]


def _job(entry: Mapping[str, Any], gres: str) -> SlurmJob:
    def number(key: str) -> int:
        return number_in(entry.get(key)) or 0

    def text(key: str) -> str:
        return str(entry.get(key) or "")

    states = words_in(entry["job_state"])
    state = states[0]
    tres = (text("tres_alloc_str") if state in _HOLDING else "") or text("tres_req_str")
    nodes = expand_hostlist(text("nodes")) if state in _HOLDING else ()
    node_count = len(nodes) or number("node_count") or 1
    times = {
        "tres_per_job": 1,
        "tres_per_node": node_count,
        "tres_per_task": number("tasks") or node_count,
        "tres_per_socket": node_count * (number("sockets_per_node") or 1),
    }
    asked = [(gpus_in(text(key), gres), count) for key, count in times.items()]
    details = entry.get("gres_detail") or ()
    given = [gpus_in(detail, gres)[0] for detail in details]
    gpus = sum(given) or max(gpus_in(tres, gres)[0], *(each * count for (each, _), count in asked))
    cpus, memory_gb = cpus_and_memory_gb(tres)
    comment, notes = split_notes(text("comment"))
    mark = read_mark(text("admin_comment"))
    for hostlist in (
        text("required_nodes"),
        text("excluded_nodes"),
        notes.pin.own_nodes if notes.pin else "",
    ):
        expand_hostlist(hostlist)  # So that one which is unreadable spoils only this job.
    return SlurmJob(
        id=_id(entry),
        number=number("job_id"),
        state=state,
        reason=text("state_reason"),
        priority=number_in(entry.get("priority")),
        partitions=words_in(entry["partition"]),
        account=text("account"),
        user=text("user_name") or text("user_id"),
        name=text("name"),
        command=text("command"),
        qos=text("qos"),
        comment=mark.long_comment if mark and any(notes) and not comment else comment,
        notes=notes,
        mark=mark,
        submitted=float(number("submit_time")),
        eligible=float(number("eligible_time")),
        started=float(number("start_time")),
        limit_seconds=number("time_limit") * MINUTE or None,
        attempt=number("restart_cnt"),
        gpus=gpus,
        gpu_type=next((kind for (_, kind), _ in asked if kind), None),
        gpus_per_node=gpus_in(text("tres_per_node"), gres)[0],
        node_count=node_count,
        cpus=cpus,
        memory_gb=memory_gb,
        tres=tres,
        nodes=dict(zip(nodes, given, strict=True)) if len(given) == len(nodes) else spread(gpus, nodes),
        shared_gpus=dict(zip(nodes, map(shared_gpus_in, details), strict=False)),
        completing_on=expand_hostlist(text("nodes")) if "COMPLETING" in states else (),
        required=text("required_nodes"),
        excluded=text("excluded_nodes"),
        features=text("features"),
        licenses=text("licenses"),
        dependency=text("dependency"),
        reservation=text("resv_name"),
        most_tasks=number("array_max_tasks"),
        is_exclusive=_is_exclusive(entry),
        takes_all_memory=not (
            number("memory_per_node") or number("memory_per_cpu") or text("memory_per_tres")
        ),
        is_special_exit="SPECIAL_EXIT" in states,
        was_tried=number("last_sched_evaluation") > number("submit_time") + 1,
        may_requeue=bool(entry.get("requeue") and entry.get("batch_flag")),
        sharing="" if gres == "gpu" else gres,
        given=dict(zip(nodes, map(units_in, details), strict=True)) if len(details) == len(nodes) else {},
    )


def _id(entry: Mapping[str, Any]) -> str:
    array, leader, offset = (
        number_in(entry.get(key)) for key in ("array_job_id", "het_job_id", "het_job_offset")
    )
    if array and (ranges := entry.get("array_task_string")):
        return _array_id(array, ranges)
    return job_id(entry["job_id"], array, number_in(entry.get("array_task_id")), leader, offset)


@lru_cache(maxsize=256)
def _array_id(array: int, ranges: str) -> str:
    return array_id(array, map(int, indices_in(ranges)))


def _is_exclusive(entry: Mapping[str, Any]) -> bool:
    """26.05 has only `exclusive`, and some earlier versions have only `shared`."""
    exclusive = {word.lower() for word in words_in(entry.get("exclusive"))}
    return "none" in words_in(entry.get("shared")) or not exclusive.isdisjoint({"true", "node", "topo"})
