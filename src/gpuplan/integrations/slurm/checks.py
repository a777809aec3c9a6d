"""Whether this Slurm is set up for gpuplan. Nothing is submitted or changed."""

from collections.abc import Iterator, Sequence

from gpuplan.config.cluster import QueueSettings
from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import CheckResult
from gpuplan.integrations.slurm.commands import SlurmCommands
from gpuplan.integrations.slurm.jobs import SlurmJob
from gpuplan.integrations.slurm.levels import MOST_PRIORITY
from gpuplan.integrations.slurm.limits import read_limits
from gpuplan.integrations.slurm.nodes import SlurmNode
from gpuplan.integrations.slurm.priority import read_factors
from gpuplan.integrations.slurm.site import Site, read_site
from gpuplan.model.errors import OutageError
from gpuplan.model.wording import counted

OLDEST_VERSION = (22, 5)
PLUGIN = "deploy/slurm/job_submit.lua"
DEFAULT_BACKFILL_SECONDS = 30


def check(commands: SlurmCommands, settings: Settings) -> Iterator[CheckResult]:
    try:
        version = "{}.{:02}".format(*commands.version)
        yield _result(commands.version >= OLDEST_VERSION, f"Slurm is version {version}.", "Upgrade to 22.05.")
        site, nodes, (jobs, _) = read_site(commands), commands.nodes(), commands.jobs()
    except OutageError as error:
        fix = "Put Slurm's commands, with its JSON plugins, on PATH or behind slurm.prefix"
        yield CheckResult("error", str(error), f"{fix}; try scontrol ping.")
        return
    yield CheckResult("ok", f"Slurm answers, with {sum(n.gpus for n in nodes if not n.unit.sharing)} GPUs.")
    yield from _accounting(commands, site)
    yield from _limits(commands, site)
    if settings.applied_queues or site.setting("PrivateData"):
        yield _rights(commands, site)
    for queue in settings.queues:
        if queue.name in site.partitions:
            yield from _queue(queue, [job for job in jobs if queue.name in job.partitions], site)
        elif not settings.kubernetes:
            yield CheckResult("error", f"Slurm has no partition {queue.name}.", "Correct queues[].name.")
    if any(queue.control == "priority" for queue in settings.queues):
        yield from _priorities(commands, site)
    if not settings.held_queues.isdisjoint(site.partitions):
        yield from _pinning(settings, nodes, site)


def _result(is_fine: bool, what: str, fix: str) -> CheckResult:
    return CheckResult("ok", what) if is_fine else CheckResult("error", what, fix)


def _accounting(commands: SlurmCommands, site: Site) -> Iterator[CheckResult]:
    try:
        commands.accounting("--starttime=now-60")
        yield CheckResult("ok", "Slurm's accounting answers.")
    except OutageError as error:
        yield CheckResult("error", str(error), "Run slurmdbd: run times are learnt from its records.")
    if "gres/gpu" not in site.setting("AccountingStorageTRES").split(","):
        fix = "Add gres/gpu to AccountingStorageTRES in slurm.conf."
        yield CheckResult("error", "Slurm does not record jobs' GPUs.", fix)
    if "job_comment" in site.setting("AccountingStoreFlags"):
        yield CheckResult("ok", "Slurm records jobs' comments.")
    else:
        what = "Slurm does not record comments, so ended jobs lose their descriptions."
        fix = "Add job_comment to AccountingStoreFlags in slurm.conf."
        yield CheckResult("warning", what, fix)


def _limits(commands: SlurmCommands, site: Site) -> Iterator[CheckResult]:
    if not site.enforces_limits:
        yield CheckResult("ok", "Slurm enforces no limits of QOSes or associations.")
        return
    try:
        count = counted(len(read_limits(commands, site).associations), "association")
        yield CheckResult("ok", f"Slurm enforces limits, and those of its QOSes and {count} can be read.")
    except OutageError as error:
        fix = "Try scontrol show assoc_mgr. Without it, a job that a limit stops is tried and backed off."
        yield CheckResult("warning", f"Slurm's limits cannot be read. {error}", fix)


def _rights(commands: SlurmCommands, site: Site) -> CheckResult:
    try:
        user = commands.run("id", "-un").strip()
        is_slurm = user in ("root", site.setting("SlurmUser").partition("(")[0])
        levels = ["Administrator"] if is_slurm else commands.names("user", user, "format=AdminLevel")
    except OutageError as error:
        return CheckResult("warning", f"Operator rights are unconfirmed. {error}", "See sacctmgr show user.")
    may = not {"Operator", "Administrator"}.isdisjoint(levels)
    what = f"{user} {'has' if may else 'lacks'} operator rights in Slurm."
    return _result(may, what, f"Run: sacctmgr modify user {user} set AdminLevel=Operator")


