"""Who pays for what, in the usage report."""

from typing import Literal

from gpuplan.config.documents import Section
from gpuplan.config.services import Zone


class BillingSettings(Section):
    """`headroom` and `lost_work` name who pays: the `team` that held the GPUs, or the `cluster`."""

    time_zone: Zone = "UTC"
    headroom: Literal["team", "cluster"] = "team"
    lost_work: Literal["team", "cluster"] = "cluster"
