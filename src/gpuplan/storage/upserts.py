"""Inserting a row or replacing it, on SQLite and PostgreSQL alike."""

from typing import TypeAlias

from sqlalchemy import Connection, Engine, Table
from sqlalchemy.dialects import postgresql, sqlite

Upsert: TypeAlias = postgresql.Insert | sqlite.Insert


def insert_into(database: Engine | Connection, table: Table) -> Upsert:
    return postgresql.insert(table) if database.dialect.name == "postgresql" else sqlite.insert(table)


def upsert(database: Engine | Connection, table: Table) -> Upsert:
    insert = insert_into(database, table)
    given = {column.name: insert.excluded[column.name] for column in table.c if not column.primary_key}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=given)
