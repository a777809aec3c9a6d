"""Small synthetic files of demand and utilization."""

import json
from datetime import UTC, datetime

from gpuplan.config.settings import Settings
from gpuplan.ingest.export import ReadOptions
from gpuplan.integrations.exports import read_file

START = datetime(2026, 3, 2, tzinfo=UTC)
T0 = int(START.timestamp())
CHAT = {"name": "chat", "max_gpus": 8, "swap_cap": 2, "replica_gpus": 2, "metrics": {"model": "org/llama"}}


def settings_with(*services):
    return Settings.model_validate({"nodes": [{"name": "n", "count": 4, "gpus": 8}], "services": services})


def read_text(folder, text, services=(CHAT,), **options):
    (path := folder / "file").write_text(text)
    return read_file(path, settings_with(*services), ReadOptions(**options))


def timed(header, *rows, every=60):
    return "\n".join([header, *(f"{T0 + n * every},{row}" for n, row in enumerate(rows))])


def reply(*series):
    """Each series is its labels and its values, a minute apart."""
    result = [
        {"metric": labels, "values": [[T0 + 60 * n, str(value)] for n, value in enumerate(values)]}
        for labels, values in series
    ]
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})
