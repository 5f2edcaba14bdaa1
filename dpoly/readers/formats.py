"""The registry of input formats, and the detection of each file's format.

To add a format, write a module with a function `read(request)`, and add an entry to `FORMATS`.
"""

import importlib
import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from dpoly.errors import DpolyError
from dpoly.files import filesystem
from dpoly.readers.images import is_image
from dpoly.readers.lakes import as_tables
from dpoly.readers.locate import File, expand, files_under, with_keys
from dpoly.readers.opening import suffix
from dpoly.readers.recognise import format_by_content, refuse_by_suffix
from dpoly.readers.stream import Options, Request, Stream
from dpoly.readers.table import Tables
from dpoly.store.opening import is_store


class Format(NamedTuple):
    """An input format: its module in `dpoly.readers`, its file extensions, and the import options it accepts."""

    module: str
    suffixes: tuple[str, ...]
    options: tuple[str, ...]


_COLUMNS = ("features", "target", "weight", "group", "id", "drop", "impute")
_MANY_VALUES = ("max_categories", "min_count", "tags", "tag_separator", "hash", "hash_buckets")
_READING = ("text", "date", "date_order", "decimal", "missing", "letter_case")
_TABLE = (*_COLUMNS, *_MANY_VALUES, *_READING, "exposure", "skip_missing_target")
_ROWS = (*_TABLE, "header", "skip_lines")
FORMATS = {
    "csv": Format("delimited", ("csv", "tsv", "tab"), (*_ROWS, "separator", "encoding")),
    "excel": Format("workbooks", ("xlsx", "xlsm", "xlsb", "xls", "ods"), (*_ROWS, "sheet")),
    "jsonl": Format("json_lines", ("jsonl", "ndjson", "json"), _TABLE),
    "parquet": Format("parquet", ("parquet", "pq"), _TABLE),
    "feather": Format("feather", ("feather", "arrow", "arrows", "ipc"), _TABLE),
    "orc": Format("orc", ("orc",), _TABLE),
    "delta": Format("delta", (), _TABLE),
    "zarr": Format("zarr_groups", (), _TABLE),
    "array": Format("arrays", ("npy", "npz", "idx"), _COLUMNS),
    "libsvm": Format(
        "libsvm", ("libsvm", "svm", "svmlight", "libfm", "libffm", "ffm"), ("group", "index_base", "width")
    ),
    "images": Format("images", (), ("id", "image_size", "image_features")),
}
# These options are refused when files are read with the schema of an earlier model or store, because that
# schema already fixes them.
SETTLED_BY_LIKE = ("text", "date", "impute", "width", *_MANY_VALUES)


def locate(sources: Sequence[str], options: Options) -> tuple[str, list[File]]:
    """Expands the sources into files, and returns the name of their format with those files.

    Files of different formats are refused. Files of zero bytes are skipped, unless there are no others.
    """
    files = [pair for source in expand(sources) for pair in _contents(source, options.format)]
    files = [(name, file) for name, file in files if file.size != 0 or file.is_folder] or files[:1]
    files = files if options.format == "parquet" else as_tables(files)
    found: dict[str, str] = {}
    for name, file in files:
        found[name or _format_of(file.url, options, list(found))] = file.url
    if len(found) > 1:
        raise DpolyError(
            f"{' and '.join(list(found.values())[:2])} have different formats. Import one format at a time."
        )
    (name,) = found
    keyed = with_keys([file for _, file in files], sources)
    if name in ("zarr", "array", "libsvm"):
        for key in {key for file in keyed for key in file.keys if key not in file.outer}:
            warnings.warn(f"The folders hold the column {key!r}, which {name} input lacks.", stacklevel=1)
    return name, [file for _, file in files] if name == "zarr" else keyed


def read_files(name: str, request: Request) -> Stream | Tables:
    return importlib.import_module(f"dpoly.readers.{FORMATS[name].module}").read(request)


def check_options(name: str, request: Request) -> None:
    """Refuses options that do not apply to the format `name`, or that the schema `request.like` already fixes."""
    for option, flag in flags_given(request.options.without("format")).items():
        if option not in FORMATS[name].options:
            raise DpolyError(f"{flag} does not apply to {name} input. Leave it out.")
        if request.like and option in SETTLED_BY_LIKE:
            raise DpolyError(f"{flag} is settled by the data that was trained on. Leave it out.")


def flags_given(options: Options) -> dict[str, str]:
    """Maps the name of each option that is set to its command-line flag, for error messages."""
    return {
        name: f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        for name, value in options.given().items()
    }


def _contents(source: File, name: str | None) -> list[tuple[str | None, File]]:
    """Lists the files of one source as (format, file) pairs, where the format is None if not yet known.

    A zarr store, a Delta table or a folder of images is returned as a single entry, and is not expanded.
    `name` is the format that the user gave, if any.
    """
    url = source.url
    # `is_store` also returns true for a damaged zip file, so a file is tested as a zipped store only if its
    # name contains ".zarr".
    if (source.is_folder or re.search(r"\.zarr(.*\.zip)?$", url.lower())) and is_store(url):
        return [("zarr", source)]
    if not source.is_folder:
        return [(name, source)]
    fs, path = filesystem(url)
    if name != "parquet" and fs.exists(f"{path}/_delta_log"):
        return [("delta", source)]
    if not (files := files_under(url)):
        raise DpolyError(f"The folder {url} has no files.")
    if name == "images" or name is None and 2 * sum(is_image(file.url) for file in files) > len(files):
        return [("images", source)]
    for inner in sorted({found[0] for file in files if (found := re.match(r".*\.zarr(?=/)", file.url))}):
        if len(inner) > len(url) and is_store(inner):
            raise DpolyError(f"{inner} is a zarr store within {url}. Give it by its own name.")
    return [(name, file) for file in files]


def _format_of(file: str, options: Options, earlier: list[str]) -> str:
    """The name of a file's format, from its extension or else from its first bytes.

    The extensions of CSV, Excel and JSON lines are often put on files of other formats, so the content of
    such a file is checked too. The check is skipped if the format is in `earlier`, the formats of the
    previous files.
    """
    if is_image(file):
        return "images"
    refuse_by_suffix(file)
    named = next((name for name, each in FORMATS.items() if suffix(file) in each.suffixes), None)
    if named and (named in earlier or named not in ("csv", "excel", "jsonl")):
        return named
    found = format_by_content(file)
    if named == "csv" and found == "libsvm" and options.header is None:
        raise DpolyError(
            f"{file} has lines of a label and index:value. Give --format libsvm, or else --format csv."
        )
    return named if named and found in ("csv", "libsvm", "array") and suffix(file) != "xls" else found
