"""One reading of Slurm, in which what seldom changes is not asked for every time."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass

from gpuplan.config.settings import Settings
from gpuplan.integrations.slurm.commands import SlurmCommands
from gpuplan.integrations.slurm.first_plugin import FirstPluginHolds
from gpuplan.integrations.slurm.jobs import SlurmJob
from gpuplan.integrations.slurm.limits import Limits, Owner, read_limits
from gpuplan.integrations.slurm.nodes import SlurmNode, SlurmReservation
from gpuplan.integrations.slurm.site import Site, read_site
from gpuplan.model.errors import OutageError
from gpuplan.model.gpu_units import SLURM_SHARING
from gpuplan.model.wording import named

JOBS_KEPT_SECONDS = 1
NODES_KEPT_SECONDS = 60
SITE_KEPT_SECONDS = 120


@dataclass(frozen=True, slots=True)
class Reading:
    """All that is known of Slurm at one time."""

    jobs: list[SlurmJob]
    nodes: list[SlurmNode]
    reservations: list[SlurmReservation]
    site: Site
    limits: Limits
    warnings: list[str]


class Reader:
    """Reads the jobs each time, the nodes whenever a job has changed, and the rest when it is old."""

    def __init__(self, settings: Settings, commands: SlurmCommands) -> None:
        self._settings, self._commands = settings, commands
        self._first_plugin = FirstPluginHolds(commands)
        self._last: Reading | None = None
        pools = [settings.pool(name) for name in settings.pools_of("slurm")]
        self._sharing = [name for name in SLURM_SHARING if any(pool.gpu_resource == name for pool in pools)]
        # A spot node's notice is short.
        self._nodes_kept = 0 if any(pool.spot for pool in pools) else NODES_KEPT_SECONDS
        self._site, self._limits, self._owners = Site(), Limits(), set[Owner]()
        self._jobs_due = self._nodes_due = self._site_due = -math.inf

    def read(self) -> Reading:
        jobs, warnings = self.jobs()
        last, now = self._last, time.monotonic()
        if last and now < self._nodes_due and _states(jobs) == _states(last.jobs):
            nodes, reservations = last.nodes, last.reservations
        else:
            nodes, reservations = self._commands.nodes(), self._commands.reservations()
            self._nodes_due = now + self._nodes_kept
        # slurmctld shows a QOS's limits for each user only once someone has a job under it.
        owners = {
            Owner.of(job) for job in jobs if job.is_waiting and any(map(self._settings.queue, job.partitions))
        }
        if self.site().enforces_limits and not owners <= self._owners:
            try:
                self._limits = read_limits(self._commands, self._site)
            except (OutageError, KeyError) as error:
                warnings.append(f"The limits of QOSes and associations could not be read. {error}")
            self._owners |= owners
        self._last = Reading(jobs, nodes, reservations, self._site, self._limits, warnings)
        self._jobs_due = now + JOBS_KEPT_SECONDS
        return self._last

    def site(self) -> Site:
        if time.monotonic() >= self._site_due:
            self._site, self._owners = read_site(self._commands), set()
            self._limits = self._limits if self._site.enforces_limits else Limits()
            self._site_due = time.monotonic() + SITE_KEPT_SECONDS
        return self._site

    def forget_nodes(self) -> None:
        self._nodes_due = -math.inf

    def forget_site(self) -> None:
        self._site_due = -math.inf

    def recent_jobs(self, families: Collection[str]) -> list[SlurmJob]:
        """The jobs of a reading that has only just been taken, once, if these waited in it. Or else new ones.

        Listing the jobs is the slowest part of a start.
        """
        is_recent, self._jobs_due = time.monotonic() < self._jobs_due, -math.inf
        if (
            self._last
            and is_recent
            and {j.family for j in self._last.jobs if j.waits_for_gpuplan} >= set(families)
        ):
            return self._last.jobs
        return self.jobs()[0]

    def jobs(self) -> tuple[list[SlurmJob], list[str]]:
        """The jobs as they are now, and a warning for each that cannot be made out."""
        jobs, warnings = self._commands.jobs(self._sharing)
        self._jobs_due = -math.inf
        queues = {queue.name for queue in self._settings.queues if queue.control == "hold"}
        jobs, doubtful = self._first_plugin.recognised(jobs, queues if self.site().has_lua_plugin else ())
        if doubtful:
            warnings.append(
                f"Until Slurm's accounting shows how, it is not known who held {named('job', doubtful)}."
            )
        return jobs, warnings


def _states(jobs: list[SlurmJob]) -> set[tuple[str, str, bool]]:
    return {(job.id, job.state, job.is_held) for job in jobs}
