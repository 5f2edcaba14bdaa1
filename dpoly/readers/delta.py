"""Delta tables. The deltalake library replays the log, which tells the current files, their partitions, their
deleted rows and their columns' names. The files themselves are Parquet."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from dpoly.columns.lists import is_spark_vector
from dpoly.errors import DpolyError, require
from dpoly.files import filesystem
from dpoly.readers.locate import File
from dpoly.readers.parquet import open_parquet
from dpoly.readers.stream import Request
from dpoly.readers.table import Opened, Tables
from dpoly.readers.typed import Path

_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
# These are s3fs's options and deltalake's names for them.
_STORAGE = {
    "endpoint_url": "endpoint",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
}


def read(request: Request) -> Tables:
    deltalake = require("deltalake", "delta")
    files: list[File] = []
    names: dict[str, dict[Path, str]] = {}
    kept: dict[str, Any] = {}
    for folder in request.files:
        try:
            table = deltalake.DeltaTable(folder.url, storage_options=_storage_options(folder.url))
            own, masks = _current_files(table), _kept_rows(table)
            columns = dict(_names(pa.schema(table.schema().to_arrow())))
        except (deltalake.exceptions.DeltaError, OSError) as error:
            raise DpolyError(
                f"The Delta table {folder.url} cannot be read ({error}). Upgrade deltalake, or export it as Parquet."
            ) from error
        files, names, kept = files + own, names | {file.url: columns for file in own}, kept | masks
    if not files:
        raise DpolyError(f"The Delta table {request.files[0].url} has no rows.")

    def open_file(file: File) -> Opened:
        return open_parquet(file, names[file.url], kept.get(_name(file.url)))

    return Tables(files, open_file)


def _current_files(table: Any) -> list[File]:
    """The oldest first."""
    actions = pa.table(table.get_add_actions(flatten=False))
    keys = actions["partition"] if "partition" in actions.column_names else [{}] * len(actions)
    files = [
        File(url, size, keys=dict(partition.items()))
        for url, size, partition in zip(
            table.file_uris(), actions["size_bytes"].to_pylist(), keys, strict=True
        )
    ]
    order: Any = (
        np.lexsort(([file.url for file in files], actions["modification_time"].to_numpy())) if files else []
    )
    return [files[i] for i in order]


def _kept_rows(table: Any) -> dict[str, Any]:
    """For each file with a deletion vector, by its name, a mask of the rows that remain."""
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return {}
    vectors = pa.table(table.deletion_vectors())
    return {
        _name(file.as_py()): mask.values.to_numpy(zero_copy_only=False)
        for file, mask in zip(vectors["filepath"], vectors["selection_vector"], strict=True)
    }


def _name(url: str) -> str:
    """Writers give each file a name with a UUID."""
    return url.rpartition("/")[2]


def _names(fields: Iterable[pa.Field], path: Path = (), prefix: str = "") -> Iterator[tuple[Path, str]]:
    """Each column's path in the files, which renaming leaves as it is, and its name in the table."""
    for field in fields:
        own = (*path, (field.metadata or {}).get(_PHYSICAL_NAME, field.name.encode()).decode())
        if pa.types.is_struct(field.type) and not is_spark_vector(field.type):
            yield from _names(field.type, own, f"{prefix}{field.name}.")
        else:
            yield own, prefix + field.name


def _storage_options(url: str) -> dict[str, str] | None:
    """deltalake reads the usual environment variables itself, but not fsspec's configuration."""
    if not url.startswith(("s3://", "s3a://")):
        return None
    given = filesystem(url)[0].storage_options
    given = given | given.get("client_kwargs", {})
    return {"allow_http": "true"} | {
        f"aws_{name}": given[key] for key, name in _STORAGE.items() if given.get(key)
    }
