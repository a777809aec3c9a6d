"""Where the history and the journal are kept."""

from typing import Self
from urllib.parse import parse_qs

from pydantic import model_validator

from gpuplan.config.documents import Section
from gpuplan.config.operation import split_url

EXAMPLE = "postgresql://gpuplan@db.example.org:5432/gpuplan"


class DatabaseSettings(Section):
    """With no `url`, it is a SQLite file in the state folder."""

    url: str | None = None

    # The error of a field's own validator would quote the address, and any password in it.
    @model_validator(mode="after")
    def _postgresql_without_a_password(self) -> Self:
        if self.url is None:
            return self
        parts = split_url(self.url, ("postgresql", "postgres", "postgresql+psycopg"), EXAMPLE)
        if parts.password is not None or "password" in parse_qs(parts.query):
            raise ValueError("url holds a password; take it out, and set PGPASSWORD in the environment")
        if not parts.path.strip("/"):
            raise ValueError(f"url names no database; write it like {EXAMPLE}")
        return self
