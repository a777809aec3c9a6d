"""Giving a test its own copy of a state folder that has registered models."""

import sqlite3
from contextlib import closing

PATH_COLUMNS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
]


def relocate_mlflow(state_dir, copied_from):
    """Point a copied MLflow database at the artifacts beside it. MLflow stores their absolute paths."""
    with closing(sqlite3.connect(state_dir / "mlflow" / "mlflow.db")) as connection, connection:
        for table, column in PATH_COLUMNS:
            update = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
            connection.execute(update, (copied_from.as_uri(), state_dir.as_uri()))
