"""The settings of the dashboard, the API and the webhook."""

from typing import Literal, TypeAlias, get_args

from gpuplan.config.connections import Port
from gpuplan.config.documents import Schema

TOKEN_VARIABLE = "GPUPLAN_API_TOKEN"
TEAM_TOKEN_PREFIX = "gpuplan_team_"
WEBHOOK_VARIABLE = "GPUPLAN_WEBHOOK_URL"

Topic: TypeAlias = Literal["stopped", "cannot_start", "budget", "alert"]


class WebSettings(Schema):
    """Where the dashboard and the read-only API listen."""

    host: str = "127.0.0.1"
    port: Port = 8470


class WebhookSettings(Schema):
    """What the webhook reports. Its address is a secret, so that is in the environment."""

    topics: tuple[Topic, ...] = get_args(Topic)
