"""The file container of models and checkpoints: a zip of .npy arrays and one JSON document, with no pickle."""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import IO, Any, TypeVar

import numpy as np

from dpoly import __version__
from dpoly.errors import DpolyError
from dpoly.files import Location, filesystem, write_file

T = TypeVar("T")
# The newest format version that can be read, and the function that builds a value from a file's content.
Reader = tuple[int, Callable[[dict[str, Any]], T]]
DOCUMENT = "dpoly.json"
# A guard against zip bombs: an archive may decompress to this many bytes, or to ten times its own size.
INFLATED_BYTES = 200_000_000
# The exceptions that parsing a damaged or foreign file can raise.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    ValueError,
    TypeError,
    IndexError,
    AttributeError,
)


def write_archive(
    location: Location, kind: str, version: int, content: Mapping[str, Any], overwrite: bool
) -> None:
    dump_archive(file := io.BytesIO(), kind, version, content)
    write_file(location, file.getvalue(), overwrite)


def dump_archive(file: IO[bytes], kind: str, version: int, content: Mapping[str, Any]) -> None:
    """Write `content`, which holds JSON values and NumPy arrays, as a zip archive.

    Each array becomes a .npy member of the archive, and the JSON document refers to it as {"$array": name}.
    """
    with zipfile.ZipFile(file, "w") as archive:

        def member(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            if value.dtype.kind == "f" and not np.isfinite(value).all():
                raise DpolyError(
                    f"The {kind} has weights that are not finite, so it was not saved. Raise alpha."
                )
            name = f"{len(archive.namelist())}.npy"
            with archive.open(name, "w", force_zip64=True) as stream:
                np.save(stream, value, allow_pickle=False)
            return {"$array": name}

        document = {"kind": kind, "format": version, "written_by": __version__, **content}
        archive.writestr(zipfile.ZipInfo(DOCUMENT), json.dumps(document, default=member))


def read_archive(location: Location, readers: Mapping[str, Reader[T]]) -> T:
    """Read an archive whose kind, such as "model", is a key of `readers`. Error messages ask for the first kind."""
    fs, path = filesystem(location)
    try:
        data = fs.cat_file(path)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise DpolyError(f"There is no {next(iter(readers))} file at {location}. Check the path.") from None
    return parse_archive(data, str(location), readers)


def parse_archive(data: bytes, location: str, readers: Mapping[str, Reader[T]]) -> T:
    """Build a value from an archive's bytes. Any damage to them raises a `DpolyError` that names `location`."""
    kind = next(iter(readers))
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            inflated, limit = (
                sum(each.file_size for each in archive.infolist()),
                max(INFLATED_BYTES, 10 * len(data)),
            )
            if inflated > limit:
                raise DpolyError(
                    f"{location} inflates to {inflated / 1e6:,.0f} MB. The limit is {INFLATED_BYTES / 1e6:,.0f} MB, or "
                    "ten times the file. dpoly writes its files uncompressed."
                )
            text, array = _read(archive, DOCUMENT), cache(partial(_array, archive))
            head = json.loads(text)
            if head["kind"] not in readers:
                raise DpolyError(f"{location} is a {head['kind']}, and a {kind} is needed here.")
            kind = head["kind"]
            version, build = readers[kind]
            if head["format"] > version:
                raise DpolyError(
                    f"{location} has {kind} format {head['format']}, and this dpoly reads up to {version}. "
                    "Upgrade dpoly."
                )

            def member(value: dict[str, Any]) -> Any:
                if value.keys() != {"$array"}:
                    return value
                return array(value["$array"])

            return build(json.loads(text, object_hook=member))
    except DpolyError:
        raise
    except (*_DAMAGE, RuntimeError) as error:
        raise DpolyError(
            f"{location} is damaged, cut short, or not a dpoly {kind} ({error}). Copy or make it again."
        ) from error


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    """Read a member of the archive, without decompressing more than the size that it declares."""
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size + 1)


def _array(archive: zipfile.ZipFile, name: str) -> Any:
    """Load a .npy member, after checking that its header does not claim more values than its bytes can hold."""
    stream = io.BytesIO(data := _read(archive, name))
    first = np.lib.format.read_magic(stream) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(
        stream
    )
    if math.prod(shape) * max(dtype.itemsize, 1) > len(data):
        raise ValueError(
            f"{name} claims {math.prod(shape):,} values, and the limit is what its {len(data):,} bytes hold"
        )
    return np.load(io.BytesIO(data), allow_pickle=False)
