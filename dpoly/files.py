"""Handles paths and URLs, and writes files atomically: a file appears either complete or not at all.

A file is first written in full on this machine, under a temporary name. That copy is called the draft. If the
destination then refuses the file, the draft is kept, so finished work is not lost.
"""

import errno
import os
import re
import shutil
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec

from dpoly.errors import DpolyError

T = TypeVar("T")
Location = str | os.PathLike[str]
# A failed read is retried after each of these pauses, in seconds.
RETRY_SECONDS = (0.2, 1.0)
# These error numbers mean that the storage does not support the operation.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)


def absolute(location: Location) -> str:
    """Return a path as an absolute, resolved path, or a URL without any trailing slash."""
    text = os.fspath(location).removeprefix("file://")
    return text.rstrip("/") if "://" in text else str(Path(text).expanduser().resolve())


def without_secrets(location: str) -> str:
    """Return a URL without its credentials and its query string, which may hold a signature, for display."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", location) if "://" in location else location


def text_without_secrets(text: str) -> str:
    """Apply `without_secrets` to each URL in a message, keeping any punctuation that follows the URL."""
    return re.sub(r"://\S*[^\s.,:;)'\"]", lambda url: without_secrets(url[0]), text)


def is_web(location: Any) -> bool:
    return str(location).startswith(("http://", "https://"))


def overlap(first: Location, second: Location) -> bool:
    """Return whether the two locations are the same, or one lies inside the other."""
    shorter, longer = sorted((f"{absolute(first)}/", f"{absolute(second)}/"), key=len)
    return longer.startswith(shorter)


def filesystem(location: Location) -> tuple[Any, str]:
    """The fsspec filesystem of a location, and the path within it."""
    # A local path bypasses `url_to_fs`, which would take a "::" in a folder's name for a chain of protocols.
    if "://" not in (url := absolute(location)):
        return fsspec.filesystem("file"), Path(url).as_posix()
    try:
        fs, path = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise DpolyError(f"Cannot open {location}: {error}.") from error
    fs.invalidate_cache()
    return fs, path


def with_retries(read: Callable[[], T]) -> T:
    """Return `read()`, retrying after each pause in `RETRY_SECONDS` if it raises."""
    for pause in RETRY_SECONDS:
        try:
            return read()
        except Exception:  # Filesystems and codecs each raise their own exception types.
            time.sleep(pause)
    return read()


def partial_name(location: str) -> str:
    """Return a unique temporary name beside `location`, to write to until the output is complete."""
    return f"{location}.partial-{uuid.uuid4().hex[:8]}"


def writable_filesystem(location: Location) -> tuple[Any, str]:
    if is_web(location):
        raise DpolyError(f"{location} is a web address, which dpoly can only read. Choose another place.")
    return filesystem(location)


def check_target(location: Location, overwrite: bool) -> None:
    """Raise an error if a file cannot or may not be written at `location`. Call this before the work starts."""
    fs, path = writable_filesystem(location)
    if fs.isdir(path):
        raise DpolyError(f"{location} is a folder. Give the name of a file to write.")
    if fs.exists(path) and not overwrite:
        raise DpolyError(f"{location} already exists. Choose another name, or pass --overwrite.")
    if "://" not in absolute(location):
        parent = Path(path).parent
        parent.mkdir(parents=True, exist_ok=True)
        if not os.access(parent, os.W_OK):
            raise DpolyError(f"The folder {parent} is not writable. Choose another.")


class Kept(DpolyError):
    """A finished output could not be written to its destination because of `reason`, and is saved at `kept`."""

    def __init__(self, reason: str, kept: str) -> None:
        super().__init__(reason, kept)
        self.reason, self.kept = reason, kept

    def __str__(self) -> str:
        return f"{self.reason} The result is in {self.kept}."


@contextmanager
def keeping(location: Location, keep: Callable[[], str | None]) -> Iterator[None]:
    """Save a finished output elsewhere if the `with` body fails to write it to `location`.

    `keep()` saves the output and returns where, or returns None if it cannot. The error that is raised names
    that place.
    """
    try:
        yield
    except Exception as error:  # Each filesystem raises its own exception types.
        reason = (
            f"{location} was written by something else in the meantime, and is left as it is."
            if isinstance(error, FileExistsError)
            else f"Cannot write {location} ({str(error) or type(error).__name__})."
        )
        if kept := keep():
            raise Kept(reason, kept) from error
        raise DpolyError(f"{reason} The current and the temporary folder cannot take it either.") from error
    except KeyboardInterrupt as stop:
        if kept := keep():
            stop.add_note(f"The result is in {kept}.")
        raise


@contextmanager
def tidying(leftover: str) -> Iterator[None]:
    """Turn an error in the `with` body, which removes the temporary file `leftover`, into a warning.

    A failed clean-up must not hide the result or the error of the work itself.
    """
    try:
        yield
    except Exception as error:  # Each filesystem raises its own exception types.
        warnings.warn(f"{leftover} could not be removed ({error}). It is not needed.", stacklevel=1)


def spare_name(location: str) -> str:
    """Return a unique name beside `location` with the same extension, of the form NAME-kept-XXXXXXXX.EXT."""
    folder, slash, name = location.rpartition("/")
    stem, dot, ending = name.partition(".")
    return f"{folder}{slash}{stem}-kept-{uuid.uuid4().hex[:8]}{dot}{ending}"


@contextmanager
def naming_a_full_disk(location: Location) -> Iterator[None]:
    """Turn an OSError for a full disk, an exceeded quota or too large a file into a message for the user."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise DpolyError(
            f"Cannot write {location}: {os.strerror(error.errno).lower()}. Make room, or choose another place."
        ) from error


