"""Putting a finished store in its place, so that a reader finds one whole store there at every moment.

A disk exchanges the two folders in one step. Where it cannot, the earlier store is first renamed to NAME.replaced,
which readers fall back on. Object storage cannot rename. There the store's metadata first refers readers to the
draft, which is then copied into place.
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
REFERRAL = "continued_in"  # This key of an incomplete store names the whole one beside it.
REQUESTS = 32  # So many objects are copied or removed at a time.
# These are Linux's AT_FDCWD, and RENAME_EXCHANGE or macOS's RENAME_SWAP.
_CURRENT_FOLDER, _EXCHANGE = -100, 2


def put_in_place(draft: str, url: str, overwrite: bool) -> None:
    """A draft that cannot be put in place is kept. Without `overwrite`, a store that has appeared meanwhile stays."""
    if "://" in url:
        with keeping(url, lambda: draft):
            is_last = _copy_into_place(draft, url, overwrite)
        discard(draft)
        if not is_last:
            raise DpolyError(f"Another command has replaced {url} while this one was writing it.")
    else:
        with keeping(url, partial(_set_aside, draft, url)):
            _rename_into_place(draft, url, overwrite)
        discard(draft)  # After an exchange, this is the earlier store.
        discard(url + REPLACED)


def _set_aside(draft: str, url: str) -> str:
    with suppress(OSError):
        return str(Path(draft).rename(spare_name(url)))
    return draft


def _rename_into_place(draft: str, url: str, overwrite: bool) -> None:
    try:
        Path(draft).rename(url)  # This fails unless the place is free, or is an empty folder.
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
    library, names = (
        None if sys.platform == "win32" else ctypes.CDLL(None),
        [bytes(Path(each)) for each in (first, second)],
    )
    if exchange := getattr(library, "renameat2", None):
        return exchange(_CURRENT_FOLDER, names[0], _CURRENT_FOLDER, names[1], _EXCHANGE) == 0
    return bool(swap := getattr(library, "renamex_np", None)) and swap(*names, _EXCHANGE) == 0  # type: ignore[misc]


def group_metadata(attributes: dict[str, Any]) -> bytes:
    """The zarr.json of a group."""
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}, indent=2).encode()


def _copy_into_place(draft_url: str, url: str, overwrite: bool) -> bool:
    """False if a later command has begun to replace the store."""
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
    if earlier:  # If its command is still copying, this stops it.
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
    """The whole store that stands in for the one at `url`, while that is being replaced or after that was cut off."""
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
    with tidying(url):
        remove(url)


def _for_each(act: Callable[..., None], *keys: list[str]) -> None:
    """fsspec's own calls for many objects take their names for patterns."""
    with ThreadPoolExecutor(REQUESTS, "dpoly-storage") as pool:
        list(pool.map(act, *keys))
