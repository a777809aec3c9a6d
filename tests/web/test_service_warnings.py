"""A service that is below its floor, or whose forecast exceeds `max_gpus`, shows in every view."""

from dataclasses import replace

import pandas as pd
import pytest

from gpuplan.controller.writer import commit
from gpuplan.installation import open_installation
from gpuplan.model.snapshot import ServiceState
from gpuplan.model.units import DAY, iso
from gpuplan.training.champions import Models
from tests.installations import Clock, small_cluster
from tests.web.builders import NOW, Scene
from tests.web.test_api import client_of, metrics


@pytest.mark.parametrize(
    ("placed", "launch", "shown"),
    [(8, 0, []), (6, 0, ["below its floor"]), (8, 20, ["forecast above max_gpus"])],
)
def test_the_status_the_dashboard_and_the_metrics_agree(tmp_path, monkeypatch, placed, launch, shown):
    class Reporting(Scene):
        def observe(self, now):
            return replace(super().observe(now), services={"chat": ServiceState(placed)})

    monkeypatch.delenv("GPUPLAN_API_TOKEN", raising=False)
    events = [{"start": iso(NOW + DAY / 2), "end": iso(NOW + DAY), "gpus": launch}] if launch else []
    chat = {"name": "chat", "min_gpus": 8, "max_gpus": 8, "swap_cap": 2, "events": events}
    with open_installation(small_cluster(tmp_path, services=[chat]), Clock()) as installation:
        times = pd.to_datetime(range(int(NOW - 15 * DAY), int(NOW), 1800), unit="s", utc=True)
        installation.history.add_demand(pd.DataFrame({"time": times, "service": "chat", "gpus": 3.0}))
        cluster = Reporting(installation.settings.cluster_nodes(), holdings={"chat": {"node-0": 8}})
        commit(replace(installation, cluster=cluster), Models())
        client = client_of(installation)
        page, warnings = client.get("/").text, " ".join(client.get("/api/v1/status").json()["warnings"])
        served = {
            name.removeprefix("gpuplan_service_"): value for (name, *_), value in metrics(client).items()
        }
    is_below, is_above = "below its floor" in shown, "forecast above max_gpus" in shown
    assert [tag for tag in ("below its floor", "forecast above max_gpus") if f">{tag}<" in page] == shown
    assert ("its replicas have 6 of 8 GPUs" in warnings, "Raise max_gpus" in warnings) == (is_below, is_above)
    assert (served["placed_gpus"] < served["floor_gpus"]) == is_below
    assert (served["highest_forecast_gpus"] > served["max_gpus"]) == is_above
