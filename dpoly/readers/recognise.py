"""Detects a file's format from its extension or first bytes, and refuses known formats that dpoly cannot read."""

import re

from dpoly.errors import DpolyError
from dpoly.readers.opening import opened, suffix

_AS_TABLE = "Save it as CSV or Parquet."
_ARFF = ("an ARFF file", "Convert it to CSV or Parquet, as with scipy.io.arff.loadarff and pandas.")
JSON_DOCUMENT = (
    "one JSON document",
    "Save its records one to a line, as pandas does with to_json(orient='records', lines=True).",
)
_HDF5 = ("an HDF5 or netCDF file", "Save it as zarr, as with xarray's to_zarr or AnnData's write_zarr.")
_VOWPAL = ("in Vowpal Wabbit's format", "Save it as a table, with a column for each namespace, or as libsvm.")
_OTHER_TABLES = ("pkl", "mat", "avro", "rds", "rdata", "dta", "sav", "sas7bdat", "numbers")
# Unsupported formats by file extension. Each value is (description, remedy) for the error message.
_BY_SUFFIX = {
    **dict.fromkeys(("h5", "hdf5", "h5ad", "nc"), _HDF5),
    **{name: (f"a .{name} file", _AS_TABLE) for name in _OTHER_TABLES},
    **dict.fromkeys(("tar", "tgz", "7z", "rar"), ("an archive", "Unpack it.")),
    "arff": _ARFF,
    "vw": _VOWPAL,
}
# Supported formats, by a regular expression for the file's first bytes.
_SIGNATURES = {
    rb"\xd0\xcf\x11\xe0|PK\x03\x04.*(\[Content_Types\]|xl/|docProps/|opendocument\.spreadsheet)": "excel",
    rb'\s*\{\s*"[^"\n]*"\s*:': "jsonl",
    rb"PAR1.{0,16}[\0-\x08\x15]": "parquet",
    rb"ARROW1\0|FEA1.{0,64}\0|\xff{4}": "feather",
    rb"ORC.{0,16}[\0-\x08]": "orc",
    rb"\0\0|\x93NUMPY": "array",
}
# Unsupported formats, by a regular expression for the file's first bytes. Each value is (description,
# remedy).
_BY_CONTENT = {
    rb'\s*(\[\s*[{[]\s*["\d-]|\{\s*\n)': JSON_DOCUMENT,
    rb"\s*<(?i:!doctype|html|table|\?xml)": (
        "a web page or XML",
        "Give the files that it lists, or save it as CSV.",
    ),
    rb"SQLite format 3|.{8}DUCK.\0": ("a database", "Export a table of it as CSV or Parquet."),
    rb"%PDF-": ("a PDF file", "Save its table as CSV."),
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ": ("compressed under a name that hides it", "Unpack it."),
    rb"(\s|%[^\n]*\n)*@(?i:relation)\s": _ARFF,
    rb"\x89HDF|CDF[\x01\x02]": _HDF5,
    rb"[-+.\d ]+ ('\S+ ?)?\|\w* [^|\n]*[^\W\d]\w*:[-.\d]": _VOWPAL,
    rb"[-+.\d ]+ ('\S+ ?)?\|([a-zA-Z]\w* [^|\s]|( [^|\s]+){2,}\r?\n)": _VOWPAL,
    rb"[-+.\d]+( (?!qid:|cost:)[a-zA-Z_]\w*:[-+.\deE]+){2,}\r?\n": ("in name:value pairs", _AS_TABLE),
}
_NUMBER = rb"[-+]?[.\d]+(?:[eE][-+]?\d+)?"
_PAIR = rb"[ \t]+(?:qid:\d+|(?:cost|\d+):(?:\d+:)?(?:" + _NUMBER + rb"|(?i:nan|-?inf)))"
# Matches a line of libsvm or of its variants (weights, several labels, libffm): a label, then index:value
# pairs. If the label is not a number, the line must have at least two pairs to match.
_SPARSE_LINE = re.compile(
    rb"(?:(?:%s(?:[,:] ?%s)*)?(?:%s)+|[^\s,;]+(?:%s){2,})\s*(?:#.*)?" % (_NUMBER, _NUMBER, _PAIR, _PAIR)
)
# The format is detected from this many bytes at the start of the file.
HEAD_BYTES = 8192


def refuse_by_suffix(file: str) -> None:
    if found := _BY_SUFFIX.get(suffix(file)):
        raise not_read(file, *found)


def format_by_content(file: str) -> str:
    """The name of the file's format, judged from its first bytes. Text that matches no other format is "csv"."""
    with opened(file) as stream:
        head = stream.read(HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
    for pattern, found in _BY_CONTENT.items():
        if re.match(pattern, head, re.DOTALL):
            raise not_read(file, *found)
    for name in (name for pattern, name in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)):
        return name
    # The file may continue beyond `head`, so the last word may be incomplete and is dropped.
    if len(head) >= HEAD_BYTES - 3:
        head = head[: max(map(head.rfind, b" \t\n"))]
    lines = [line for line in head.splitlines() if line.strip() and not line.startswith(b"#")]
    # In libsvm, a row whose features are all zero is just a label. Such a line fits either format, so it is
    # ignored.
    sparse = [bool(_SPARSE_LINE.fullmatch(line)) for line in lines if not re.fullmatch(_NUMBER, line.strip())]
    has_header = bool(lines) and not any(sparse[:1]) and bool(re.search(rb"[a-zA-Z]", lines[0]))
    is_sparse = any(sparse) and not has_header and (sparse[0] or 2 * sum(sparse) >= len(sparse))
    return "libsvm" if is_sparse else "csv"


def not_read(file: str, what: str, remedy: str) -> DpolyError:
    """The error for a file whose format dpoly does not support."""
    return DpolyError(f"{file} is {what}, which dpoly does not read. {remedy}")
