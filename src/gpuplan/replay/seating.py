"""Room for a job on a cluster as it stands, with no policy involved."""

from gpuplan.control.placement import find_block
from gpuplan.domain.cluster import by_pool
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.workloads import GpusByNode, Submission


def room_for(job: Submission, snapshot: Snapshot) -> GpusByNode | None:
    free = snapshot.free_gpus()
    for pool, nodes in by_pool(snapshot.nodes).items():
        if job.may_use(pool) and (block := find_block(nodes, free, job.gpus, job.gpus_per_node)):
            return block
    return None
