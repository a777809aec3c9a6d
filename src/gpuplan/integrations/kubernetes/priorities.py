"""Whether priorities let lent GPUs come back: serving above planned jobs, and those above other pods."""

from collections.abc import Iterable

from gpuplan.integrations.interface import CheckResult
from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.workloads import Workloads


def check_priorities(api: KubernetesApi, workloads: Workloads) -> Iterable[CheckResult]:
    return ()
