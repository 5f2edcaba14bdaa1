"""Files that belong to a table with a log, which keeps the files that it has replaced. Those must not be read."""

from collections import defaultdict
from contextlib import suppress
from functools import cache

from dpoly.errors import DpolyError
from dpoly.files import filesystem
from dpoly.readers.locate import File
from dpoly.readers.opening import suffix
from dpoly.store.versions import is_web


def as_tables(files: list[tuple[str | None, File]]) -> list[tuple[str | None, File]]:
    """The files with their formats, where those of a Delta table have become the `parts` of that table."""
    table_of, others, parts = cache(_table_of), [], defaultdict(list)
    for name, file in files:
        is_part = suffix(file.url) in ("parquet", "orc", "avro", "json") and not is_web(file.url)
        if is_part and (table := table_of(_above(file.url))) and suffix(file.url) == "parquet":
            parts[table].append(file.url)
        else:
            others.append((name, file))
    return others + [("delta", File(url, is_folder=True, parts=tuple(own))) for url, own in parts.items()]


def _above(url: str) -> str:
    """The folder of an entry, above any partitions."""
    folder = url.rpartition("/")[0]
    return _above(folder) if "=" in folder.rpartition("/")[2] else folder


def _table_of(folder: str) -> str | None:
    """The Delta table that is this folder or the one above it. Other kinds of table are refused."""
    for url in (url for url in (folder, _above(folder)) if not url.endswith("/") and url):
        fs, path = filesystem(url)
        with suppress(PermissionError):  # The user may have access to nothing but the files.
            if fs.exists(f"{path}/_delta_log"):
                return url
            logs = fs.ls(f"{path}/metadata", detail=False) if fs.isdir(f"{path}/metadata") else []
            if (iceberg := any(log.endswith(".metadata.json") for log in logs)) or fs.exists(
                f"{path}/.hoodie"
            ):
                raise DpolyError(
                    f"{url} is {'an Iceberg' if iceberg else 'a Hudi'} table, which dpoly does not read. Export its "
                    "current rows as Parquet."
                )
    return None
