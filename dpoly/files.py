"""Paths and URLs, and writing to them whole or not at all."""

import errno
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec

from dpoly.errors import DpolyError

T = TypeVar("T")
Location = str | os.PathLike[str]
RETRY_SECONDS = (0.2, 1.0)  # A read that fails is tried again after each of these pauses.


def absolute(location: Location) -> str:
    """A URL as it is; a path in the form that means the same in any working directory."""
    text = os.fspath(location).removeprefix("file://")
    return text.rstrip("/") if "://" in text else str(Path(text).expanduser().resolve())


def without_secrets(location: str) -> str:
    """A URL without its password and its query, which may hold a signature, for showing to others."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", location) if "://" in location else location


def text_without_secrets(text: str) -> str:
    """A message in which each URL is `without_secrets`. The punctuation after a URL stays."""
    return re.sub(r"://\S*[^\s.,:;)'\"]", lambda url: without_secrets(url[0]), text)


def overlap(first: Location, second: Location) -> bool:
    """Whether one is the other, or inside it."""
    shorter, longer = sorted((f"{absolute(first)}/", f"{absolute(second)}/"), key=len)
    return longer.startswith(shorter)


def filesystem(location: Location) -> tuple[Any, str]:
    """The fsspec filesystem of a location, and the path within it."""
    # fsspec would take a :: in a folder's name for a chain of protocols.
    if "://" not in (url := absolute(location)):
        return fsspec.filesystem("file"), Path(url).as_posix()
    try:
        fs, path = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise DpolyError(f"Cannot open {location}: {error}.") from error
    fs.invalidate_cache()
    return fs, path


def with_retries(read: Callable[[], T]) -> T:
    for pause in RETRY_SECONDS:
        try:
            return read()
        except Exception:  # Each filesystem and each codec has its own errors.
            time.sleep(pause)
    return read()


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


class Taken(DpolyError):
    """Another command wrote `location` first. The work of this one is whole, at `kept`."""

    def __str__(self) -> str:
        return "{} was written by something else in the meantime, and is left as it is. The result is in {}.".format(
            *self.args
        )


def spare_name(location: str) -> str:
    """A new name beside `location`, with the same ending."""
    folder, slash, name = location.rpartition("/")
    stem, dot, ending = name.partition(".")
    return f"{folder}{slash}{stem}-kept-{uuid.uuid4().hex[:8]}{dot}{ending}"


@contextmanager
def naming_a_full_disk(location: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise DpolyError(
            f"Cannot write {location}: {os.strerror(error.errno).lower()}. Make room, or choose another place."
        ) from error


@contextmanager
def atomic_write(location: Location, overwrite: bool) -> Iterator[IO[bytes]]:
    """A binary file that is put at `location` only if the block ends without an error.

    Without `overwrite`, a file that has appeared there meanwhile stays, and this one gets another name.
    """
    fs, path = filesystem(location)
    draft, remote = partial_name(path), "://" in absolute(location)
    move = fs.cp_file if remote else fs.mv  # A remote `mv` would take the names for patterns.
    try:
        with naming_a_full_disk(location):
            with fs.open(draft, "wb") as file:
                yield file
                if not remote:
                    file.flush()
                    os.fsync(file.fileno())
            if overwrite:
                move(draft, path)
            elif not (_upload_if_absent(fs, draft, path) if remote else _link_if_absent(draft, path)):
                move(draft, filesystem(kept := spare_name(absolute(location)))[1])
                raise Taken(location, kept)
    finally:
        if fs.exists(draft):
            fs.rm_file(draft)


def _link_if_absent(draft: str, path: str) -> bool:
    try:
        os.link(draft, path)
    except FileExistsError:
        return False
    except OSError:  # The filesystem has no hard links, so an empty file claims the name.
        try:
            Path(path).touch(exist_ok=False)
        except FileExistsError:
            return False
        Path(draft).replace(path)
    return True


def _upload_if_absent(fs: Any, draft: str, path: str) -> bool:
    with fs.open(draft, "rb") as source:
        return create_remote(fs, path, source)


def create_remote(fs: Any, path: str, content: IO[bytes]) -> bool:
    """Write an object unless it exists. The storage itself decides, where it can write on that condition."""
    fs.invalidate_cache()
    if fs.exists(path):
        return False
    try:
        with fs.open(path, "xb") as file:
            shutil.copyfileobj(content, file)
    except FileExistsError:
        return False
    return True
