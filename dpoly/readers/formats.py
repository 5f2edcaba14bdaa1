"""The formats that dpoly reads. A new one is a module with `read(request)`, and a line in FORMATS."""

import importlib
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dpoly.errors import DpolyError
from dpoly.files import filesystem
from dpoly.readers.images import is_image
from dpoly.readers.locate import File, expand, files_under, partition_keys
from dpoly.readers.opening import suffix
from dpoly.readers.recognise import format_by_content, refuse_by_suffix
from dpoly.readers.stream import Options, Request, Stream
from dpoly.readers.table import Tables
from dpoly.store.opening import is_store
from dpoly.store.versions import is_web


@dataclass(frozen=True)
class Format:
    module: str
    suffixes: tuple[str, ...]
    options: tuple[str, ...]


_COLUMNS = ("features", "target", "weight", "group", "id", "drop", "impute")
_MANY_VALUES = ("max_categories", "min_count", "tags", "tag_separator", "hash", "hash_buckets")
_TABLE = (
    *_COLUMNS,
    *_MANY_VALUES,
    "exposure",
    "skip_missing_target",
    "text",
    "date",
    "date_order",
    "missing",
    "letter_case",
)
FORMATS = {
    "csv": Format(
        "delimited",
        ("csv", "tsv", "tab"),
        (*_TABLE, "header", "skip_lines", "separator", "decimal", "encoding"),
    ),
    "parquet": Format("parquet", ("parquet", "pq"), _TABLE),
    "delta": Format("delta", (), _TABLE),
    "zarr": Format("zarr_groups", (), _TABLE),
    "array": Format("arrays", ("npy", "npz", "idx"), _COLUMNS),
    "libsvm": Format(
        "libsvm", ("libsvm", "svm", "svmlight", "libfm", "libffm", "ffm"), ("group", "index_base", "width")
    ),
    "images": Format("images", (), ("id", "image_size", "image_features")),
}
SETTLED_BY_LIKE = ("text", "date", "impute", "width", *_MANY_VALUES)


def locate(sources: Sequence[str], options: Options) -> tuple[str, list[File]]:
    """The one format of the sources, and their files. An empty file among others is passed over."""
    given = expand(sources)
    files = [pair for source in given for pair in _contents(source, options.format)]
    files = [(name, file) for name, file in files if file.size != 0 or file.is_folder] or files[:1]
    found = {name or _format_of(file.url, options, i == 0): file.url for i, (name, file) in enumerate(files)}
    if len(found) > 1:
        raise DpolyError(
            f"{' and '.join(list(found.values())[:2])} have different formats. Import one format at a time."
        )
    (name,) = found
    for file in (file for _, file in files if file.keys and name not in ("csv", "parquet")):
        raise DpolyError(
            f"The folders of {file.url} hold a column in their names, which dpoly reads only for tables. To do "
            "without it, give the files by a glob."
        )
    if name == "parquet":
        _warn_of_a_log(files[0][1].url)
    return name, [file for _, file in files]


def read_files(name: str, request: Request) -> Stream | Tables:
    return importlib.import_module(f"dpoly.readers.{FORMATS[name].module}").read(request)


def check_options(name: str, request: Request) -> None:
    for option, flag in flags_given(request.options.without("format")).items():
        if option not in FORMATS[name].options:
            raise DpolyError(f"{flag} does not apply to {name} input. Leave it out.")
        if request.like and option in SETTLED_BY_LIKE:
            raise DpolyError(f"{flag} is settled by the data that was trained on. Leave it out.")


def flags_given(options: Options) -> dict[str, str]:
    return {
        name: f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        for name, value in options.given().items()
    }


def _contents(source: File, name: str | None) -> list[tuple[str | None, File]]:
    """Files, each with its format if that is known. A store, a Delta table or a folder of images stands for itself."""
    url = source.url
    if (source.is_folder or re.search(r"\.(zarr|zip)$", url.lower())) and _is_zarr(source):
        return [("zarr", source)]
    if not source.is_folder:
        return [(name, source)]
    fs, path = filesystem(url)
    if fs.exists(f"{path}/_delta_log"):
        return [("delta", source)]
    if not (files := files_under(url)):
        raise DpolyError(f"The folder {url} has no files.")
    if name == "images" or name is None and 2 * sum(is_image(file.url) for file in files) > len(files):
        return [("images", source)]
    _refuse_other_tables(url, files)
    return [(name, replace(file, keys=partition_keys(file.url[len(url) :]))) for file in files]


def _is_zarr(source: File) -> bool:
    """A damaged zip counts as a store, for the sake of a store's message. Here it is a damaged file."""
    return (source.is_folder or ".zarr" in source.url.lower()) and is_store(source.url)


def _refuse_other_tables(folder: str, files: list[File]) -> None:
    """A table with a log keeps its replaced files, which must not be read."""
    fs, path = filesystem(folder)
    iceberg = any(file.url.endswith(".metadata.json") for file in files)
    if iceberg or fs.exists(f"{path}/.hoodie"):
        raise DpolyError(
            f"{folder} is {'an Iceberg' if iceberg else 'a Hudi'} table, which dpoly does not read. Export its current "
            "rows as Parquet."
        )
    for inner in sorted({_table_folder(file.url) for file in files}):
        if len(inner) > len(folder) and (fs.exists(f"{filesystem(inner)[1]}/_delta_log") or is_store(inner)):
            raise DpolyError(
                f"{inner} is a Delta table or a zarr store within {folder}. Give it by its own name."
            )


def _table_folder(file: str) -> str:
    """The folder above any partitions, or that of a zarr store."""
    return re.sub(r"(?<=\.zarr)/.*|(/[^/=]+=[^/]*)*/[^/]*$", "", file)


def _warn_of_a_log(file: str) -> None:
    fs, path = filesystem(folder := _table_folder(file) or "/")
    if not is_web(file) and fs.exists(f"{path}/_delta_log"):
        warnings.warn(
            f"These files belong to the Delta table {folder}, and may hold rows that it has deleted or replaced. Give "
            "that folder, to read its current rows.",
            stacklevel=1,
        )


def _format_of(file: str, options: Options, first: bool) -> str:
    """The name .csv is given to all sorts of files, so the first of them is looked into."""
    if is_image(file):
        return "images"
    refuse_by_suffix(file)
    named = next((name for name, each in FORMATS.items() if suffix(file) in each.suffixes), None)
    if named == "csv" and first and format_by_content(file) == "libsvm" and options.header is None:
        raise DpolyError(
            f"{file} has lines of a label and index:value. Give --format libsvm, or else --format csv."
        )
    return named or format_by_content(file)
