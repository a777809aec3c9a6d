"""How Slurm is reached."""

from pydantic import PositiveFloat

from gpuplan.config.documents import Section


class SlurmSettings(Section):
    """`prefix` goes before each of Slurm's commands, for one that must run as another user."""

    prefix: tuple[str, ...] = ()
    timeout_seconds: PositiveFloat = 20
    start_grace_seconds: PositiveFloat = 60
