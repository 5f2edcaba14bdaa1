"""Files that belong to a table with a log, which keeps the files that it has replaced. Those must not be read."""

import re
from contextlib import suppress
from functools import cache

from dpoly.errors import DpolyError
from dpoly.files import filesystem, is_web
from dpoly.readers.locate import File
from dpoly.readers.opening import suffix


def as_tables(files: list[tuple[str | None, File]]) -> list[tuple[str | None, File]]:
    """The files with their formats, where those of a Delta table have become the `parts` of that table."""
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
    """The folders that may be a file's table, from the inside.

    A table keeps its files in partitions, in Delta's folders of two random characters, or in Iceberg's `data`.
    """
    folder = url.rpartition("/")[0]
    return [folder, *(_folders(folder) if re.search(r"/([^/]*=[^/]*|\w\w|data)$", folder) else [])]


def _is_delta(url: str) -> bool:
    """Other kinds of table are refused."""
    if url.endswith(("/", ":")) or is_web(url) or not url:
        return False
    fs, path = filesystem(url)
    with suppress(PermissionError):  # The user may have access to nothing but the files.
        if "=" in url.rpartition("/")[2]:  # Partitions are many, so each gets only one request.
            return fs.exists(f"{path}/_delta_log")
        logs = fs.ls(f"{path}/metadata", detail=False) if fs.isdir(f"{path}/metadata") else []
        if (iceberg := any(log.endswith(".metadata.json") for log in logs)) or fs.exists(f"{path}/.hoodie"):
            raise DpolyError(
                f"{url} is {'an Iceberg' if iceberg else 'a Hudi'} table, which dpoly does not read. Export its "
                "current rows as Parquet."
            )
        return fs.exists(f"{path}/_delta_log")
    return False
