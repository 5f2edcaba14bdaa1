"""Paths and URLs, and writing to them whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import fsspec

from dpoly.errors import DpolyError

Location = str | os.PathLike[str]


def absolute(location: Location) -> str:
    """A URL as it is; a path in the form that means the same in any working directory."""
    text = os.fspath(location).removeprefix("file://")
    return text.rstrip("/") if "://" in text else str(Path(text).expanduser().resolve())


def overlap(first: Location, second: Location) -> bool:
    """Whether one is the other, or inside it."""
    shorter, longer = sorted((f"{absolute(first)}/", f"{absolute(second)}/"), key=len)
    return longer.startswith(shorter)


def filesystem(location: Location) -> tuple[Any, str]:
    """The fsspec filesystem of a location, and the path within it."""
    try:
        fs, path = fsspec.url_to_fs(absolute(location))
    except (ImportError, ValueError) as error:
        raise DpolyError(f"Cannot open {location}: {error}.") from error
    fs.invalidate_cache()
    return fs, path


def partial_name(location: str) -> str:
    """A new name beside `location`, to write under until the result is whole."""
    return f"{location}.partial-{uuid.uuid4().hex[:8]}"


def check_target(location: Location, overwrite: bool) -> None:
    """Refuse, before any work is done, a file that could not or may not be written."""
    fs, path = filesystem(location)
    if fs.isdir(path):
        raise DpolyError(f"{location} is a folder. Give the name of a file to write.")
    if fs.exists(path) and not overwrite:
        raise DpolyError(f"{location} already exists. Choose another name, or pass --overwrite.")
    if "://" not in absolute(location):
        parent = Path(path).parent
        parent.mkdir(parents=True, exist_ok=True)
        if not os.access(parent, os.W_OK):
            raise DpolyError(f"The folder {parent} is not writable. Choose another.")


@contextmanager
def atomic_write(location: Location) -> Iterator[IO[bytes]]:
    """A binary file that replaces `location` only if the block ends without an error."""
    fs, path = filesystem(location)
    draft = partial_name(path)
    try:
        with fs.open(draft, "wb") as file:
            yield file
            if "://" not in absolute(location):
                file.flush()
                os.fsync(file.fileno())
        fs.mv(draft, path)
    finally:
        if fs.exists(draft):
            fs.rm_file(draft)
