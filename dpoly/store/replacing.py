"""Putting a finished store in its place, so that a reader finds one whole store there at every moment.

A disk exchanges the two folders in one step. Where it cannot, the earlier store is first renamed to NAME.replaced,
which readers fall back on. Object storage cannot rename. There the store's metadata first refers readers to the
draft, which is then copied into place.
"""

import ctypes
import errno
import io
import json
import re
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dpoly.errors import DpolyError
from dpoly.files import Taken, create_remote, filesystem, spare_name
from dpoly.migrations import FORMAT

REPLACED = ".replaced"
REFERRAL = "continued_in"  # This key of an incomplete store names the whole one beside it.
REQUESTS = 32  # So many objects are copied or removed at a time.
# These are Linux's AT_FDCWD, and RENAME_EXCHANGE or macOS's RENAME_SWAP.
_CURRENT_FOLDER, _EXCHANGE = -100, 2


def put_in_place(draft: str, url: str, overwrite: bool) -> None:
    """Without `overwrite`, a store that has appeared meanwhile stays, and the draft is kept beside it."""
    if "://" in url:
        _copy_into_place(draft, url, overwrite)
        return
    try:
        Path(draft).rename(url)  # This fails unless the place is free, or is an empty folder.
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
            raise
        if not overwrite:
            raise Taken(url, str(Path(draft).rename(spare_name(url)))) from None
        if not _exchanged(draft, url):
            remove(url + REPLACED)
            Path(url).rename(url + REPLACED)
            Path(draft).rename(url)
    remove(url + REPLACED)


def _exchanged(first: str, second: str) -> bool:
    library, names = (
        None if sys.platform == "win32" else ctypes.CDLL(None),
        [bytes(Path(each)) for each in (first, second)],
    )
    if exchange := getattr(library, "renameat2", None):
        return exchange(_CURRENT_FOLDER, names[0], _CURRENT_FOLDER, names[1], _EXCHANGE) == 0
    return bool(swap := getattr(library, "renamex_np", None)) and swap(*names, _EXCHANGE) == 0  # type: ignore[misc]


def _copy_into_place(draft_url: str, url: str, overwrite: bool) -> None:
    (fs, path), (_, draft) = filesystem(url), filesystem(draft_url)
    root, earlier = f"{path}/zarr.json", referral(url)
    own = {"format": FORMAT, "complete": False, REFERRAL: draft.rpartition("/")[2]}
    refers = json.dumps({"zarr_format": 3, "node_type": "group", "attributes": {"dpoly": own}}).encode()
    if overwrite:
        fs.pipe_file(root, refers)
    elif fs.find(path) or not create_remote(fs, root, io.BytesIO(refers)):
        raise Taken(url, draft_url)
    if earlier:  # If its command is still copying, this stops it.
        remove(earlier)
    _for_each(fs.rm_file, [key for key in fs.find(path) if key != root])
    keys = [key for key in fs.find(draft) if key != f"{draft}/zarr.json"]
    _for_each(fs.cp_file, keys, [path + key.removeprefix(draft) for key in keys])
    if referral(url) != draft_url:
        raise DpolyError(f"Another command has replaced {url} while this one was writing it.")
    fs.cp_file(f"{draft}/zarr.json", root)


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


def _for_each(act: Callable[..., None], *keys: list[str]) -> None:
    """fsspec's own calls for many objects take their names for patterns."""
    with ThreadPoolExecutor(REQUESTS, "dpoly-storage") as pool:
        list(pool.map(act, *keys))
