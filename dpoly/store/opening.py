"""Opens a store: a zarr group with the features `X`, the targets `y`, and optionally `weight` and `group`."""

import json
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import zarr

from dpoly import migrations
from dpoly.columns.text import name_key
from dpoly.errors import DpolyError, StorageError
from dpoly.files import Location, absolute, filesystem, is_web
from dpoly.migrations import FORMAT
from dpoly.models.schema import Schema, side_by_side
from dpoly.sources.arrays import Mapped
from dpoly.sources.matching import labelled_schema
from dpoly.sources.source import Source
from dpoly.store import foreign
from dpoly.store.conventions import as_written, dimensions, is_categorical
from dpoly.store.replacing import REPLACED, referral
from dpoly.store.rounded import ENCODING, GRID, RoundedInZarr
from dpoly.store.versions import changed, reached
from dpoly.store.zarr_arrays import InZarr, SparseInZarr, zarr_store

ROLES = ("X", "y", "weight", "group")
# A folder that holds one of these files is a zarr group or array.
_METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")


@dataclass(frozen=True)
class Store:
    """An open store, whose zarr group is `group`.

    `format` is dpoly's format version. It and `schema` are None for a store that another tool wrote. For such
    a store, `names` maps the roles X, y, weight and group to the names of the arrays that the user chose for
    them.
    """

    url: str
    group: Any
    format: int | None
    schema: Schema | None
    names: Mapping[str, str] = field(default_factory=dict)
    # This is the name of the xarray dimension along which the rows lay in the model's training data.
    row_axis: str | None = None

    def node(self, name: str) -> Any:
        """Return the zarr array or group for a role (such as "X") or a name, or None if there is none."""
        if self.format is not None:
            return _retrying_if_remote(self.url, partial(self.group.get, name))
        if name in self.names or name not in ROLES:
            return _retrying_if_remote(
                self.url, partial(foreign.find, self.group, self.names.get(name, name))
            )
        # An array that the user assigned to another role is not also used for the role that it is named
        # after.
        return (
            None
            if name in self.names.values()
            else _retrying_if_remote(self.url, partial(self.group.get, name))
        )

    def array(self, name: str) -> Any:
        """Return a decoded `Array` for a role (such as "X") or a name, or None if the store has no such array."""
        if (node := self.node(name)) is None:
            if name in self.names:
                raise self._lacking(self.names[name])
            return None
        if self.format is None:
            return as_written(node, self.url, name == "X" and self._is_transposed(node))
        if not isinstance(node, zarr.Array):
            return SparseInZarr(node, self.url, complete=True)
        array = InZarr(node, self.url, complete=True)
        if node.attrs.get("encoding") == ENCODING:
            return RoundedInZarr(array, InZarr(self.group[GRID], self.url, complete=True))
        return array

    def _is_transposed(self, matrix: Any) -> bool:
        if not dimensions(matrix):
            return False
        others = (dimensions(node) for name in ROLES[1:] if (node := self.node(name)) is not None)
        return foreign.is_transposed(
            self.group, matrix, [*(own[0] for own in others if len(own) == 1), self.row_axis]
        )

    def _lacking(self, name: str) -> DpolyError:
        listed = self.format is None and self.group.store.supports_listing
        has = ", ".join(list(foreign.variables(self.group) if listed else self.members())[:30]) or "nothing"
        remedy = " Name its arrays with --features and --target." * (self.format is None)
        return DpolyError(f"The store {self.url} has no array {name}. It holds: {has}.{remedy}")

    def identifiers(self, name: str) -> tuple[str, Any]:
        """Return the output column's name and the array of row ids, for the id column `name`.

        `name` is an array of the store, or refers by name or position to the column that was imported as the
        id.
        """
        imported = self.schema and self.schema.reading.get("id")
        if imported and (name_key(name) == name_key(imported) or name.lstrip("-").isdigit()):
            name, array = imported, self.array("id")
        else:
            array = replace(self, names={}).array(name)
        if array is None or array.shape != (self.source(need_y=False).rows,):
            raise DpolyError(
                f"The store has no array {name!r} with one value a row. Import it with --id {name}."
            )
        if name in ("prediction", "probability"):
            raise DpolyError(f"The output has a column {name!r} of its own. Rename the id column.")
        return name, array

    def members(self) -> dict[str, Any]:
        """Return the store's arrays and groups at any depth, by path.

        If the storage cannot list its files, only the names that dpoly itself writes are looked for.
        """
        if self.group.store.supports_listing:
            return dict(sorted(self.group.members(max_depth=None)))
        names = ("X", "X/data", "X/indices", "X/indptr", GRID, "group", "id", "weight", "y")
        return {name: node for name in names if (node := self.group.get(name)) is not None}

    def _verify(self) -> None:
        """Raise an error if the store has been replaced since its schema was read.

        Arrays that were opened after a replacement would not match the schema.
        """
        try:
            same = (
                self.format is None or _open_group(self.url).attrs.get("dpoly") == self.group.attrs["dpoly"]
            )
        except FileNotFoundError:
            same = False
        if not same:
            raise changed(self.url)

    def source(self, need_y: bool = True) -> Source:
        """Return the store's data as a `Source`. Rows in an earlier store format are converted as they are read."""
        try:
            X, y, weight, group = map(self.array, ROLES)
        finally:
            self._verify()
        if X is None or need_y and y is None:
            raise self._lacking("X" if X is None else "y")
        if self.schema and (
            layout := migrations.stored_layout(self.group.attrs["dpoly"]["schema"], self.format or 0)
        ):
            sparse = self.schema.is_sparse
            X = Mapped([X], partial(_migrated, layout, sparse), self.schema.width, sparse)
        return Source(self.schema or self._foreign_schema(X.shape[-1] if X.shape else 0), X, y, weight, group)

    def _foreign_schema(self, width: int) -> Schema:
        """Build a schema for a store that another tool wrote, from its arrays' labels and attributes."""
        matrix = self.node("X")
        transposed = self._is_transposed(matrix)
        reading: dict[str, Any] = {"arrays": dict(self.names)} if self.names else {}
        reading |= {"row_axis": dimensions(matrix)[transposed]} if dimensions(matrix) else {}
        if (target := self.node("y")) is not None and is_categorical(target):
            reading["categorical_target"] = True
        targets = (self.names["y"],) if "y" in self.names and foreign.axes_of(target) == 1 else None
        return labelled_schema(width, foreign.column_labels(self.group, matrix, transposed), targets, reading)


