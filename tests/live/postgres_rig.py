"""A real PostgreSQL server on a free loopback port, which asks for a password."""

import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from gpuplan.controller.supervision.servers import free_port

# PostgreSQL refuses to run as root.
USER = "postgres" if os.geteuid() == 0 else None


class Postgres:
    def __init__(self, folder):
        self.folder, self.port, self.password = folder, free_port(), secrets.token_hex() + "@/% "
        (folder / "password").write_text(self.password)
        if USER:
            shutil.chown(folder, USER)
        self._run(
            "initdb", "--no-sync", "-E", "UTF8", "-U", "admin", "-A", "scram-sha-256", "--pwfile=password"
        )

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync=off"
        self._run("pg_ctl", "start", "-w", "-l", "log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "-w", "-m", "fast")

    def restart(self):
        self.stop()
        self.start()

    def new_database(self):
        """Its owner has no other privilege."""
        name = f"gpuplan_{secrets.token_hex(4)}"
        admin = f"postgresql://admin@127.0.0.1:{self.port}/postgres"
        with psycopg.connect(admin, password=self.password, autocommit=True) as connection:
            connection.execute(f"CREATE USER {name} PASSWORD '{self.password}'")
            connection.execute(f"CREATE DATABASE {name} OWNER {name}")
        return f"postgresql://{name}@127.0.0.1:{self.port}/{name}"

    def _run(self, program, *arguments):
        found = shutil.which(program) or max(
            Path("/usr/lib/postgresql").glob(f"*/bin/{program}"), default=None
        )
        assert found, f"{program} is missing: install PostgreSQL"
        subprocess.run([found, *arguments, "-D", "data"], cwd=self.folder, user=USER, check=True)


@pytest.fixture(scope="module")
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture
def database_url(postgres, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", postgres.password)
    return postgres.new_database()
