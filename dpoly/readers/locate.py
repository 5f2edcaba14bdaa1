"""Finding the files that paths, globs and URLs name. Only what the user typed is a pattern, never a folder's name."""

import glob
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset
from fsspec.utils import glob_translate

from dpoly.errors import DpolyError
from dpoly.files import absolute, filesystem
from dpoly.store.versions import is_web

# Spark, Hadoop and dask leave these beside a table's parts.
_MARKER = re.compile(
    r"(^|/)(_SUCCESS|_(committed|started)_\w+|_(common_)?metadata|_temporary|_delta_log|[^/]*\.crc)(/|$)"
)
HIDDEN_AMONG_PHOTOGRAPHS = re.compile(r"/(\.|_[^/]*/)")  # Cameras begin some names with an underscore.
_HIDDEN = re.compile(r"/(\.|_[^/=]*(/|$))")


@dataclass(frozen=True)
class File:
    """A file or a folder. `size` is None where it is not known. `keys` are the columns that its folders' names hold."""

    url: str
    size: int | None = None
    is_folder: bool = False
    keys: Mapping[str, Any] = field(default_factory=dict)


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
        return [File(absolute(source), info["size"], fs.isdir(path))]
    if not glob.has_magic(source):
        return []
    folder = path
    while not fs.exists(folder := folder.rpartition("/")[0]) and "/" in folder:
        continue
    pattern = path[len(folder) + 1 :]
    listed = fs.find(
        folder or "/", None if "**" in pattern else pattern.count("/") + 1, withdirs=True, detail=True
    )
    test = re.compile(glob_translate(pattern)).match
    below = {name: name[len(folder) + 1 :] for name in listed}
    return _files(
        fs,
        source,
        {n: listed[n] for n, own in below.items() if own and test(own) and not _is_litter(own, pattern)},
    )


def _is_litter(name: str, pattern: str) -> bool:
    return bool(_MARKER.search(name) or "/." in f"/{name}" and "/." not in f"/{pattern}")


def files_under(folder: str, hidden: re.Pattern[str] = _HIDDEN) -> list[File]:
    """All files at any depth, but for hidden ones and markers such as _SUCCESS."""
    fs, path = filesystem(folder)
    listed = fs.find(path, detail=True)
    return _files(
        fs, folder, {name: info for name, info in listed.items() if not hidden.search(name[len(path) :])}
    )


def _files(fs: Any, source: str, listed: dict[str, Any]) -> list[File]:
    remote = "://" in absolute(source)
    return [
        File(
            fs.unstrip_protocol(name) if remote else name,
            listed[name]["size"],
            listed[name]["type"] == "directory" or bool(listed[name].get("islink")) and fs.isdir(name),
        )
        for name in sorted(listed, key=_natural)
    ]


def _natural(name: str) -> list[tuple[int, str]]:
    """part.2 comes before part.10."""
    return [(int(run), "") if run.isdecimal() else (-1, run) for run in re.split(r"(\d+)", name)]


def partition_keys(path: str) -> dict[str, str | None]:
    """The columns of the folders `name=value` in a path, as Hive, Spark and pyarrow write them. None is a null."""
    if not (names := re.findall(r"/([^/=]+)=[^/]*(?=/)", path)):
        return {}
    names = list(dict.fromkeys(map(unquote, names)))
    partitioning = pyarrow.dataset.HivePartitioning(pa.schema(dict.fromkeys(names, pa.string())))
    keys = pyarrow.dataset.get_partition_keys(partitioning.parse(path))
    return {name: keys.get(name) for name in names}