def is_store(location: Location) -> bool:
    fs, path = filesystem(location)
    if path.lower().endswith(".zip") and fs.isfile(path):
        return _is_zipped_store(fs, path)
    # A web server may return a page for any URL, so the response must be valid zarr metadata.
    if is_web(path):
        return reached(path, lambda: any(_is_zarr_metadata(fs, f"{path}/{name}") for name in _METADATA_FILES))
    return any(
        fs.exists(f"{folder}/{name}")
        for folder in (path, path + REPLACED * (not fs.exists(path)))
        for name in _METADATA_FILES
    )


def _is_zarr_metadata(fs: Any, url: str) -> bool:
    try:
        return "?" not in url and "zarr_format" in json.loads(fs.cat_file(url))
    except (FileNotFoundError, ValueError, TypeError):
        return False
    except Exception as error:
        if 400 <= getattr(error, "status", 0) < 500:
            return False
        raise


def is_unfinished(location: Location) -> bool:
    """Return whether `location` is absent but has a partial store beside it, from a killed or running writer."""
    fs, path = filesystem(location)
    return not is_web(location) and not fs.exists(path) and bool(_drafts_beside(fs, path))


def _drafts_beside(fs: Any, path: str) -> list[str]:
    folder = path.rpartition("/")[0] or "/"
    return (
        [name for name in fs.ls(folder, detail=False) if name.startswith(f"{path}.partial-")]
        if fs.isdir(folder)
        else []
    )


def _is_zipped_store(fs: Any, path: str) -> bool:
    """Return whether a .zip file holds a store. A corrupt file counts, so that opening it reports the fault."""
    with fs.open(path) as file:
        return not zipfile.is_zipfile(file) or bool(
            set(_METADATA_FILES) & set(zipfile.ZipFile(file).namelist())
        )


def _open_group(url: str) -> Any:
    return _retrying_if_remote(
        url, partial(zarr.open_group, zarr_store(url), mode="r", use_consolidated=False)
    )


def _retrying_if_remote(url: str, read: Callable[[], Any]) -> Any:
    """Return `read()`, with retries if `url` is remote, because remote storage may fail briefly."""
    return reached(url, read) if "://" in url else read()


def open_store(location: Location) -> Store:
    url, (fs, path) = absolute(location), filesystem(location)
    incomplete = DpolyError(
        f"The store {location} is incomplete: writing it was cut off, or goes on. Make it again."
    )
    if not is_store(location):
        if fs.exists(path):
            raise DpolyError(f"{location} is not a zarr store. `dpoly import` makes one from files.")
        raise (
            incomplete if is_unfinished(location) else DpolyError(f"There is no {location}. Check the path.")
        )
    try:
        url = url if is_web(url) or url.lower().endswith(".zip") else referral(url) or url
        group = _open_group(url)
    except StorageError:
        raise
    # The zarr, JSON and zip libraries each raise their own exception types.
    except Exception as error:
        raise DpolyError(f"{location} is not a readable zarr group with arrays X and y ({error}).") from error
    if (own := group.attrs.get("dpoly")) is None:
        return Store(url, group, None, None)
    assert isinstance(own, dict)
    if own["format"] > FORMAT:
        raise DpolyError(
            f"{location} has store format {own['format']}, and this dpoly reads up to {FORMAT}. Upgrade dpoly."
        )
    if not own["complete"]:
        raise incomplete

    def restored(value: dict[str, Any]) -> Any:
        """Replace an {"$array": name} placeholder in the schema by the list that the named array holds."""
        if value.keys() != {"$array"}:
            return value
        array = InZarr(
            _retrying_if_remote(url, partial(group.__getitem__, value["$array"])), url, complete=True
        )
        return array.address.read(0, array.shape[0]).tolist()

    schema = json.loads(json.dumps(own["schema"]), object_hook=restored)
    return Store(url, group, own["format"], Schema.from_json(migrations.schema(schema, own["format"])))


def _migrated(layout: Any, sparse: bool, start: int, X: Any) -> Any:
    return side_by_side(migrations.stored_values(layout, X), sparse)
