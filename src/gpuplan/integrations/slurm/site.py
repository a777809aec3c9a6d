"""How a site has configured Slurm: the settings and partitions that decide what a job gets."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gpuplan.integrations.slurm.commands import SlurmCommands
from gpuplan.integrations.slurm.notation import UNSET, entries_in, seconds_in


@dataclass(frozen=True, slots=True)
class Site:
    """The keys of `scontrol show config`, and those of each partition."""

    config: Mapping[str, str] = field(default_factory=dict)
    partitions: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def setting(self, key: str) -> str:
        """Its value, or "" if it has none."""
        value = self.config.get(key, "").strip()
        return "" if value in UNSET or value == "none" else value

    def of_partition(self, name: str, key: str) -> str:
        value = self.partitions.get(name, {}).get(key, "")
        return "" if value in UNSET else value

    @property
    def has_lua_plugin(self) -> bool:
        return "lua" in self.setting("JobSubmitPlugins")

    @property
    def enforces_limits(self) -> bool:
        return "limits" in self.setting("AccountingStorageEnforce")

    @property
    def has_multifactor_priority(self) -> bool:
        return self.setting("PriorityType") == "priority/multifactor"

    @property
    def total_weight(self) -> int:
        """The most priority that a job can have without a SiteFactor."""
        weights = " ".join(self.setting(key) for key in self.config if key.startswith("PriorityWeight"))
        return sum(map(int, re.findall(r"(?<![^=\s])\d+", weights)))

    def age_priority(self, seconds: float) -> int:
        """The priority that a job would have gained by waiting that long, had it not been held."""
        if not self.has_multifactor_priority or "ACCRUE_ALWAYS" in self.setting("PriorityFlags"):
            return 0
        oldest = seconds_in(self.setting("PriorityMaxAge")) or 1
        return int(int(self.setting("PriorityWeightAge") or 0) * min(max(seconds, 0) / oldest, 1))

    def counts_memory(self, partitions: Iterable[str]) -> bool:
        """Whether jobs on one node use up its memory. Under CR_Core, each need only fit by itself."""
        default = self.setting("SelectTypeParameters") or "CR_CORE_MEMORY"
        chosen = (self.of_partition(name, "SelectTypeParameters") or default for name in partitions)
        return any("MEMORY" in parameters.upper() for parameters in chosen)

    def gives_whole_nodes(self, partitions: Iterable[str]) -> bool:
        is_linear = self.setting("SelectType") == "select/linear"
        return is_linear or all(
            self.of_partition(name, "OverSubscribe") == "EXCLUSIVE" for name in partitions
        )

    def is_closed(self, partition: str) -> bool:
        """A partition that is draining still starts the jobs that it has."""
        return self.of_partition(partition, "State") in ("DOWN", "INACTIVE")


def read_site(commands: SlurmCommands) -> Site:
    config = re.findall(r"(?m)^(\w+) *= (.*)$", commands.run("scontrol", "show", "config"))
    partitions = entries_in(commands.run("scontrol", "--all", "show", "partition"), "PartitionName")
    return Site(dict(config), {entry["PartitionName"]: entry for entry in partitions})
