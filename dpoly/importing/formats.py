"""The formats that dpoly reads. A new one is a module with `read(request)`, and a line in FORMATS."""

import importlib
import re
from dataclasses import asdict, dataclass, replace

from dpoly.errors import DpolyError
from dpoly.files import filesystem
from dpoly.importing.images import is_image
from dpoly.importing.locate import expand, files_under, opened, suffix
from dpoly.importing.stream import Options, Request, Stream


@dataclass(frozen=True)
class Format:
    module: str
    suffixes: tuple[str, ...]
    options: tuple[str, ...]


_COLUMNS = ("target", "weight", "group", "id", "drop", "impute")
_MANY_VALUES = ("max_categories", "min_count", "tags", "tag_separator", "hash", "hash_buckets")
_TABLE = (
    *_COLUMNS,
    *_MANY_VALUES,
    "exposure",
    "skip_missing_target",
    "text",
    "date",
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
    "array": Format("arrays", ("npy", "npz", "idx"), _COLUMNS),
    "libsvm": Format("libsvm", ("libsvm", "svm", "svmlight"), ("group", "index_base", "width")),
    "images": Format("images", (), ("id", "image_size", "image_features")),
}
SETTLED_BY_LIKE = ("text", "date", "impute", "width", *_MANY_VALUES)
_ELSEWHERE = {"xlsx", "xls", "ods", "json", "jsonl", "h5", "hdf5", "pkl", "feather", "arrow", "mat", "arff"}


def open_stream(request: Request) -> Stream:
    """The request's files may still be folders and globs."""
    options, like = request.options, request.like
    files = [file for source in expand(tuple(request.files)) for file in _contents(source, options.format)]
    found = {options.format or _format_of(file): file for file in files}
    if len(found) > 1:
        raise DpolyError(
            f"{' and '.join(list(found.values())[:2])} have different formats. Import one format at a time."
        )
    (name,) = found
    for option, flag in flags_given(options.without("format")).items():
        if option not in FORMATS[name].options:
            raise DpolyError(f"{flag} does not apply to {name} input. Leave it out.")
        if like and option in SETTLED_BY_LIKE:
            raise DpolyError(f"{flag} is settled by the data that was trained on. Leave it out.")
    reader = importlib.import_module(f"dpoly.importing.{FORMATS[name].module}")
    return reader.read(replace(request, files=files))


def flags_given(options: Options) -> dict[str, str]:
    return {
        name: f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        for name, value in asdict(options).items()
        if value not in (None, ())
    }


def _contents(source: str, name: str | None) -> list[str]:
    """A folder of images stands for itself, and any other for its files."""
    fs, path = filesystem(source)
    if source.startswith("http") or not fs.isdir(path):
        return [source]
    if not (files := files_under(source)):
        raise DpolyError(f"The folder {source} has no files.")
    if name == "images" or name is None and 2 * sum(map(is_image, files)) > len(files):
        return [source]
    if partitioned := [file for file in files if re.search("/[^/]+=[^/]*/", file[len(source) :])]:
        raise DpolyError(
            f"The folders of {partitioned[0]} hold a column in their names, which dpoly does not read. To do "
            "without it, give the files by a glob."
        )
    return files


def _format_of(file: str) -> str:
    fs, path = filesystem(file)
    if is_image(file) or not file.startswith("http") and fs.isdir(path):
        return "images"
    if named := [name for name, each in FORMATS.items() if suffix(file) in each.suffixes]:
        return named[0]
    if suffix(file) in _ELSEWHERE:
        raise DpolyError(f"dpoly does not read .{suffix(file)} files. Save {file} as CSV or Parquet.")
    with opened(file) as stream:
        head = stream.read(4096)
    if head.startswith((b"\0\0", b"\x93NUMPY", b"PAR1")):
        return "parquet" if head.startswith(b"PAR1") else "array"
    return (
        "libsvm"
        if re.search(rb"(?m)^[-+.\deE]+\s+(qid:\d+\s+)?\d+:[-+.\d]+([eE][-+]?\d+)?(\s|$)", head)
        else "csv"
    )
