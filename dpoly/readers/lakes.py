"""Detects input files that belong to a Delta, Iceberg or Hudi table.

The folder of such a table also keeps data files that later commits have replaced, and only the table's log
tells which are current. Reading all its files directly would therefore give outdated or duplicate rows.
"""

import re
from contextlib import suppress
from functools import cache

from dpoly.errors import DpolyError
from dpoly.files import filesystem, is_web
from dpoly.readers.locate import File
from dpoly.readers.opening import suffix


def as_tables(files: list[tuple[str | None, File]]) -> list[tuple[str | None, File]]:
    """Replaces the Parquet files that lie inside a Delta table with one entry for that table.

    `files` and the result are lists of (format, file) pairs. The table's entry lists those files in its
    `parts`.
    """
    parts: dict[str, list[str]] = {}
    is_delta, others = cache(_is_delta), []
    for name, file in files:
        folders = _folders(file.url) if suffix(file.url) in ("parquet", "orc", "avro") else []
        if (table := next(filter(is_delta, folders), None)) and suffix(file.url) == "parquet":
            parts.setdefault(table, []).append(file.url)
        else:
            others.append((name, file))
    return others + [("delta", File(url, is_folder=True, parts=tuple(own))) for url, own in parts.items()]


def _folders(url: str) -> list[str]:
    """The ancestor folders of a file that could be the root of its table, innermost first.

    The search continues upwards through the subfolders in which tables keep data files: partitions
    (`name=value`), Delta's random two-character prefixes, and Iceberg's `data`.
    """
    folder = url.rpartition("/")[0]
    return [folder, *(_folders(folder) if re.search(r"/([^/]*=[^/]*|\w\w|data)$", folder) else [])]


def _is_delta(url: str) -> bool:
    """Whether the folder is the root of a Delta table. Raises an error if it is an Iceberg or Hudi table."""
    if url.endswith(("/", ":")) or is_web(url) or not url:
        return False
    fs, path = filesystem(url)
    # The user may be allowed to read the data files but not to list the folders above them.
    with suppress(PermissionError):
        # A table can have very many partition folders, so each is checked with one request, for Delta only.
        if "=" in url.rpartition("/")[2]:
            return fs.exists(f"{path}/_delta_log")
        logs = fs.ls(f"{path}/metadata", detail=False) if fs.isdir(f"{path}/metadata") else []
        if (iceberg := any(log.endswith(".metadata.json") for log in logs)) or fs.exists(f"{path}/.hoodie"):
            raise DpolyError(
                f"{url} is {'an Iceberg' if iceberg else 'a Hudi'} table, which dpoly does not read. Export its "
                "current rows as Parquet."
            )
        return fs.exists(f"{path}/_delta_log")
    return False
