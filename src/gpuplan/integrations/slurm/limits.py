"""The limits of QOSes and associations, as `UsageLimit`s that a plan can keep to.

They are read from slurmctld, which enforces them, and which answers while slurmdbd is down. Limits on time
used, such as GrpTRESMins, and on distinct nodes are left out, as are licences and a limit on a GPU type that
the job does not name. A job that one of those stops is withdrawn and backed off.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from gpuplan.integrations.slurm.commands import SlurmCommands
from gpuplan.integrations.slurm.jobs import SlurmJob
from gpuplan.integrations.slurm.notation import entries_in
from gpuplan.integrations.slurm.site import Site
from gpuplan.model.errors import OutageError
from gpuplan.model.snapshot import UsageLimit
from gpuplan.model.units import MINUTE

Entry: TypeAlias = Mapping[str, str]

# By whom a limit is shared: the keys that slurmctld shows, with their names in sacctmgr.
_QOS_KEYS = {
    "group": {"GrpJobs": "GrpJobs", "GrpTRES": "GrpTRES"},
    "user": {"MaxJobsPU": "MaxJobsPerUser", "MaxTRESPU": "MaxTRESPerUser"},
    "account": {"MaxJobsPA": "MaxJobsPerAccount", "MaxTRESPA": "MaxTRESPerAccount"},
    "job": {"MaxTRESPJ": "MaxTRESPerJob", "MaxWallPJ": "MaxWall"},
}
_ASSOCIATION_KEYS = {"group": _QOS_KEYS["group"], "user": {"MaxJobs": "MaxJobs"}, "job": _QOS_KEYS["job"]}


class Owner(NamedTuple):
    """All that decides which limits a job is under."""

    user: str
    account: str
    qos: str
    partition: str

    @classmethod
    def of(cls, job: SlurmJob) -> "Owner":
        return cls(job.user, job.account, job.qos, job.partitions[0] if job.partitions else "")


class _Cap(NamedTuple):
    """One limit on one resource. `holder` tells apart the users or accounts that each have it."""

    name: str
    scope: str
    resource: str
    most: float
    holder: str = ""


@dataclass(frozen=True, slots=True)
class Limits:
    """Associations by account, user and partition; QOSes by name; and those that override a partition's."""

    associations: Mapping[tuple[str, str, str], Entry] = field(default_factory=dict)
    qoses: Mapping[str, Entry] = field(default_factory=dict)
    overriding: Collection[str] = ()

    def on(self, jobs: Iterable[SlurmJob], planned: Collection[str], site: Site) -> list[UsageLimit]:
        """The limits that could keep a planned job waiting. The other running jobs use up their part."""
        amounts, used = defaultdict[_Cap, dict[str, float]](dict), defaultdict[_Cap, float](float)
        caps_of: dict[Owner, dict[_Cap, bool]] = {}
        for job in jobs if self.associations else ():
            if (owner := Owner.of(job)) not in caps_of:
                caps_of[owner] = self._caps(owner, site)
            for cap, is_in_force in caps_of[owner].items():
                amount = _amount(job, cap.resource)
                if cap.scope == "job":
                    counts = is_in_force and job.is_waiting and amount > cap.most
                else:
                    counts = bool(amount) and (is_in_force or job.is_running)
                if counts and job.id in planned:
                    amounts[cap][job.id] = amount
                elif counts and job.is_running:
                    used[cap] += amount
        limits = (UsageLimit(cap.name, cap.most - used[cap], each) for cap, each in amounts.items())
        return [limit for limit in limits if sum(limit.amounts.values()) > limit.most]

    def _caps(self, owner: Owner, site: Site) -> dict[_Cap, bool]:
        """Each cap that counts the owner's jobs, and whether it is in force for them.

        Of like caps, the partition's QOS goes before the job's, and that before every association.
        """
        names = [site.of_partition(owner.partition, "QoS"), owner.qos]
        caps, decided = dict[_Cap, bool](), set[tuple[str, str]]()
        for name in dict.fromkeys(reversed(names) if owner.qos in self.overriding else names):
            for cap in _caps_in(self.qoses.get(name, {}), _QOS_KEYS, f"QOS {name}"):
                holder = {"user": owner.user, "account": owner.account}.get(cap.scope, "")
                caps[cap._replace(holder=holder)] = (cap.scope, cap.resource) not in decided
                decided.add((cap.scope, cap.resource))
        if ("account", "jobs") in decided:
            decided.add(("user", "jobs"))
        for index, (whose, entry) in enumerate(self._lineage(owner)):
            # A user's association shows the Max limits that it inherits, so only Grp limits add up.
            for cap in _caps_in(entry, _ASSOCIATION_KEYS, whose):
                if index == 0 or cap.scope == "group":
                    caps[cap._replace(holder=entry["ID"])] = (cap.scope, cap.resource) not in decided
        return caps

    def _lineage(self, owner: Owner) -> Iterator[tuple[str, Entry]]:
        """The user's association, its account's, and so on up."""
        account, found = owner.account, self.associations
        if own := found.get((account, owner.user, owner.partition)) or found.get((account, owner.user, "")):
            yield f"user {owner.user}", own
            while entry := found.get((account, "", "")):
                yield f"account {account}", entry
                account = _plain(entry["ParentAccount"])


def read_limits(commands: SlurmCommands, site: Site) -> Limits:
    text = commands.run("scontrol", "--oneliner", "show", "assoc_mgr", "flags=assoc,qos")
    associations, _, qoses = re.sub("[{}]", " ", text).partition("QOS Records")
    overriding = []
    if any(site.of_partition(name, "QoS") for name in site.partitions):
        with suppress(OutageError):  # Only slurmdbd shows a QOS's flags.
            rows = commands.names("qos", "format=Name,Flags")
            overriding = [row.partition("|")[0] for row in rows if "OverPartQOS" in row]
    return Limits(
        {
            (entry["Account"], _plain(entry["UserName"]), entry["Partition"]): entry
            for entry in entries_in(associations, "ClusterName")
        },
        {_plain(entry["QOS"]): entry for entry in entries_in(qoses, "QOS")},
        overriding,
    )


def _caps_in(entry: Entry, keys: Mapping[str, Mapping[str, str]], whose: str) -> Iterator[_Cap]:
    """A limit is followed by its use, as in `MaxJobs=7(2)` or `GrpTRES=cpu=N(2),mem=4096(2000)`."""
    for scope, names in keys.items():
        for key, name in names.items():
            for resource, most in re.findall(r"(?:^|,)(?:([^,=]+)=)?(\d+)", entry.get(key, "")):
                said = f"{resource}={most}" if resource else f"{most} minutes" if name == "MaxWall" else most
                if resource != "node" or scope == "job":
                    resource = resource or ("minutes" if name == "MaxWall" else "jobs")
                    yield _Cap(f"{whose}'s {name} of {said}", scope, resource, float(most))


def _amount(job: SlurmJob, resource: str) -> float:
    own = {
        "jobs": 1,
        "minutes": (job.limit_seconds or 0) / MINUTE,
        f"gres/{job.sharing or 'gpu'}": job.gpus,
        "mem": job.memory_gb * 1024,
    }
    return own.get(resource) or _counts_in(job.tres).get(resource, 0)


@lru_cache(maxsize=4096)
def _counts_in(tres: str) -> dict[str, float]:
    return {resource: float(count) for resource, count in re.findall(r"([^,=]+)=(\d+)(?=,|$)", tres)}


def _plain(name: str) -> str:
    """`alice(4001)` is alice."""
    return name.partition("(")[0]
