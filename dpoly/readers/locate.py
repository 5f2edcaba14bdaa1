"""Finding the files that paths, globs and URLs name. Only what the user typed is a pattern, never a folder's name."""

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
from dpoly.files import absolute, filesystem, is_web

# Spark, Hadoop, dask and Delta leave these beside a table's parts, and Excel leaves ~$ before an open workbook's name.
_MARKER = re.compile(
    r"(^|/)(_SUCCESS|_(committed|started)_\w+|_(common_|spark_)?metadata|_temporary|_delta_log|_change_data"
    r"|deletion_vector_[^/]*\.bin|[^/]*\.crc|~\$[^/]*)(/|$)"
)
HIDDEN_AMONG_PHOTOGRAPHS = re.compile(r"/(\.|_[^/]*/)")  # Cameras begin some names with an underscore.
_HIDDEN = re.compile(rf"/(\.|_[^/=]*(/|$))|{_MARKER.pattern}")


@dataclass(frozen=True)
class File:
    """A file or a folder. `size` is None where it is not known.

    `keys` are the columns that its folders' names hold, and `outer` names those from folders above all sources.
    `parts` are the files of a Delta table or the sheets of a workbook to read, if not the usual ones.
    """

    url: str
    size: int | None = None
    is_folder: bool = False
    keys: Mapping[str, Any] = field(default_factory=dict)
    outer: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()


def expand(sources: Sequence[str]) -> list[File]:
    """The files and folders, in the order given. Those of one glob are in natural order."""
    found: list[File] = []
    for source in sources:
        if not (matches := _matches(source)):
            raise DpolyError(f"There is no {source}. Check the path.")
        found += matches
    # A shell passes the markers on with the parts.
    return [file for file in found if not _MARKER.fullmatch(file.url.rpartition("/")[2])] or found


def _matches(source: str) -> list[File]:
    fs, path = filesystem(source)
    if is_web(source):
        urls = [absolute(source)] if fs.exists(path) else sorted(fs.glob(path), key=_natural)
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
    # ** matches a folder and also what is in it, which must not be read twice.
    folders = {file.url for file in found if file.is_folder}
    return [
        file
        for file in found
        if not any(file.url[: slash.start()] in folders for slash in re.finditer("/", file.url))
    ]


def _url(source: str) -> str:
    """A link to a file keeps its own name and folders, which tell its format and its partition."""
    path = Path(source)
    return (
        f"{absolute(path.parent)}/{path.name}" if path.is_symlink() and path.is_file() else absolute(source)
    )


def files_under(folder: str, hidden: re.Pattern[str] = _HIDDEN) -> list[File]:
    """All files at any depth, but for hidden ones and markers such as _SUCCESS."""
    return _listed(folder, lambda name: not hidden.search(f"/{name}"))


def _listed(folder: str, wanted: Callable[[str], bool], **options: Any) -> list[File]:
    """The entries whose paths below the folder are `wanted`. Their URLs begin as the folder's is spelled."""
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
    """part.2 comes before part.10."""
    return [(int(run), "") if run.isdecimal() else (-1, run) for run in re.split(r"(\d+)", name)]


def with_keys(files: Sequence[File], sources: Sequence[str]) -> list[File]:
    """The files with the columns of their folders. Those of the folder that holds all sources are outer ones."""
    paths = [file.url + "/" * file.is_folder for file in files]
    known = {file.url for file in files if not file.is_folder}
    typed = (url if url in known else f"{url}/" for url in map(_url, sources))
    # A pattern matches no file's URL from its first wildcard on, so the common beginning ends there.
    common = os.path.commonprefix([*typed, *paths]).rpartition("/")[0]
    inner = {key for path in paths for key in _partition_keys(path[len(common) :])}
    outer = tuple(key for key in _partition_keys(f"{common}/") if key not in inner)
    return [
        replace(file, keys=_partition_keys(path), outer=outer)
        for file, path in zip(files, paths, strict=True)
    ]


def _partition_keys(url: str) -> dict[str, str | None]:
    """The columns of the folders `name=value` in a URL, as Hive, Spark and pyarrow write them. None is a null.

    Of two folders with one name, the inner one counts.
    """
    path = unquote(url.partition("?")[0]) if is_web(url) else url
    folders = {found[1]: found[0] for found in re.finditer(r"/([^/=]+)=[^/]*(?=/)", path)}
    if not folders:
        return {}
    schema = pa.schema(dict.fromkeys(folders, pa.string()))
    # Any folder may have such a name, and Arrow's own decoding refuses some.
    partitioning = pyarrow.dataset.HivePartitioning(schema, segment_encoding="none")
    keys = pyarrow.dataset.get_partition_keys(partitioning.parse("".join(folders.values()) + "/"))
    return {unquote(name): keys.get(name) and unquote(keys[name]) for name in schema.names}
