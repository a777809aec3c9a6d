"""The settings for outside systems: cluster managers, Prometheus, the database and the servers."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import SplitResult, parse_qs, urlsplit

from pydantic import Field, PositiveFloat, model_validator

from gpuplan.config.documents import Schema, require_unique

Port = Annotated[int, Field(ge=1, le=65535)]

PROMETHEUS_EXAMPLE = "http://prometheus.example.org:9090"
_IDENTIFIER = r"^[a-zA-Z_][a-zA-Z0-9_]*$"
LabelName = Annotated[str, Field(pattern=_IDENTIFIER)]
Labels = dict[LabelName, str]
# Those of the Prometheus Operator and of Mimir. A plain `replica` may also be a replica of a service.
REPLICA_LABELS = ("prometheus_replica", "__replica__")
_HEADER_NAME = r"[A-Za-z0-9_-]+"
_SECRET_HEADER = r"(?i)authorization|cookie|token|secret|password|api-?key"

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
                raise ValueError(
                    "url holds a login; give it in the environment, as docs/guides/prefect.md shows"
                )
            if not parts.hostname:
                raise ValueError("url names no host; write it like https://server.example.org")
        return self


class PrefectSettings(ServerSettings):
    """With `schedules` off, `gpuplan up` runs no flow, and leaves that to the user's own deployments."""

    port: Port = 4200
    schedules: bool = True

    @model_validator(mode="after")
    def _own_deployments_have_a_server(self) -> Self:
        if not (self.schedules or self.url):
            raise ValueError("schedules: false leaves the flows to your own Prefect server; set its url")
        return self


class MlflowSettings(ServerSettings):
    port: Port = 5050  # MLflow's usual 5000 is taken by AirPlay on macOS.


def split_url(url: str, schemes: tuple[str, ...], example: str) -> SplitResult:
    """The parts of an address that has one of these schemes. The error does not quote the address."""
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

    Rates are taken over `window_seconds`, and a sample older than that is stale. Series that differ only in
    `replica_labels` are copies of one. Each key that ends in `_env` names an environment variable.
    """

    url: str
    token_env: Annotated[str, Field(min_length=1)] | None = None
    username: str | None = None
    password_env: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    headers_env: dict[str, str] = Field(default_factory=dict)
    replica_labels: tuple[LabelName, ...] = REPLICA_LABELS
    window_seconds: int = Field(default=180, ge=2, le=3600)
    dcgm_labels: Labels = Field(default_factory=dict)

    # The error of a field's own validator would quote the address, and any password in it.
    @model_validator(mode="after")
    def _a_web_address_without_a_login(self) -> Self:
        parts = split_url(self.url, ("http", "https"), PROMETHEUS_EXAMPLE)
        if "@" in parts.netloc:
            raise ValueError(
                "url holds a login; take it out, and set token_env, or username and password_env"
            )
        if not parts.hostname or parts.query or parts.fragment:
            raise ValueError(f"url is not understood; write it like {PROMETHEUS_EXAMPLE}")
        return self

    # These errors quote no value either, since a secret may have been typed in its variable's place.
    @model_validator(mode="before")
    @classmethod
    def _headers_by_name(cls, given: Any) -> Any:
        for key, value in given.items() if isinstance(given, dict) else ():
            if str(key).lower() in ("headers", "headers_env") and isinstance(value, str):
                raise ValueError(f"{key} must hold names and values; write it like {{X-Scope-OrgID: ml}}")
        return given

    @model_validator(mode="after")
    def _sound_headers(self) -> Self:
        names = [name.lower() for name in (*self.headers, *self.headers_env)]
        if not all(re.fullmatch(_HEADER_NAME, name) for name in names):
            raise ValueError("a header's name has only letters, digits and hyphens, like X-Scope-OrgID")
        require_unique("headers and headers_env", names, "keep one")
        for name, value in self.headers.items():
            if re.search(_SECRET_HEADER, name):
                raise ValueError(f"headers.{name} holds a secret; name its variable in headers_env instead")
            if not is_header_value(value):
                raise ValueError(f"headers.{name} must be one line of ASCII, and not empty")
        return self

    @model_validator(mode="after")
    def _one_login_from_the_environment(self) -> Self:
        for key, variable in self.secret_variables.items():
            if key != "token_env" and not re.fullmatch(_IDENTIFIER, variable):
                raise ValueError(f"{key} must name an environment variable, like PROMETHEUS_PASSWORD")
        if bool(self.username) != bool(self.password_env):
            raise ValueError("a basic login needs both username and password_env")
        if ":" in (self.username or ""):
            raise ValueError("username has a colon; name the password's variable in password_env")
        logins = self.token_env, self.username, "authorization" in map(str.lower, self.headers_env)
        if sum(map(bool, logins)) > 1:
            raise ValueError("has two logins; keep one of token_env, username and an Authorization header")
        return self

    @property
    def secret_variables(self) -> dict[str, str]:
        """The environment variables that hold its secrets, by the key that names each."""
        logins = {"token_env": self.token_env, "password_env": self.password_env}
        headers = {f"headers_env.{name}": variable for name, variable in self.headers_env.items()}
        return {key: variable for key, variable in logins.items() if variable} | headers

    def __hash__(self) -> int:
        return hash(self.url)


def is_header_value(text: str) -> bool:
    return bool(text.strip()) and text.isascii() and text.isprintable()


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
