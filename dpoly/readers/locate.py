"""Expands paths, globs and URLs into lists of files.

Wildcards are interpreted only in the text that the user typed. Characters such as [ or * in the name of an
existing file or folder are taken literally.
"""

import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset
from fsspec.utils import glob_translate

from dpoly.errors import DpolyError
from dpoly.files import absolute, filesystem, is_web, with_retries

# Matches bookkeeping files and folders that hold no data. Spark, Hadoop, dask and Delta write them beside a
# table's data files, and Excel creates a lock file that begins with ~$ while a workbook is open.
_MARKER = re.compile(
    r"(^|/)(_SUCCESS|_(committed|started)_\w+|_(common_|spark_)?metadata|_temporary|_delta_log|_change_data"
    r"|deletion_vector_[^/]*\.bin|[^/]*\.crc|~\$[^/]*)(/|$)"
)
# Matches the paths to skip in a folder of images: names that begin with a dot, and folders that begin with an
# underscore. Files that begin with an underscore are kept, because cameras write such names.
HIDDEN_AMONG_PHOTOGRAPHS = re.compile(r"/(\.|_[^/]*/)")
_HIDDEN = re.compile(rf"/(\.|_[^/=]*(/|$))|{_MARKER.pattern}")


@dataclass(frozen=True)
class File:
    """An input file or folder. `size` is in bytes, or None if it is not known.

    `keys` holds the partition columns: a folder named `region=north` in the path gives {"region": "north"}.
    `outer` names the partition columns whose folders contain all of the sources, and which are therefore used
    only on request. `parts` selects the data files of a Delta table or the sheets of a workbook, and is empty
    for the default selection.
    """

    url: str
    size: int | None = None
    is_folder: bool = False
    keys: Mapping[str, Any] = field(default_factory=dict)
    outer: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()


def expand(sources: Sequence[str]) -> list[File]:
    """Expands paths and globs into the files and folders that they name, in the order given.

    The matches of one glob are sorted in natural order, so that part.2 comes before part.10.
    """
    found: list[File] = []
    for source in sources:
        if not (matches := _matches(source)):
            raise DpolyError(f"There is no {source}. Check the path.")
        found += matches
    # A glob that the shell has expanded includes bookkeeping files such as _SUCCESS, so they are dropped
    # here.
    return [file for file in found if not _MARKER.fullmatch(file.url.rpartition("/")[2])] or found


def _matches(source: str) -> list[File]:
    """The files and folders that one source names. A path that exists is never treated as a glob."""
    fs, path = filesystem(source)
    if is_web(source):
        # With `strict`, a failure of the server is raised, and is not taken for a missing file. A glob is looked up
        # without it, because some servers refuse a path with an asterisk.
        exists = with_retries(lambda: fs.exists(path, strict="*" not in path))
        urls = [absolute(source)] if exists else sorted(fs.glob(path), key=_natural)
        return list(map(File, urls))
    if fs.exists(path):
        info = fs.info(path)
        return [File(_url(source), info["size"], fs.isdir(path))]
    if not glob.has_magic(source):
        return []
    folder = path
    while not fs.exists(folder := folder.rpartition("/")[0]) and "/" in folder:
        continue
    pattern = path[len(folder) + 1 :]
    test, shows_hidden = re.compile(glob_translate(pattern)).match, "/." in f"/{pattern}"

    def is_wanted(name: str) -> bool:
        return bool(test(name)) and not _MARKER.search(name) and (shows_hidden or "/." not in f"/{name}")

    depth = None if "**" in pattern else pattern.count("/") + 1
    found = _listed(absolute(source).removesuffix(f"/{pattern}"), is_wanted, maxdepth=depth, withdirs=True)
    # The pattern ** matches both a folder and its contents. Entries inside a matched folder are dropped, so
    # that no file is read twice.
    folders = {file.url for file in found if file.is_folder}
    return [
        file
        for file in found
        if not any(file.url[: slash.start()] in folders for slash in re.finditer("/", file.url))
    ]


def _url(source: str) -> str:
    """The absolute URL of a source.

    A symbolic link to a file is not resolved, because the link's own extension and folders determine the
    format and the partition columns.
    """
    path = Path(source)
    return (
        f"{absolute(path.parent)}/{path.name}" if path.is_symlink() and path.is_file() else absolute(source)
    )


def files_under(folder: str, hidden: re.Pattern[str] = _HIDDEN) -> list[File]:
    """Lists the files at any depth under a folder, except hidden files and bookkeeping files such as _SUCCESS."""
    return _listed(folder, lambda name: not hidden.search(f"/{name}"))


def _listed(folder: str, wanted: Callable[[str], bool], **options: Any) -> list[File]:
    """Lists, in natural order, the entries under `folder` whose relative path passes the test `wanted`.

    Each URL begins with `folder` exactly as it was given. `options` are passed to fsspec's `find`.
    """
    fs, path = filesystem(folder or "/")
    listed = fs.find(path, detail=True, **options)
    return [
        File(
            f"{folder}/{own}",
            listed[name]["size"],
            listed[name]["type"] == "directory" or bool(listed[name].get("islink")) and fs.isdir(name),
        )
        for name in sorted(listed, key=_natural)
        if (own := name[len(path) :].strip("/")) and wanted(own)
    ]


def _natural(name: str) -> list[tuple[int, str]]:
    """A sort key that compares runs of digits as numbers, so that part.2 comes before part.10."""
    return [(int(run), "") if run.isdecimal() else (-1, run) for run in re.split(r"(\d+)", name)]


def with_keys(files: Sequence[File], sources: Sequence[str]) -> list[File]:
    """Returns the files with their partition columns (`keys`), parsed from folders named `name=value`.

    A partition column that occurs only in the path that all sources share is also listed in `outer`.
    """
    paths = [file.url + "/" * file.is_folder for file in files]
    known = {file.url for file in files if not file.is_folder}
    typed = (url if url in known else f"{url}/" for url in map(_url, sources))
    # A glob differs from the files' URLs at its first wildcard, so the common prefix stops before that
    # wildcard.
    common = os.path.commonprefix([*typed, *paths]).rpartition("/")[0]
    inner = {key for path in paths for key in _partition_keys(path[len(common) :])}
    outer = tuple(key for key in _partition_keys(f"{common}/") if key not in inner)
    return [
        replace(file, keys=_partition_keys(path), outer=outer)
        for file, path in zip(files, paths, strict=True)
    ]


def _partition_keys(url: str) -> dict[str, str | None]:
    """Parses the folders named `name=value` in a URL into {name: value}, as Hive, Spark and pyarrow write them.

    A null value is returned as None. If two folders have the same name, the deeper one is used.
    """
    path = unquote(url.partition("?")[0]) if is_web(url) else url
    folders = {found[1]: found[0] for found in re.finditer(r"/([^/=]+)=[^/]*(?=/)", path)}
    if not folders:
        return {}
    schema = pa.schema(dict.fromkeys(folders, pa.string()))
    # Arrow's percent-decoding raises an error for some folder names, and any folder might contain "=". So
    # Arrow's decoding is turned off, and the names are decoded with `unquote` below.
    partitioning = pyarrow.dataset.HivePartitioning(schema, segment_encoding="none")
    keys = pyarrow.dataset.get_partition_keys(partitioning.parse("".join(folders.values()) + "/"))
    return {unquote(name): keys.get(name) and unquote(keys[name]) for name in schema.names}
