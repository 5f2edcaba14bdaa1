"""Opening a command's data: a store as it is, and files by importing them to a temporary one."""

import itertools
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from dpoly.data.drafts import scratch_store
from dpoly.data.joined import joined
from dpoly.data.source import Source
from dpoly.data.store import Store, is_store, is_unfinished, open_store
from dpoly.encoding.categories import BOOLEANS
from dpoly.encoding.encoder import warn_of_unseen
from dpoly.errors import DpolyError
from dpoly.geco.settings import Settings
from dpoly.importing.formats import SETTLED_BY_LIKE, flags_given, open_stream
from dpoly.importing.stream import Options, Request
from dpoly.importing.write import Target, write_stream
from dpoly.models.model import Model, load_model
from dpoly.models.schema import Schema

Status = Callable[[str, str], None]


def import_files(request: Request, target: Target, status: Status) -> dict[str, Any]:
    status("reading the files", "")
    target = replace(target, impute=bool(request.options.impute), keep_gaps=request.keep_gaps)
    summary = write_stream(open_stream(request), target, lambda rows: status("importing", f"{rows:,} rows"))
    summary["pooled_values"] = None
    if request.like is None:  # The vocabulary is that of these very rows.
        summary["pooled_values"], summary["unseen_values"] = summary["unseen_values"], None
    warn_of_unseen(summary["unseen_values"])
    return summary


def request_for(
    sources: Sequence[str], options: Options, like: Model | Schema | None, labelled: bool, gaps: bool
) -> Request:
    """`gaps` tells whether the rows may keep theirs. Where they are for a model, that decides instead."""
    gaps = like.curves is not None if isinstance(like, Model) else gaps
    return Request(list(sources), options, _schema_of(like), labelled, gaps)


def open_like(location: str) -> Model | Schema:
    return open_store(location).source(need_y=False).schema if is_store(location) else load_model(location)


def _schema_of(like: Model | Schema | None) -> Schema | None:
    """A model's classes tell how to read its labels, also where it was not trained on files."""
    if not isinstance(like, Model):
        return like
    kind = "f" if like.classes is None else like.classes.dtype.kind
    labels = BOOLEANS if kind == "b" else tuple(like.classes.tolist()) if kind == "U" else None  # type: ignore[union-attr]
    return replace(like.schema, reading={**like.schema.reading, "labels": labels})


def _is_stored(location: str) -> bool:
    return is_store(location) or is_unfinished(location)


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
        if _is_stored(location):
            return open_store(location)
        options = replace(self._options, id=id_column or self._options.id)
        return self._import(request_for([location], options, like, labelled, gaps=False))

    def open_for_fit(
        self, locations: Sequence[str], like: Model | Schema | None, settings: Settings
    ) -> Source:
        """Stores and files as one data set. Files that follow a store are read as that was."""
        sources: list[Source] = []
        for stored, run in itertools.groupby(locations, _is_stored):
            if stored:
                sources += [open_store(location).source() for location in run]
                continue
            known = like or (joined(sources).schema if sources else None)
            options = replace(self._options, impute=settings.impute and known is None or None)
            request = request_for(list(run), options, known, labelled=True, gaps=False)
            gaps = settings.curves or settings.impute
            sources.append(
                self._import(replace(request, keep_gaps=gaps, for_curves=settings.curves)).source()
            )
        return joined(sources, like.schema if isinstance(like, Model) else like)

    def _import(self, request: Request) -> Store:
        folder = self._scratch or self.enter_context(tempfile.TemporaryDirectory(prefix="dpoly-"))
        url = self.enter_context(scratch_store(f"{folder}/imported.zarr"))
        if self._imported:  # The first file's schema has settled these options, and this file follows it.
            request = replace(request, options=request.options.without(*SETTLED_BY_LIKE))
        summary = import_files(
            request, Target(url, dtype=None if request.labelled else "float64"), self._status
        )
        self._imported = True
        for key in ("imputed_values", "unseen_values", "skipped_rows"):
            if summary[key]:
                self.notes.setdefault(key, summary[key])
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
