"""Moves a finished store into place, so that a reader finds one complete store there at every moment.

The finished store starts under a temporary name, and is called the draft. On a disk, the draft and the
earlier store are exchanged atomically. If the filesystem cannot do that, the earlier store is first renamed
to NAME.replaced, which readers fall back on. Object storage cannot rename. There the store's metadata is
first changed to redirect readers to the draft, and the draft is then copied into place.
"""

import ctypes
import errno
import json
import re
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from dpoly.errors import DpolyError
from dpoly.files import create_remote, filesystem, keeping, spare_name, tidying
from dpoly.migrations import FORMAT

REPLACED = ".replaced"
# In the metadata of a store that is being replaced, this key names the complete copy that readers should use.
REFERRAL = "continued_in"
# At most this many objects are copied or removed concurrently on remote storage.
CONCURRENT_REQUESTS = 32
# `_CURRENT_FOLDER` is Linux's AT_FDCWD. `_EXCHANGE` is both Linux's RENAME_EXCHANGE and macOS's RENAME_SWAP.
_CURRENT_FOLDER, _EXCHANGE = -100, 2


def put_in_place(draft: str, url: str, overwrite: bool) -> None:
    """Move the finished store at `draft` to `url`. If that fails, the finished store is kept.

    Without `overwrite`, a store that has appeared at `url` in the meantime is left as it is, and an error is
    raised.
    """
    if "://" in url:
        with keeping(url, lambda: draft):
            is_last = _copy_into_place(draft, url, overwrite)
        discard(draft)
        if not is_last:
            raise DpolyError(f"Another command has replaced {url} while this one was writing it.")
    else:
        with keeping(url, partial(_set_aside, draft, url)):
            _rename_into_place(draft, url, overwrite)
        # If the two folders were exchanged, the path `draft` holds the earlier store.
        discard(draft)
        discard(url + REPLACED)


def _set_aside(draft: str, url: str) -> str:
    """Rename a finished store that could not be moved to `url` to NAME-kept-..., and return where it is."""
    with suppress(OSError):
        return str(Path(draft).rename(spare_name(url)))
    return draft


def _rename_into_place(draft: str, url: str, overwrite: bool) -> None:
    try:
        # The rename fails unless `url` does not exist or is an empty folder.
        Path(draft).rename(url)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
            raise
        if not overwrite:
            raise FileExistsError(url) from None
        if not _exchanged(draft, url):
            remove(url + REPLACED)
            Path(url).rename(url + REPLACED)
            try:
                Path(draft).rename(url)
            except BaseException:
                Path(url + REPLACED).rename(url)
                raise


def _exchanged(first: str, second: str) -> bool:
    """Try to swap two paths atomically, and return whether that succeeded."""
    library, names = (
        None if sys.platform == "win32" else ctypes.CDLL(None),
        [bytes(Path(each)) for each in (first, second)],
    )
    if exchange := getattr(library, "renameat2", None):
        return exchange(_CURRENT_FOLDER, names[0], _CURRENT_FOLDER, names[1], _EXCHANGE) == 0
    return bool(swap := getattr(library, "renamex_np", None)) and swap(*names, _EXCHANGE) == 0  # type: ignore[misc]


def group_metadata(attributes: dict[str, Any]) -> bytes:
    """Return the contents of the zarr.json file of a group with these attributes."""
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}, indent=2).encode()


def _copy_into_place(draft_url: str, url: str, overwrite: bool) -> bool:
    """Copy a finished store to `url` on object storage, redirecting readers to `draft_url` meanwhile.

    Returns False if another command began to replace the same store before the copy was complete.
    """
    (fs, path), (_, draft) = filesystem(url), filesystem(draft_url)
    root, earlier, keys = f"{path}/zarr.json", referral(url), fs.find(draft)
    keys.remove(f"{draft}/zarr.json")
    own = {"format": FORMAT, "complete": False, REFERRAL: draft.rpartition("/")[2]}
    refer = partial(fs.pipe_file, root, group_metadata({"dpoly": own}))
    if overwrite:
        refer()
    elif fs.find(path):
        raise FileExistsError(url)
    else:
        create_remote(fs, root, refer)
    # `earlier` is another command's temporary copy. Deleting it stops that command if it is still copying.
    if earlier:
        discard(earlier)
    _for_each(fs.rm_file, [key for key in fs.find(path) if key != root])
    try:
        _for_each(fs.cp_file, keys, [path + key.removeprefix(draft) for key in keys])
    except FileNotFoundError:
        if referral(url) == draft_url:
            raise
        return False
    if is_last := referral(url) == draft_url:
        fs.cp_file(f"{draft}/zarr.json", root)
    return is_last


def referral(url: str) -> str | None:
    """Return the location of the complete store that readers should use in place of `url`, or None.

    There is one while the store at `url` is being replaced, and after a replacement was interrupted.
    """
    if "://" not in url:
        return url + REPLACED if not Path(url).exists() and Path(url + REPLACED).is_dir() else None
    fs, path = filesystem(url)
    try:
        own: Any = json.loads(fs.cat_file(f"{path}/zarr.json"))["attributes"]["dpoly"]
        folder, _, name = url.rpartition("/")
        return (
            f"{folder}/{own[REFERRAL]}"
            if re.fullmatch(re.escape(name) + r"\.partial-\w+", own[REFERRAL])
            else None
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def remove(url: str) -> None:
    fs, path = filesystem(url)
    if "://" in url:
        _for_each(fs.rm_file, fs.find(path))
    elif fs.exists(path):
        fs.rm(path, recursive=True)


def discard(url: str) -> None:
    """Remove the store at `url`, and only warn if that fails."""
    with tidying(url):
        remove(url)


def _for_each(act: Callable[..., None], *keys: list[str]) -> None:
    """Call `act` on each key, or on each tuple of keys, concurrently.

    fsspec's own bulk operations are not used, because they interpret names as glob patterns.
    """
    with ThreadPoolExecutor(CONCURRENT_REQUESTS, "dpoly-storage") as pool:
        list(pool.map(act, *keys))
