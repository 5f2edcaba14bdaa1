"""Paths and URLs, and writing to them whole or not at all.

A file is finished on this machine before anything is asked of its place, so that it can be kept if that refuses it.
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
RETRY_SECONDS = (0.2, 1.0)  # A read that fails is tried again after each of these pauses.
# With these errors, storage says that it lacks an operation.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)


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


def is_web(location: Any) -> bool:
    return str(location).startswith(("http://", "https://"))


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


def writable_filesystem(location: Location) -> tuple[Any, str]:
    if is_web(location):
        raise DpolyError(f"{location} is a web address, which dpoly can only read. Choose another place.")
    return filesystem(location)


def check_target(location: Location, overwrite: bool) -> None:
    """Refuse, before any work is done, a file that could not or may not be written."""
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
    """Finished work could not be put in its place, for the `reason`. It is whole at `kept`."""

    def __init__(self, reason: str, kept: str) -> None:
        super().__init__(reason, kept)
        self.reason, self.kept = reason, kept

    def __str__(self) -> str:
        return f"{self.reason} The result is in {self.kept}."


@contextmanager
def keeping(location: Location, keep: Callable[[], str | None]) -> Iterator[None]:
    """If the block fails to put finished work at `location`, `keep` saves it and says where."""
    try:
        yield
    except Exception as error:  # Each filesystem has its own errors.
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
    """A failure to remove a leftover must not hide how the work itself ended."""
    try:
        yield
    except Exception as error:  # Each filesystem has its own errors.
        warnings.warn(f"{leftover} could not be removed ({error}). It is not needed.", stacklevel=1)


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


def write_file(location: Location, content: bytes, overwrite: bool) -> None:
    """Put `content` at `location` in one step, or else keep it on this machine and raise `Kept`.

    Without `overwrite`, a file that has appeared there meanwhile stays.
    """

    def save(path: str) -> None:
        with _new_file(path) as file:
            file.write(content)

    with keeping(location, partial(_keep, location, save)), _new_draft(location) as file:
        file.write(content)
    _put_in_place(file.name, location, overwrite)


@contextmanager
def atomic_write(location: Location, overwrite: bool) -> Iterator[IO[bytes]]:
    """`write_file` for content that comes piece by piece. Nothing is left if the block ends with an error."""
    with naming_a_full_disk(location), _new_draft(location) as file:
        yield file
    _put_in_place(file.name, location, overwrite)


def _file_name(url: str) -> str:
    return without_secrets(url).rpartition("/")[2]


def _new_draft(location: Location) -> AbstractContextManager[IO[bytes]]:
    """Beside a place on a disk. Any other draft is in the temporary folder, where only its owner can read it."""
    if "://" in (url := absolute(location)):
        return _new_file(partial_name(f"{tempfile.gettempdir()}/{_file_name(url)}"), 0o600)
    return _new_file(partial_name(url))


@contextmanager
def _new_file(path: str, permissions: int = 0o666) -> Iterator[IO[bytes]]:
    """A local file that is either written whole or removed."""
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
    """Save beside the `location` if that is on a disk, or else in the current folder, or else in the temporary one."""
    url = absolute(location)
    for folder in (*([] if "://" in url else [Path(url).parent]), Path(), Path(tempfile.gettempdir())):
        with suppress(OSError):
            save(path := spare_name(str(folder.resolve() / _file_name(url))))
            return path
    return None


def _put_in_place(draft: str, location: Location, overwrite: bool) -> None:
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
    try:
        os.link(draft, path)
    except FileExistsError:
        raise
    except OSError:  # The filesystem has no hard links, so an empty file claims the name.
        Path(path).touch(exist_ok=False)
        try:
            Path(draft).replace(path)
        except OSError:
            _discard(path)
            raise


def _upload(local: str, url: str, overwrite: bool) -> None:
    """Object storage shows an upload only when it is whole. A server of files, such as FTP's, can rename instead."""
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
        if fs.exists(draft):  # HDFS refuses to rename onto a file, and fsspec does not pass that on.
            raise OSError("the server did not rename the upload")
    except BaseException:
        with tidying(draft):
            if fs.exists(draft):
                fs.rm_file(draft)
        raise


def create_remote(fs: Any, path: str, write: Callable[..., Any]) -> None:
    """Call `write`, which takes fsspec's `mode`, unless the object exists, which raises FileExistsError.

    The storage itself decides between two writers, unless it answers that it cannot write on a condition.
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
    """`exists` would also be false for storage that fails for a moment."""
    fs.invalidate_cache()
    with suppress(FileNotFoundError):
        fs.info(path)
        raise FileExistsError(path)