def write_file(location: Location, content: bytes, overwrite: bool) -> None:
    """Write `content` to `location` atomically. If that fails, save it on this machine and raise `Kept`.

    Without `overwrite`, a file that has appeared at `location` in the meantime is left as it is.
    """

    def save(path: str) -> None:
        with _new_file(path) as file:
            file.write(content)

    with keeping(location, partial(_keep, location, save)), _new_draft(location) as file:
        file.write(content)
    _put_in_place(file.name, location, overwrite)


@contextmanager
def atomic_write(location: Location, overwrite: bool) -> Iterator[IO[bytes]]:
    """Yield a file to write to, and then move it to `location` as `write_file` does.

    If the `with` body raises, the partial file is removed.
    """
    with naming_a_full_disk(location), _new_draft(location) as file:
        yield file
    _put_in_place(file.name, location, overwrite)


def _file_name(url: str) -> str:
    return without_secrets(url).rpartition("/")[2]


def _new_draft(location: Location) -> AbstractContextManager[IO[bytes]]:
    """Open the temporary local file in which the content for `location` is written first.

    For a local destination, the file lies beside the destination. For a URL, it lies in the system's
    temporary folder, and only its owner can read it.
    """
    if "://" in (url := absolute(location)):
        return _new_file(partial_name(f"{tempfile.gettempdir()}/{_file_name(url)}"), 0o600)
    return _new_file(partial_name(url))


@contextmanager
def _new_file(path: str, permissions: int = 0o666) -> Iterator[IO[bytes]]:
    """Create a local file, which is flushed to disk if the `with` body succeeds and is removed if it fails."""
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "xb", opener=partial(os.open, mode=permissions)) as file:
            yield file
            file.flush()
            try:
                os.fsync(file.fileno())
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
    except BaseException:
        _discard(path)
        raise


def _discard(path: str) -> None:
    with tidying(path), suppress(FileNotFoundError, NotADirectoryError):
        Path(path).unlink()


def _keep(location: Location, save: Callable[[str], Any]) -> str | None:
    """Call `save(path)` with a fallback path for `location`, and return that path, or None if all attempts fail.

    The folders tried are the one of `location` if it is local, then the current folder, then the temporary
    folder.
    """
    url = absolute(location)
    for folder in (*([] if "://" in url else [Path(url).parent]), Path(), Path(tempfile.gettempdir())):
        with suppress(OSError):
            save(path := spare_name(str(folder.resolve() / _file_name(url))))
            return path
    return None


def _put_in_place(draft: str, location: Location, overwrite: bool) -> None:
    """Move or upload the finished local file `draft` to `location`. If that fails, keep it and raise `Kept`."""

    def move(path: str) -> None:
        try:
            shutil.move(draft, path)
        except OSError:
            _discard(path)
            raise

    with keeping(location, lambda: _keep(location, move) or draft):
        if "://" in (url := absolute(location)):
            _upload(draft, url, overwrite)
        elif overwrite:
            Path(draft).replace(url)
        else:
            _link_if_absent(draft, url)
    _discard(draft)


def _link_if_absent(draft: str, path: str) -> None:
    """Give the file `draft` the name `path` atomically, or raise FileExistsError if that name is taken."""
    try:
        os.link(draft, path)
    except FileExistsError:
        raise
    # The filesystem has no hard links. So the name is reserved by creating an empty file, which is then
    # replaced.
    except OSError:
        Path(path).touch(exist_ok=False)
        try:
            Path(draft).replace(path)
        except OSError:
            _discard(path)
            raise


def _upload(local: str, url: str, overwrite: bool) -> None:
    """Upload a local file so that readers never see a part of it.

    Object storage shows an upload only once it is complete, so the file is uploaded directly. On a filesystem
    with its own rename, such as FTP, the file is uploaded under a temporary name and then renamed.
    """
    fs, path = writable_filesystem(url)
    if type(fs).mv is fsspec.AbstractFileSystem.mv:
        upload = partial(fs.put_file, local, path)
        if overwrite:
            upload()
        else:
            create_remote(fs, path, upload)
        return
    draft = partial_name(path)
    try:
        if folder := path.rpartition("/")[0]:
            fs.makedirs(folder, exist_ok=True)
        fs.put_file(local, draft)
        if not overwrite:
            _require_absent(fs, path)
        fs.mv(draft, path)
        # HDFS refuses to rename onto an existing file, and fsspec does not report that failure.
        if fs.exists(draft):
            raise OSError("the server did not rename the upload")
    except BaseException:
        with tidying(draft):
            if fs.exists(draft):
                fs.rm_file(draft)
        raise


def create_remote(fs: Any, path: str, write: Callable[..., Any]) -> None:
    """Create a remote object by calling `write(mode=...)`, or raise FileExistsError if the object exists.

    fsspec's mode "create" makes the write conditional, so the storage lets only one of two concurrent writers
    succeed. If the storage does not support that, the object's absence is checked just before an ordinary
    write.
    """
    _require_absent(fs, path)
    try:
        write(mode="create")
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in _UNSUPPORTED:
            raise
        _require_absent(fs, path)
        write(mode="overwrite")


def _require_absent(fs: Any, path: str) -> None:
    """Raise FileExistsError if `path` exists.

    fsspec's `exists` is not used, because it also returns false when the storage fails briefly.
    """
    fs.invalidate_cache()
    with suppress(FileNotFoundError):
        fs.info(path)
        raise FileExistsError(path)
