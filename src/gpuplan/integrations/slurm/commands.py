"""Running Slurm's commands, and parsing the jobs, nodes and reservations, whose shape differs by version."""

import contextlib
import json
import os
import re
import secrets
import signal
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gpuplan.config.connections import SlurmSettings
from gpuplan.integrations.slurm.notation import (
    PinNote,
    cpus_and_memory_gb,
    expand_hostlist,
    gpus_in,
    instant_in,
    job_id,
    local_zone,
    number_in,
    split_pin_note,
    spread,
    tasks_in,
    words_in,
)
from gpuplan.integrations.slurm.sacct_records import COLUMNS, Accounting, read_text
from gpuplan.model.cluster import Maintenance, NodeState
from gpuplan.model.errors import OutageError
from gpuplan.model.units import MINUTE, Instant

_FORMATS = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
_USER_DEFAULTS = ("SQUEUE_", "SINFO_", "SACCT_", "SCONTROL_", "SLURM_JSON")

_HOLDING = {"RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "SIGNALING", "RESIZING"}
_WAITING = {"PENDING", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT"}
_EXITED = {"COMPLETED", "FAILED", "COMPLETING"}

_FAILED = {"DOWN", "FUTURE", "ERROR"}
_DRAINED = {"DRAIN", "DRAINED", "DRAINING", "FAIL", "FAILING", "NOT_RESPONDING", "INVALID_REG", "INVAL"}
# A node is unknown for some seconds after the controller restarts.
_IN_TRANSIT = {"UNKNOWN", "REBOOT_ISSUED", "POWERING_DOWN"}


@dataclass(frozen=True, slots=True)
class SlurmJob:
    """A job in `squeue --json`.

    `gpus`, `cpus` and `memory_gb` are totals. `nodes` has the GPUs on each node that it runs on.
    `completing_on` are the nodes on which its last attempt's processes have yet to go.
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
    pin_note: PinNote | None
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
    nodes: Mapping[str, int]
    completing_on: tuple[str, ...]
    required: str
    excluded: str
    features: str
    dependency: str
    reservation: str
    most_tasks: int
    is_exclusive: bool
    may_requeue: bool

    @property
    def is_running(self) -> bool:
        return self.state in _HOLDING

    @property
    def is_waiting(self) -> bool:
        # 22.05 shows a requeued job as completing until its processes have gone.
        is_requeued = self.attempt > 0 and self.reason in ("JobHeldUser", "BeginTime")
        return self.state in _WAITING or (self.state == "COMPLETING" and is_requeued)

    @property
    def notice_ends(self) -> Instant | None:
        """When it is to be requeued, if gpuplan is stopping it and nobody has cancelled it since."""
        is_wanted = self.may_requeue and (self.is_running or self.is_waiting or self.state in _EXITED)
        return self.pin_note.notice_ends if self.pin_note and is_wanted else None

    @property
    def is_being_stopped(self) -> bool:
        return self.notice_ends is not None

    @property
    def is_held(self) -> bool:
        """By the submit plugin, its owner or gpuplan. An administrator's hold is not gpuplan's to lift."""
        return self.is_waiting and self.priority == 0 and self.reason != "JobHeldAdmin"

    @property
    def is_heterogeneous(self) -> bool:
        return "+" in self.id

    @property
    def own_nodes(self) -> str:
        return self.pin_note.own_nodes if self.pin_note else self.required


@dataclass(frozen=True, slots=True)
class SlurmNode:
    """A node as Slurm describes it, whether or not it is in a pool."""

    name: str
    gpus: int
    gpu_type: str | None
    cpus: float
    memory_gb: float
    state: NodeState
    features: frozenset[str]
    partitions: frozenset[str]


@dataclass(frozen=True, slots=True)
class SlurmReservation:
    """A reservation that takes GPUs, as a window of time on its nodes."""

    window: Maintenance
    is_for_maintenance: bool


class CommandRefusedError(OutageError):
    """The command ran, and failed."""


class SlurmCommands:
    """Runs Slurm's commands with no shell and within a time limit, and returns their output parsed."""

    def __init__(self, settings: SlurmSettings) -> None:
        self._settings = settings

    def run(self, *command: str) -> str:
        environment = {name: os.environ[name] for name in os.environ if not name.startswith(_USER_DEFAULTS)}
        arguments, limit = [*self._settings.prefix, *command], self._settings.timeout_seconds
        try:
            process = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment | _FORMATS,
                process_group=0,
            )
        except OSError as error:
            raise OutageError(f"Slurm: cannot run {arguments[0]} ({error.strerror}).") from None
        try:
            output, errors = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            # The whole group, or a command behind a prefix might still act much later.
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
                process.communicate()
            raise OutageError(f"Slurm: {command[0]} did not answer within {limit:g} s.") from None
        if process.returncode:
            said = " ".join((errors or output).decode(errors="replace").split())[:300]
            failure = OutageError if "Unable to contact" in said else CommandRefusedError
            raise failure(f"Slurm: {command[0]} failed: {said}")
        # Bytes that are not UTF-8 must go back into a comment unchanged.
        return output.decode(errors="surrogateescape")

    @cached_property
    def version(self) -> tuple[int, int]:
        if found := re.search(r"(\d+)\.(\d+)", self.run("sinfo", "--version")):
            return int(found[1]), int(found[2])
        raise OutageError("Slurm: sinfo --version names no version.")

    def jobs(self) -> tuple[list[SlurmJob], list[str]]:
        jobs, warnings = read_jobs(self._json("squeue", "--all", "--states=all", "--json")["jobs"])
        return [job for job in jobs if job.is_waiting or job.is_running or job.is_being_stopped], warnings

    def nodes(self) -> list[SlurmNode]:
        command = ("scontrol", "--all", "--json", "show", "node")
        document = self._json(*(command if self.version >= (23, 2) else ("sinfo", "--all", "--json")))
        # 22.05 may answer with empty lists when the controller is down.
        if not (nodes := read_nodes(document)):
            raise OutageError("Slurm: it lists no nodes.")
        return nodes

    def reservations(self) -> list[SlurmReservation]:
        return read_reservations(self.run("scontrol", "show", "reservation"))

    def accounting(self, *selection: str) -> Accounting:
        """Run sacct, with a delimiter that is drawn afresh so that no job's text can hold it."""
        delimiter = "\x1f" + "".join(secrets.choice("!#%+-./:=@^~") for _ in range(12))
        options = ("--allusers", "--allocations", "--duplicates", "--parsable2", f"--delimiter={delimiter}")
        text = readable(self.run("sacct", *options, f"--format={COLUMNS}", *selection))
        return read_text(text.split("\n"), local_zone())

    def names(self, *query: str) -> Sequence[str]:
        return self.run("sacctmgr", "--noheader", "--parsable2", "show", *query).split()

    def _json(self, *command: str) -> dict[str, Any]:
        try:
            document: dict[str, Any] = json.loads(self.run(*command), strict=False)
        except ValueError:
            raise OutageError(f"Slurm: {command[0]} --json did not print JSON.") from None
        if errors := document.get("errors"):
            raise OutageError(f"Slurm: {command[0]} failed: {json.dumps(errors[0])[:300]}")
        return document


def readable(text: str) -> str:
    """Text that can be stored and shown."""
    return text.encode(errors="replace").decode()


def read_jobs(entries: Iterable[Any]) -> tuple[list[SlurmJob], list[str]]:
    """The jobs, and a warning for each that is unreadable. An array's waiting tasks are still one job."""
    jobs, warnings = [], []
    for entry in entries:
        try:
            jobs.append(_job(entry))
        except (KeyError, TypeError, ValueError, IndexError) as error:
            warnings.append(f"Slurm's job {entry.get('job_id')} is unreadable, and left out: {error!r}.")
    return jobs, warnings


def tasks_of(job: SlurmJob) -> list[SlurmJob]:
    """An array's next tasks, or else the job itself."""
    return [job if task == job.id else replace(job, id=task) for task in tasks_in(job.id)]


def read_nodes(document: Mapping[str, Any]) -> list[SlurmNode]:
    """From `scontrol --json show node` or `sinfo --json`, which may list a node once for each partition."""
    nodes: dict[str, SlurmNode] = {}
    for node in map(_node, document["nodes"] if "nodes" in document else _ungrouped(document["sinfo"])):
        nodes[node.name] = replace(node, partitions=node.partitions | nodes.get(node.name, node).partitions)
    return list(nodes.values())


def read_reservations(text: str) -> list[SlurmReservation]:
    """The reservations that take GPUs. One of licences, or of some cores, leaves them to other jobs."""
    found = []
    for entry in entries_in(text, "ReservationName"):
        start, end = (instant_in(entry[key], local_zone()) for key in ("StartTime", "EndTime"))
        nodes = expand_hostlist(entry["Nodes"])
        if start and end and nodes and ("CoreIDs" not in entry or gpus_in(entry.get("TRES", ""))[0]):
            window = Maintenance(entry["ReservationName"], start, end, nodes)
            found.append(SlurmReservation(window, "MAINT" in entry.get("Flags", "").split(",")))
    return found


def entries_in(text: str, first_key: str) -> Iterator[dict[str, str]]:
    """The `Key=value` entries of `scontrol show`. A value ends at its first space."""
    for entry in re.split(f"(?m)^(?={first_key}=)", text)[1:]:
        yield dict(reversed(re.findall(r"(?<!\S)([\w:/]+)=(\S*)", entry)))


def _job(entry: Mapping[str, Any]) -> SlurmJob:
    def number(key: str) -> int:
        return number_in(entry.get(key)) or 0

    def text(key: str) -> str:
        return str(entry.get(key) or "")

    ranges = text("array_task_string").partition("%")[0]
    task = f"[{ranges}]" if ranges else number_in(entry.get("array_task_id"))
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
    asked = [(gpus_in(text(key)), count) for key, count in times.items()]
    given = [gpus_in(detail)[0] for detail in entry.get("gres_detail") or ()]
    gpus = sum(given) or max(gpus_in(tres)[0], *(each * count for (each, _), count in asked))
    comment, pin_note = split_pin_note(text("comment"))
    cpus, memory_gb = cpus_and_memory_gb(tres)
    return SlurmJob(
        id=job_id(
            entry["job_id"], number("array_job_id"), task, number("het_job_id"), number("het_job_offset")
        ),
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
        comment=comment,
        pin_note=pin_note,
        submitted=float(number("submit_time")),
        eligible=float(number("eligible_time")),
        started=float(number("start_time")),
        limit_seconds=number("time_limit") * MINUTE or None,
        attempt=number("restart_cnt"),
        gpus=gpus,
        gpu_type=next((kind for (_, kind), _ in asked if kind), None),
        gpus_per_node=gpus_in(text("tres_per_node"))[0],
        node_count=node_count,
        cpus=cpus,
        memory_gb=memory_gb,
        nodes=dict(zip(nodes, given, strict=True)) if len(given) == len(nodes) else spread(gpus, nodes),
        completing_on=expand_hostlist(text("nodes")) if "COMPLETING" in states else (),
        required=text("required_nodes"),
        excluded=text("excluded_nodes"),
        features=text("features"),
        dependency=text("dependency"),
        reservation=text("resv_name"),
        most_tasks=number("array_max_tasks"),
        is_exclusive="none" in words_in(entry.get("shared")),
        may_requeue=bool(entry.get("requeue") and entry.get("batch_flag")),
    )


def _node(entry: Mapping[str, Any]) -> SlurmNode:
    states = {word.upper() for word in (*words_in(entry["state"]), *words_in(entry.get("state_flags")))}
    memory = (number_in(entry["real_memory"]) or 0) - (number_in(entry.get("specialized_memory")) or 0)
    return SlurmNode(
        entry["name"],
        *gpus_in(entry["gres"] or ""),
        cpus=float(number_in(entry.get("effective_cpus") or entry["cpus"]) or 0),
        memory_gb=memory / 1024,
        state="failed" if states & _FAILED else "drained" if states & (_DRAINED | _IN_TRANSIT) else "up",
        features=frozenset(words_in(entry["features"])),
        partitions=frozenset(words_in(entry["partitions"])),
    )


def _ungrouped(groups: list[Any]) -> Iterator[dict[str, Any]]:
    for group in groups:
        for name in group["nodes"]["nodes"]:
            yield {
                "name": name,
                "state": group["node"]["state"],
                "gres": group["gres"]["total"],
                "cpus": group["cpus"]["minimum"],
                "real_memory": group["memory"]["minimum"],
                "features": group["features"]["total"],
                "partitions": group["partition"]["name"],
            }