def _queue(queue: QueueSettings, jobs: Sequence[SlurmJob], site: Site) -> Iterator[CheckResult]:
    """Slurm does not show what its plugin does, so the partition's jobs are the evidence."""
    name, held = queue.name, sum(job.waits_for_gpuplan for job in jobs)
    unmarked = [job for job in jobs if job.gpus and not (job.mark or job.is_heterogeneous)]
    if site.is_closed(name):
        yield CheckResult(
            "warning", f"{name} is not up, so none of its jobs start.", "See scontrol show partition."
        )
    if not queue.apply and held:
        what = f"{name} is in shadow, so nothing will start its {counted(held, 'held job')}."
        fix = (
            f"Set apply: true. Or take {name} out of job_submit.lua, and run `gpuplan release` and "
            "`gpuplan resume`. If it was never applied, use scontrol release as root."
        )
        yield CheckResult("warning", what, fix)
    elif not queue.apply:
        yield CheckResult("ok", f"{name} is in shadow, and holds no jobs for gpuplan.")
    elif queue.control == "priority" and any(job.mark and job.is_waiting for job in jobs):
        what = f"{name} is steered by priority, but the plugin held some of its jobs for gpuplan to release."
        yield CheckResult("warning", what, f"Take {name} out of job_submit.lua.")
    elif queue.control == "priority":
        yield CheckResult("ok", f"{name} is steered by priority.")
    elif not site.has_lua_plugin:
        fix = f"Install {PLUGIN}, or give the queue control: priority, which needs no plugin."
        yield CheckResult("error", f"No Lua plugin holds the jobs of {name}.", fix)
    elif unmarked:
        what = f"The plugin has not marked {counted(len(unmarked), 'GPU job')} of {name}."
        fix = f"Install today's {PLUGIN}, and list {name} in it. Jobs from before that have no mark."
        yield CheckResult("warning", what, fix)
    elif any(job.mark for job in jobs):
        yield CheckResult("ok", f"{name} holds its jobs for gpuplan.")
    else:
        fix = f"Submit a GPU job to {name}: squeue should show it as JobHeldUser."
        yield CheckResult("warning", f"{name} has no GPU jobs to show that it holds them.", fix)


def _priorities(commands: SlurmCommands, site: Site) -> Iterator[CheckResult]:
    if not site.has_multifactor_priority:
        fix = "Set PriorityType=priority/multifactor in slurm.conf."
        yield CheckResult("error", "Slurm's priority plugin takes no SiteFactor.", fix)
        return
    try:
        read_factors(commands)
        yield CheckResult("ok", "Slurm's priorities take a SiteFactor, and sprio shows it.")
    except OutageError as error:
        yield CheckResult("error", str(error), "Put sprio on PATH or behind slurm.prefix.")
    if (plugin := site.setting("PrioritySiteFactorPlugin")) and not plugin.endswith("none"):
        fix = "Remove PrioritySiteFactorPlugin, or use control: hold."
        yield CheckResult("warning", f"{plugin} sets SiteFactors too, and may undo gpuplan's order.", fix)
    if site.total_weight > MOST_PRIORITY:
        what = f"The priority weights add up to {site.total_weight:,}, which a SiteFactor may not outweigh."
        yield CheckResult("warning", what, f"Scale them all down, to {MOST_PRIORITY:,} or less together.")
    if site.setting("SchedulerType") != "sched/backfill":
        fix = "Set SchedulerType=sched/backfill in slurm.conf."
        yield CheckResult(
            "warning", "Slurm does not backfill, so a job that does not fit holds up the rest.", fix
        )


def _pinning(settings: Settings, nodes: Sequence[SlurmNode], site: Site) -> Iterator[CheckResult]:
    held = settings.held_queues
    shared = {name for node in nodes if node.gpus and node.partitions & held for name in node.partitions}
    if others := ", ".join(sorted(shared - held)):
        fix = "Use control: priority, or separate nodes. Otherwise gpuplan lifts its holds while those wait."
        yield CheckResult("warning", f"Slurm itself starts jobs of {others} on the same nodes.", fix)
    if any(site.of_partition(name, "PreemptMode") not in ("", "OFF") for name in held):
        fix = "Set PreemptMode=OFF on the applied partitions, unless that is wanted."
        yield CheckResult("warning", "Slurm may preempt jobs that gpuplan starts.", fix)
    parameters = dict(each.partition("=")[::2] for each in site.setting("SchedulerParameters").split(","))
    backfill = int(parameters.get("bf_interval", DEFAULT_BACKFILL_SECONDS))
    grace = settings.slurm.start_grace_seconds if settings.slurm else 0
    if grace <= backfill:
        what = f"Slurm backfills every {backfill} s, so a pinned job may be withdrawn before its turn."
        yield CheckResult("warning", what, f"Set slurm.start_grace_seconds to {2 * backfill}.")
    if not site.counts_memory(held):
        yield CheckResult("ok", "Slurm does not count memory, so neither does the plan.")
