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
# Those of the Prometheus Operator and of Mimir.
REPLICA_LABELS = ("prometheus_replica", "__replica__")
_HEADER_NAME = r"[A-Za-z0-9_-]+"
_SECRET_HEADER = r"(?i)authorization|cookie|token|secret|password|api-?key"

DATABASE_EXAMPLE = "postgresql://gpuplan@db.example.org:5432/gpuplan"


class ServerSettings(Schema):
    """A server that `gpuplan up` starts, unless it is given the address of the user's own."""

    url: str | None = None
    """The address of your own server. `gpuplan up` then starts none. The login comes from the environment,
    and an address that holds one is refused.
    """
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
    """The Prefect server, which schedules the `replan` and `retrain` flows.

    The login for your own server is in `PREFECT_API_AUTH_STRING` or `PREFECT_API_KEY`.
    """

    port: Port = 4200
    """The port of the bundled server, which listens on 127.0.0.1. It is not used with a `url`."""
    schedules: bool = True
    """Whether `gpuplan up` deploys and runs the flows. With `false`, it leaves them to your own deployments,
    and `url` is required. New in version 2.
    """

    @model_validator(mode="after")
    def _own_deployments_have_a_server(self) -> Self:
        if not (self.schedules or self.url):
            raise ValueError("schedules: false leaves the flows to your own Prefect server; set its url")
        return self


class MlflowSettings(ServerSettings):
    """The MLflow server, which keeps the runs and the models.

    The login for your own server is in `MLFLOW_TRACKING_TOKEN`, or in `MLFLOW_TRACKING_USERNAME` and
    `MLFLOW_TRACKING_PASSWORD`.
    """

    port: Port = 5050
    """The port of the bundled server, which listens on 127.0.0.1. It is not used with a `url`. The default is
    not MLflow's usual 5000, which AirPlay takes on macOS.
    """


def split_url(url: str, schemes: tuple[str, ...], example: str) -> SplitResult:
    """The parts of an address that has one of these schemes. The error does not quote the address."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in schemes and url.startswith(f"{parts.scheme}://") and parts.port != 0:
            return parts
    raise ValueError(f"url is not understood; write it like {example}")


class SlurmSettings(Schema):
    """How Slurm is reached. A bare `slurm:` selects it, with these defaults."""

    prefix: tuple[str, ...] = ()
    """Words that go before each of Slurm's commands, such as `[sudo, -u, gpuplan]`. They must pass the
    arguments on unchanged, which `ssh` does not, and keep the variables `SLURM_TIME_FORMAT` and
    `SLURM_BITSTR_LEN`. `gpuplan doctor` also runs `id` behind them.
    """
    timeout_seconds: PositiveFloat = 20
    """A command that takes longer than this counts as an outage."""
    start_grace_seconds: PositiveFloat = 60
    """A job that gpuplan has released, and that has not started within this time, is held again and tried
    later. The wait for a stopped job to leave does not count.
    """
    max_notice_seconds: float = Field(default=600, ge=0, le=24 * 3600)
    """The longest time by which a job's own `--signal` may delay its stop. New in version 2."""


class KubernetesSettings(Schema):
    """How Kubernetes is reached. A bare `kubernetes:` selects it, with these defaults."""

    kubeconfig: Path | None = None
    """The file to connect with. By default gpuplan uses its pod's service account, or else your own
    kubeconfig. A relative path lies beside the configuration file.
    """
    context: str | None = None
    """The kubeconfig's context to use, in place of its current one."""
    kinds: tuple[str, ...] = ("Job",)
    """The kinds of workload that gpuplan may queue, such as `[Job, PyTorchJob, RayJob]`. Each needs rights of
    its own, which the Helm chart grants. Run `gpuplan release` before you take one out. New in version 2.
    """
    gpu_resource: Annotated[str, Field(pattern=r"^[a-z0-9.-]+/[A-Za-z0-9._-]+$")] = "nvidia.com/gpu"
    """The resource that pods ask for GPUs by. A pool may name another. New in version 2."""
    start_grace_seconds: float = Field(default=300, ge=1, le=24 * 3600)
    """A job whose pods are not all running within this time is suspended again and tried later. Allow for
    your slowest image pull. The wait for terminating pods does not count.
    """


class PrometheusSettings(Schema):
    """How Prometheus, Thanos or Mimir is reached.

    Secrets stay out of the file: each key that ends in `_env` names an environment variable. Give at most one
    login. gpuplan follows no redirect, so secrets reach only `url`.
    """

    url: str
    """The address before `/api/v1`, with no login in it. For a private certificate authority, set
    `SSL_CERT_FILE` in the environment.
    """
    token_env: Annotated[str, Field(min_length=1)] | None = None
    """The environment variable that holds a bearer token."""
    username: str | None = None
    """The user of a basic login. It needs `password_env`. New in version 2."""
    password_env: str | None = None
    """The environment variable that holds that user's password. New in version 2."""
    headers: dict[str, str] = Field(default_factory=dict)
    """More headers for each request, such as `{X-Scope-OrgID: ml}`. One whose name suggests a secret is
    refused here, and belongs in `headers_env`. New in version 2.
    """
    headers_env: dict[str, str] = Field(default_factory=dict)
    """Headers that are secret, each with the environment variable that holds its value. New in version 2."""
    replica_labels: tuple[LabelName, ...] = REPLICA_LABELS
    """The labels that tell a pair of Prometheus servers apart. Series that differ only in these count once. A
    plain `replica` is not in the default, because it may name the real replicas of a service. New in version
    2.
    """
    window_seconds: int = Field(default=180, ge=2, le=3600)
    """Rates are taken over this time, and a sample that is older is stale. It must span at
    least two scrapes.
    """
    dcgm_labels: Labels = Field(default_factory=dict)
    """Labels that pick this cluster's GPUs out of the DCGM exporter's metrics, such as `{cluster: west}`."""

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
    """Where the history, the scheduler's state and the audit log are kept."""

    url: str | None = None
    """The address of a PostgreSQL database that gpuplan's user owns, such as
    `postgresql://gpuplan@db.example.org/gpuplan`. Any libpq option can follow a `?`. The password comes from
    `PGPASSWORD` or `~/.pgpass`, and an address that holds one is refused. With no `url`, the database is a
    SQLite file in `state_dir`. Nothing is copied from one to the other.
    """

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
