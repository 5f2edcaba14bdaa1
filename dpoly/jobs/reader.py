"""Opening a command's data: a store as it is, and files by importing them to a temporary one."""

import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from dpoly.data.store import Store, is_store, is_unfinished, open_store, scratch_store
from dpoly.encoding.categories import BOOLEANS
from dpoly.errors import DpolyError
from dpoly.importing.formats import SETTLED_BY_LIKE, flags_given, open_stream
from dpoly.importing.stream import Options
from dpoly.importing.write import Target, write_stream
from dpoly.models.model import Model, load_model
from dpoly.models.schema import Schema

Status = Callable[[str, str], None]


def import_files(
    sources: tuple[str, ...],
    target: Target,
    options: Options,
    like: Model | Schema | None,
    labelled: bool,
    status: Status,
) -> dict[str, Any]:
    status("reading the files", "")
    stream = open_stream(sources, options, _schema_of(like), labelled)
    target = replace(target, impute=bool(options.impute))
    summary = write_stream(stream, target, lambda rows: status("importing", f"{rows:,} rows"))
    if unseen := summary["unseen_values"]:
        counts = ", ".join(f"{count:,} in {name!r}" for name, count in unseen.items())
        warnings.warn(
            f"Values that training never saw count as none of the known ones: {counts}.", stacklevel=1
        )
    return summary


def open_like(location: str) -> Model | Schema:
    return open_store(location).source(need_y=False).schema if is_store(location) else load_model(location)


def _schema_of(like: Model | Schema | None) -> Schema | None:
    """A model's classes tell how to read its labels, also where it was not trained on files."""
    if not isinstance(like, Model):
        return like
    kind = "f" if like.classes is None else like.classes.dtype.kind
    labels = BOOLEANS if kind == "b" else tuple(like.classes.tolist()) if kind == "U" else None  # type: ignore[union-attr]
    return replace(like.schema, reading={**like.schema.reading, "labels": labels})


class Reader(ExitStack):
    """Temporary stores last until it is closed. `notes` are for the command's result."""

    def __init__(self, options: Options, scratch: str | None, status: Status) -> None:
        super().__init__()
        self._options, self._scratch, self._status = options, scratch, status
        self._imported = False
        self.notes: dict[str, Any] = {}

    def open(
        self,
        location: str,
        like: Model | Schema | None = None,
        labelled: bool = True,
        id_column: str | None = None,
    ) -> Store:
        if is_store(location) or is_unfinished(location):
            return open_store(location)
        folder = self._scratch or self.enter_context(tempfile.TemporaryDirectory(prefix="dpoly-"))
        url = self.enter_context(scratch_store(f"{folder}/imported.zarr"))
        options = replace(self._options, id=id_column or self._options.id)
        if self._imported:  # The first file's schema has settled these options, and this file follows it.
            options = options.without(*SETTLED_BY_LIKE)
        target = Target(url, dtype=None if labelled else "float64")
        summary = import_files((location,), target, options, like, labelled, self._status)
        self._imported = True
        self.notes = {key: summary[key] for key in ("imputed_values", "unseen_values") if summary[key]}
        return open_store(url)

    def check_options_used(self) -> None:
        unused = [*flags_given(self._options).values(), *["--scratch"] * bool(self._scratch)]
        if unused and not self._imported:
            raise DpolyError(f"{unused[0]} is for reading files, and the data is a store. Leave it out.")

    def __exit__(self, kind: Any, error: Any, trace: Any) -> Any:
        if self._imported and not self._scratch and "see the store" in str(error):
            error.add_note(
                "The files were imported to a temporary folder. Give --scratch a folder that workers share."
            )
        return super().__exit__(kind, error, trace)
