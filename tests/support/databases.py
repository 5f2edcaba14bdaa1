"""Runs an SQL query on a frame in DuckDB, in SQLite, or in a PostgreSQL server that the tests start."""

import io
import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import duckdb
import pandas as pd
import pytest


def quoted(name):
    """`name` as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def in_duckdb(frame, table, query):
    with duckdb.connect() as connection:
        connection.register("frame", frame)
        connection.execute(f"CREATE TABLE {quoted(table)} AS FROM frame")
        return connection.execute(query).df()


def in_sqlite(frame, table, query):
    with closing(sqlite3.connect(":memory:")) as connection:
        frame.to_sql(table, connection, index=False)
        return pd.read_sql(query, connection)


@contextmanager
def postgres_server():
    """Starts a temporary PostgreSQL server, and yields a function like `in_duckdb` that runs a query on it.

    The server listens only on a Unix socket in its own folder. PostgreSQL refuses to run as root, so under
    root it runs as the user nobody.
    """
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed.")
    programs, user = Path(found).resolve().parent, "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:

        def run(program, *arguments, text=None):
            command = [programs / program, *arguments]
            done = subprocess.run(
                command, input=text, capture_output=True, encoding="utf-8", user=user, cwd=folder
            )
            assert done.returncode == 0, done.stderr
            return done.stdout

        def in_postgres(frame, table, query):
            types = {"f": "float8", "i": "bigint", "b": "boolean", "M": "timestamp"}
            columns = ", ".join(
                f"{quoted(name)} {'real' if kind == 'float32' else types.get(kind.kind, 'text')}"
                for name, kind in frame.dtypes.items()
            )
            script = (
                f"CREATE TEMPORARY TABLE {quoted(table)} ({columns});\nCOPY {quoted(table)} FROM STDIN CSV;\n"
                f"{frame.to_csv(index=False, header=False)}\\.\n{query};"
            )
            login = "-h", folder, "-p", "5432", "-U", "test", "-d", "postgres"
            return pd.read_csv(
                io.StringIO(run("psql", *login, "-Xq", "--csv", "-vON_ERROR_STOP=1", text=script))
            )

        if user:
            shutil.chown(folder, user)
        run("initdb", "-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        options = f"-c listen_addresses='' -c port=5432 -c unix_socket_directories={folder} -c fsync=off"
        run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "start")
        try:
            yield in_postgres
        finally:
            run("pg_ctl", "-D", "data", "-m", "immediate", "stop")
