"""Reads the current rows of Delta tables, in the order in which the deltalake library lists them.

Usually deltalake only lists the table's current data files, which are then read in parallel as ordinary
Parquet. A table with deletion vectors or renamed columns can be read correctly only by deltalake's query
engine, which returns a single stream of rows.
"""

import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from dpoly.errors import DpolyError, require
from dpoly.files import filesystem
from dpoly.readers.batches import open_batches
from dpoly.readers.locate import File
from dpoly.readers.parquet import open_parquet
from dpoly.readers.stream import Request
from dpoly.readers.table import Tables

_NO_VECTORS = (
    " deltalake does not read Spark's vectors. Convert them with vector_to_array, or export Parquet."
)
# Maps the names of s3fs's storage options to deltalake's names for them, without the prefix "aws_".
_STORAGE = {
    "endpoint_url": "endpoint",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
}


def read(request: Request) -> Tables:
    found = [pair for folder in request.files for pair in _openers(folder)]
    if not found:
        folder = request.files[0]
        raise DpolyError(f"The Delta table {folder.url} has no rows{' in these files' * bool(folder.parts)}.")
    openers = {file.url: opener for file, opener in found}
    return Tables([file for file, _ in found], lambda file: openers[file.url](file))


def _openers(folder: File) -> list[tuple[File, Any]]:
    """The files to read for one Delta table, each with the function that opens it.

    These are its current Parquet files, or the folder itself if the table needs deltalake's query engine.
    """
    with _table(folder.url) as table:
        schema, actions = pa.schema(table.schema().to_arrow()), pa.table(table.get_add_actions())
        files, settings = _current_files(folder, table.file_uris(), actions), table.metadata().configuration
    if (others := len(set(folder.parts)) - len(files)) > 0:
        warnings.warn(
            f"The Delta table {folder.url} has replaced {others:,} of the files, or never had them. They are left out.",
            stacklevel=1,
        )
    if not files:
        return []
    has_vectors = "deletion_vector" in actions.column_names and actions["deletion_vector"].drop_null()
    if not has_vectors and settings.get("delta.columnMapping.mode", "none") == "none":
        opener = partial(open_parquet, only={name.lower() for name in schema.names})
        return [(file, opener) for file in files]
    if len(files) < len(actions):
        raise DpolyError(
            f"The Delta table {folder.url} has deletion vectors or renamed columns, so it can be read only as a "
            "whole. Give its folder."
        )
    return [(folder, partial(open_batches, schema, partial(_scan, folder.url, table.version()), None))]


def _current_files(folder: File, urls: list[str], actions: pa.Table) -> list[File]:
    """The table's current data files with their partition values, limited to `folder.parts` if that is given."""
    keys = actions["partition"] if "partition" in actions.column_names else [{}] * len(actions)
    chosen = {filesystem(url)[1] for url in folder.parts}
    return [
        File(url, size, keys={**folder.keys, **partition}, outer=tuple({*folder.outer} - {*partition}))
        for url, size, partition in zip(urls, actions["size_bytes"].to_pylist(), keys, strict=True)
        if not chosen or filesystem(url)[1] in chosen
    ]


def _scan(url: str, version: int, names: list[str]) -> Generator[pa.RecordBatch, None, None]:
    """Yields the columns `names` of one version of a Delta table, through deltalake's query engine.

    The engine is limited to one execution partition, so that it returns the rows in the same order every
    time.
    """
    query = require("deltalake", "delta").QueryBuilder({"datafusion.execution.target_partitions": "1"})
    columns = ", ".join('"{}"'.format(name.replace('"', '""')) for name in names)
    with _table(url, version) as table:
        yield from map(pa.record_batch, query.register("t", table).execute(f"select {columns} from t"))


@contextmanager
def _table(url: str, version: int | None = None) -> Iterator[Any]:
    """Opens a Delta table, and converts deltalake's errors to `DpolyError`.

    deltalake reads the usual AWS environment variables but not fsspec's configuration, so fsspec's S3 options
    are passed to it here.
    """
    deltalake, options = require("deltalake", "delta"), None
    if url.startswith(("s3://", "s3a://")):
        given = filesystem(url)[0].storage_options
        given = given | given.get("client_kwargs", {})
        options = {f"aws_{_STORAGE[k]}": given[k] for k in _STORAGE if given.get(k)} | {"allow_http": "true"}
    try:
        yield deltalake.DeltaTable(url, version, options)
    # deltalake's query engine raises the base class Exception, so nothing narrower can be caught.
    except Exception as error:
        remedy = _NO_VECTORS * ("'udt'" in str(error))
        raise DpolyError(f"The Delta table {url} cannot be read ({error}).{remedy}") from error
