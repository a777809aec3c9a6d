"""Where the history and the journal are kept."""

from gpuplan.config.documents import Section


class DatabaseSettings(Section):
    """With no `url`, it is a SQLite file in the state folder."""

    url: str | None = None
