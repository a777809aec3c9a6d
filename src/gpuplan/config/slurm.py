"""How Slurm is reached."""

from gpuplan.config.documents import Section


class SlurmSettings(Section):
    """`prefix` goes before each of Slurm's commands, for one that must run as another user."""

    prefix: tuple[str, ...] = ()
