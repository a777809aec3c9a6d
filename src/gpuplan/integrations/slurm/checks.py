"""Whether this Slurm is set up for gpuplan. Nothing is submitted or changed."""

import re
from collections.abc import Iterator, Mapping, Sequence

from gpuplan.config.cluster import QueueSettings
from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import CheckResult
from gpuplan.integrations.slurm.commands import SlurmCommands, SlurmJob, SlurmNode, entries_in
from gpuplan.model.errors import OutageError

OLDEST_VERSION = (22, 5)
PLUGIN = "deploy/slurm/job_submit.lua"


def check(commands: SlurmCommands, settings: Settings) -> Iterator[CheckResult]:
    try:
        version = "{}.{:02}".format(*commands.version)
        yield _result(commands.version >= OLDEST_VERSION, f"Slurm is version {version}.", "Upgrade to 22.05.")
        config = dict(re.findall(r"(?m)^(\w+) *= (.*)$", commands.run("scontrol", "show", "config")))
        nodes, (jobs, _) = commands.nodes(), commands.jobs()
        partitions = commands.run("scontrol", "--all", "show", "partition")
    except OutageError as error:
        fix = "Put Slurm's commands, with its JSON plugins, on PATH or behind slurm.prefix"
        yield CheckResult("error", str(error), f"{fix}; try scontrol ping.")
        return
    yield CheckResult("ok", f"Slurm answers, with {sum(node.gpus for node in nodes)} GPUs.")
    yield from _accounting(commands, config)
    if any(queue.apply for queue in settings.queues) or "jobs" in config.get("PrivateData", ""):
        yield _rights(commands, config)
    known = {entry["PartitionName"] for entry in entries_in(partitions, "PartitionName")}
    for queue in settings.queues:
        if queue.name in known:
            yield from _holding(queue, [job for job in jobs if queue.name in job.partitions], config)
        elif not settings.kubernetes:
            yield CheckResult("error", f"Slurm has no partition {queue.name}.", "Correct queues[].name.")
    yield from _other_partitions(settings, nodes, config)


def _result(is_fine: bool, what: str, fix: str) -> CheckResult:
    return CheckResult("ok", what) if is_fine else CheckResult("error", what, fix)


def _accounting(commands: SlurmCommands, config: Mapping[str, str]) -> Iterator[CheckResult]:
    try:
        commands.accounting("--starttime=now-60")
        yield CheckResult("ok", "Slurm's accounting answers.")
    except OutageError as error:
        yield CheckResult("error", str(error), "Run slurmdbd: run times are learnt from its records.")
    if "gres/gpu" not in config.get("AccountingStorageTRES", "").split(","):
        fix = "Add gres/gpu to AccountingStorageTRES in slurm.conf."
        yield CheckResult("error", "Slurm does not record jobs' GPUs.", fix)
    if "job_comment" in config.get("AccountingStoreFlags", ""):
        yield CheckResult("ok", "Slurm records jobs' comments.")
    else:
        what = "Slurm does not record comments, so ended jobs lose their descriptions."
        fix = "Add job_comment to AccountingStoreFlags in slurm.conf."
        yield CheckResult("warning", what, fix)


def _rights(commands: SlurmCommands, config: Mapping[str, str]) -> CheckResult:
    try:
        user = commands.run("id", "-un").strip()
        is_slurm = user in ("root", config.get("SlurmUser", "").partition("(")[0])
        levels = ["Administrator"] if is_slurm else commands.names("user", user, "format=AdminLevel")
    except OutageError as error:
        return CheckResult("warning", f"Operator rights are unconfirmed. {error}", "See sacctmgr show user.")
    may = not {"Operator", "Administrator"}.isdisjoint(levels)
    what = f"{user} {'has' if may else 'lacks'} operator rights in Slurm."
    return _result(may, what, f"Run: sacctmgr modify user {user} set AdminLevel=Operator")


def _holding(
    queue: QueueSettings, jobs: Sequence[SlurmJob], config: Mapping[str, str]
) -> Iterator[CheckResult]:
    """Slurm does not show what its plugin does, so the partition's jobs are the evidence."""
    name, held = queue.name, sum(job.is_held for job in jobs)
    loose = sum(bool(j.gpus and j.priority and not j.pin_note and not j.is_heterogeneous) for j in jobs)
    if not queue.apply and held:
        fix = f"Unless their owners held them, take {name} out of job_submit.lua and release them."
        yield CheckResult("warning", f"{name} is in shadow, so nothing will start its {held} held jobs.", fix)
    elif not queue.apply:
        yield CheckResult("ok", f"{name} is in shadow, and holds no jobs.")
    elif "lua" not in config.get("JobSubmitPlugins", ""):
        fix = f"Install {PLUGIN}. Until then, only jobs submitted with --hold are planned."
        yield CheckResult("warning", f"No Lua plugin holds the jobs of {name}.", fix)
    elif loose:
        what = f"{loose} jobs in {name} were not held, or not released by gpuplan."
        fix = f"List {name} in job_submit.lua, and stop whatever else releases its jobs."
        yield CheckResult("warning", what, fix)
    elif held or any(job.pin_note for job in jobs):
        yield CheckResult("ok", f"{name} holds its jobs for gpuplan.")
    else:
        fix = f"Submit a GPU job to {name}: squeue should show it as JobHeldUser."
        yield CheckResult("warning", f"{name} has no GPU jobs to show that it holds them.", fix)


def _other_partitions(
    settings: Settings, nodes: Sequence[SlurmNode], config: Mapping[str, str]
) -> Iterator[CheckResult]:
    applied = settings.applied_queues
    shared = {name for node in nodes if node.gpus and node.partitions & applied for name in node.partitions}
    if others := ", ".join(sorted(shared - applied)):
        fix = "gpuplan plans around them. For firm start times, give applied partitions their own nodes."
        yield CheckResult("warning", f"Slurm itself starts jobs of {others} on the same nodes.", fix)
    if shared and config.get("PreemptMode", "OFF") != "OFF":
        fix = "Set PreemptMode=OFF on the applied partitions, unless that is wanted."
        yield CheckResult("warning", "Slurm may preempt jobs that gpuplan starts.", fix)
