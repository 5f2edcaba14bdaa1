"""Opening files, compressed or not, and cutting text into blocks of lines."""

import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import fsspec.compression
import pyarrow as pa

from dpoly.errors import DpolyError
from dpoly.files import filesystem

_ARROW_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
COMPRESSIONS = (*_ARROW_CODECS, "xz", "zip")


def suffix(file: str) -> str:
    """The file's extension in lower case, ignoring a compression suffix: "csv" for data.CSV.gz."""
    parts = _name(file).split(".")[1:]
    return "".join((parts[:-1] if parts and parts[-1] in COMPRESSIONS else parts)[-1:])


def _name(file: str) -> str:
    return (file.partition("?")[0] if "://" in file else file).rpartition("/")[2].lower()


@contextmanager
def opened(file: str, size: int | None = None, seeks: bool = False) -> Iterator[IO[bytes]]:
    """Opens a local or remote file as a binary stream, and decompresses it according to its extension.

    Passing the file's `size` turns off fsspec's read-ahead cache for an uncompressed file in remote storage.
    Pass `seeks=True` if the caller needs random access; otherwise a file on the web is streamed in one HTTP
    request. Errors of reading and decompression are raised as `DpolyError`.
    """
    fs, path = filesystem(file)
    last = _name(file).rpartition(".")[2]
    options: dict[str, Any] = {}
    if seeks and last in _ARROW_CODECS:
        raise DpolyError(f"{file} has a format that cannot be read while it is compressed. Unpack it.")
    if file.startswith("http"):
        options = {} if seeks or last == "zip" or suffix(file) in ("npz", "npy") else {"block_size": 0}
    elif size and "://" in file and last not in COMPRESSIONS:
        options = {"size": size, "cache_type": "none"}
    try:
        with fs.open(path, "rb", **options) as raw:
            if last in _ARROW_CODECS:
                yield pa.CompressedInputStream(raw, _ARROW_CODECS[last])
            elif last == "zip":
                yield _only_member(zipfile.ZipFile(raw), file)
            else:
                yield fsspec.compression.compr["xz"](raw, mode="rb") if last == "xz" else raw
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, pa.ArrowInvalid) as error:
        raise DpolyError(
            f"Cannot read {file} ({error}). If it is damaged or cut short, copy it again."
        ) from error
    except ValueError as error:
        # fsspec raises a plain ValueError if a server lacks range requests, so the message is tested.
        if "range requests" not in str(error):
            raise
        raise DpolyError(f"The server of {file} gives no parts of a file. Download it first.") from error


def _only_member(archive: zipfile.ZipFile, file: str) -> IO[bytes]:
    """Opens the single file in a zip archive, ignoring folders, hidden files and macOS metadata."""
    names = [name for name in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX)|/$", name)]
    if len(names) != 1:
        raise DpolyError(f"{file} holds {len(names)} files, and dpoly reads a zip of one. Unpack it.")
    return archive.open(names[0])


def line_blocks(stream: IO[bytes], size: int, quoted: bool = False) -> Iterator[bytes]:
    """Yields the stream in blocks of about `size` bytes, each of which ends at a line break.

    With `quoted`, a line break inside a quoted CSV field does not end a block.
    """
    rest = b""
    # While a line is incomplete, the size of each read doubles (up to 64 MB), so a long line needs few reads.
    while data := stream.read(max(size, min(len(rest), 64 << 20))):
        data = rest + data
        end = _record_end(data, quoted)
        if end:
            yield data[:end]
        rest = data[end:]
        if len(rest) > 256 << 20:
            raise DpolyError("A line is longer than 256 MB. Is this a text file?")
    if rest:
        yield rest


def _record_end(data: bytes, quoted: bool) -> int:
    """The offset just after the last line break in `data`, or 0 if there is none.

    With `quoted`, it steps back by up to 1,000 lines to find a line break that is outside double quotes.
    """
    newline = b"\n" if b"\n" in data else b"\r"
    last = end = data.rfind(newline) + 1
    inside = quoted and b'"' in data and data.count(b'"', 0, end) % 2
    for _ in range(1000):
        if not inside or not end:
            break
        before = data.rfind(newline, 0, end - 1) + 1
        inside, end = (inside + data.count(b'"', before, end)) % 2, before
    # If no line break outside quotes was found, the unmatched quote is taken to be a literal character (as in
    # 5" disk), and the block ends at the last line break.
    return last if inside or not end else end
