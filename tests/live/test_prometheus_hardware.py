"""Past jobs on slices and on other vendors' GPUs, from synthetic series in a real Prometheus."""

from gpuplan.config.settings import Settings
from gpuplan.integrations.prometheus.export import past_exports
from tests.integrations.prometheus.state_metrics import END, START, pod
from tests.live.prometheus_rig import prometheus, series  # noqa: F401


def test_slices_and_the_configured_resources_are_asked_for(prometheus):  # noqa: F811
    resources = {"mig": "nvidia_com_mig_1g_10gb", "amd": "amd_com_gpu", "nic": "rdma_hca"}
    prometheus.serve(
        *(
            series(metric, labels | ({"resource": resource} if "resource" in labels else {}), values)
            for name, resource in resources.items()
            for metric, labels, values in pod(name, "", 2, 1, 1, 2, gone=3, node=f"{name}-0")
            if values
        )
    )
    settings = Settings(
        nodes=[{"name": "mig", "gpus": 8}, {"name": "amd", "gpus": 8, "pool": "amd"}],
        pools=[{"name": "amd", "gpu_resource": "amd.com/gpu"}],
        prometheus={"url": prometheus.url},
    )
    (jobs,) = past_exports(settings, START, END)
    assert set(jobs.table["ran_on"]) == {"mig-0@1g.10gb=2", "amd-0=2"}
