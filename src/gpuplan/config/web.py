"""The settings of the dashboard and the API."""

from gpuplan.config.connections import Port
from gpuplan.config.documents import Schema

TOKEN_VARIABLE = "GPUPLAN_API_TOKEN"
TEAM_TOKEN_PREFIX = "gpuplan_team_"


class WebSettings(Schema):
    """Where the dashboard and the read-only API listen."""

    host: str = "127.0.0.1"
    port: Port = 8470
