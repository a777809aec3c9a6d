"""The settings for outside systems: cluster managers, Prometheus, the database and the servers."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import SplitResult, parse_qs, urlsplit

from pydantic import Field, PositiveFloat, model_validator

from gpuplan.config.documents import Schema

Port = Annotated[int, Field(ge=1, le=65535)]

PROMETHEUS_EXAMPLE = "http://prometheus.example.org:9090"
Labels = dict[Annotated[str, Field(pattern=r"^[a-zA-Z_][a-zA-Z0-9_]*$")], str]

DATABASE_EXAMPLE = "postgresql://gpuplan@db.example.org:5432/gpuplan"


class ServerSettings(Schema):
    """A server that gpuplan bundles.

    With a `url`, the server is the user's own, and `port` is not used.
    """

    url: str | None = None
    port: Port

    # The error of a field's own validator would quote the address, and any password in it.
    @model_validator(mode="after")
    def _a_web_address_without_a_login(self) -> Self:
        if self.url is not None:
            parts = split_url(self.url, ("http", "https"), "https://server.example.org")
            if "@" in parts.netloc:
                raise ValueError("url holds a login; give it in the environment, as docs/operating.md shows")
            if not parts.hostname:
                raise ValueError("url names no host; write it like https://server.example.org")
        return self


class PrefectSettings(ServerSettings):
    port: Port = 4200


class MlflowSettings(ServerSettings):
    port: Port = 5050  # MLflow's usual 5000 is taken by AirPlay on macOS.


def split_url(url: str, schemes: tuple[str, ...], example: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in schemes and url.startswith(f"{parts.scheme}://") and parts.port != 0:
            return parts
    raise ValueError(f"url is not understood; write it like {example}")


class SlurmSettings(Schema):
    """How Slurm is reached.

    `prefix` goes before each of Slurm's commands, for one that must run as another user.
    """

    prefix: tuple[str, ...] = ()
    timeout_seconds: PositiveFloat = 20
    start_grace_seconds: PositiveFloat = 60
    max_notice_seconds: float = Field(default=600, ge=0, le=24 * 3600)


class KubernetesSettings(Schema):
    """How Kubernetes is reached.

    With no `kubeconfig`, the pod's service account is used, or else the user's own configuration. `kinds`
    are the kinds of workload that gpuplan may queue.
    """

    kubeconfig: Path | None = None
    context: str | None = None
    kinds: tuple[str, ...] = ("Job",)
    gpu_resource: Annotated[str, Field(pattern=r"^[a-z0-9.-]+/[A-Za-z0-9._-]+$")] = "nvidia.com/gpu"
    start_grace_seconds: float = Field(default=300, ge=1, le=24 * 3600)


class PrometheusSettings(Schema):
    """How Prometheus is reached.

    Rates are taken over `window_seconds`, and a sample older than that is stale.
    """

    url: str
    token_env: Annotated[str, Field(min_length=1)] | None = None
    window_seconds: int = Field(default=180, ge=2, le=3600)
    dcgm_labels: Labels = Field(default_factory=dict)

    # The error of a field's own validator would quote the address, and any password in it.
    @model_validator(mode="after")
    def _a_web_address_without_a_login(self) -> Self:
        parts = split_url(self.url, ("http", "https"), PROMETHEUS_EXAMPLE)
        if "@" in parts.netloc:
            raise ValueError("url holds a login; take it out, and name a token's variable in token_env")
        if not parts.hostname or parts.query or parts.fragment:
            raise ValueError(f"url is not understood; write it like {PROMETHEUS_EXAMPLE}")
        return self

    def __hash__(self) -> int:
        return hash(self.url)


class DatabaseSettings(Schema):
    """Where the history and the journal are kept.

    With no `url`, it is a SQLite file in the state folder.
    """

    url: str | None = None

    # The error of a field's own validator would quote the address, and any password in it.
    @model_validator(mode="after")
    def _postgresql_without_a_password(self) -> Self:
        if self.url is None:
            return self
        parts = split_url(self.url, ("postgresql", "postgres", "postgresql+psycopg"), DATABASE_EXAMPLE)
        if parts.password is not None or "password" in parse_qs(parts.query):
            raise ValueError("url holds a password; take it out, and set PGPASSWORD in the environment")
        if not parts.path.strip("/"):
            raise ValueError(f"url names no database; write it like {DATABASE_EXAMPLE}")
        return self


class WebSettings(Schema):
    """Where the dashboard and the read-only API listen."""

    host: str = "127.0.0.1"
    port: Port = 8470
