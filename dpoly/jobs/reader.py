"""Opening a command's data: a store as it is, and files by importing them to a temporary one."""

import itertools
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from dpoly.data.drafts import scratch_store
from dpoly.data.joined import joined
from dpoly.data.source import Source
from dpoly.data.store import Store, is_store, is_unfinished, open_store
from dpoly.encoding.categories import BOOLEANS
from dpoly.encoding.encoder import warn_of_unseen
from dpoly.engine.connect import Where, connect
from dpoly.engine.local import LocalBackend
from dpoly.errors import DpolyError
from dpoly.files import absolute, without_secrets
from dpoly.geco.settings import Settings
from dpoly.importing.formats import SETTLED_BY_LIKE, check_options, flags_given, locate, open_stream
from dpoly.importing.segments import SMALLEST_BYTES, all_can, cannot_read
from dpoly.importing.stream import Misjudged, Options, Request
from dpoly.importing.write import Target, write_stream
from dpoly.importing.zarr_groups import NAMING, as_matrix
from dpoly.jobs.log import announced
from dpoly.models.model import Model, load_model
from dpoly.models.schema import Schema
from dpoly.monitor.run import Run

Status = Callable[[str, str], None]


def import_files(
    sources: Sequence[str], request: Request, target: Target, status: Status, where: Where | None = None
) -> dict[str, Any]:
    """A running cluster, if `where` names one, imports whatever is large enough and visible to its workers."""
    status("reading the files", "")
    name, files = locate(sources, request.options)
    request = replace(request, files=files)
    check_options(name, request)
    is_large = any(file.is_folder for file in files) or sum(file.size or 0 for file in files) > SMALLEST_BYTES
    with ExitStack() as stack:
        if where is not None and where.remote and is_large:
            status("connecting to the cluster", "")
            cluster = stack.enter_context(connect(where, lambda news: status(news, "")))
            request = replace(request, cluster=cluster if all_can(cluster, cannot_read, files[0]) else None)
        data, store = without_secrets(sources[0]), without_secrets(absolute(target.store))
        run = Run("import", data.rstrip("/").rpartition("/")[2], data, store, activity="importing")
        with announced(request.cluster or LocalBackend(), run):
            summary = run.result = _write_with_restarts(name, request, target, status, run)
    summary["pooled_values"] = None
    if request.like is None:  # The vocabulary is that of these very rows.
        summary["pooled_values"], summary["unseen_values"] = summary["unseen_values"], None
    warn_of_unseen(summary["unseen_values"])
    return summary


def _write_with_restarts(
    name: str, request: Request, target: Target, status: Status, run: Run
) -> dict[str, Any]:
    def progress(total: int, since: tuple[float, float], rows: int) -> None:
        run.detail = f"{rows:,} rows"
        if total:
            run.advance(rows / total, since)
        status("importing", run.detail)

    while True:
        try:
            stream = open_stream(name, request)
            counts = [section.rows for section in stream.sections]
            total = 0 if None in counts else sum(filter(None, counts))
            return write_stream(stream, request, target, partial(progress, total, (time.monotonic(), 0.0)))
        except Misjudged as error:
            if error.subject in request.doubts:
                raise
            request = replace(request, doubts=request.doubts | {error.subject})


def request_for(options: Options, like: Model | Schema | None, labelled: bool, gaps: bool) -> Request:
    """`gaps` tells whether the rows may keep theirs. Where they are for a model, that decides instead."""
    gaps = like.curves is not None if isinstance(like, Model) else gaps
    return Request([], options, _schema_of(like), labelled, gaps)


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

    def __init__(
        self, options: Options, scratch: str | None, status: Status, where: Where | None = None
    ) -> None:
        super().__init__()
        self._options, self._scratch, self._status, self._where = options, scratch, status, where
        self._imported = self._named_arrays = False
        self.notes: dict[str, Any] = {}

    def open(
        self,
        location: str,
        like: Model | Schema | None = None,
        labelled: bool = True,
        id_column: str | None = None,
    ) -> Store:
        options = replace(self._options, id=id_column or self._options.id)
        stored = self._in_place(location, like, labelled)
        return stored or self._import([location], request_for(options, like, labelled, gaps=False))

    def open_for_fit(
        self, locations: Sequence[str], like: Model | Schema | None, settings: Settings
    ) -> Source:
        """Stores and files as one data set. Files that follow a store are read as that was."""
        sources: list[Source] = []
        found = [(location, self._in_place(location, like, labelled=True)) for location in locations]
        for are_files, run in itertools.groupby(found, lambda pair: pair[1] is None):
            if not are_files:
                sources += [store.source() for _, store in run if store]
                continue
            known = like or (joined(sources).schema if sources else None)
            options = replace(self._options, impute=settings.impute and known is None or None)
            request, gaps = (
                request_for(options, known, labelled=True, gaps=False),
                settings.curves or settings.impute,
            )
            request = replace(request, keep_gaps=gaps, for_gaps=gaps, for_curves=settings.curves)
            sources.append(self._import([location for location, _ in run], request).source())
        return joined(sources, like.schema if isinstance(like, Model) else like)

    def _in_place(self, location: str, like: Model | Schema | None, labelled: bool) -> Store | None:
        """The store at a location, or None for what must be imported."""
        if not (is_store(location) or is_unfinished(location)):
            return None
        if (store := open_store(location)).format is not None:
            return store
        matrix = as_matrix(store, self._options, _schema_of(like), labelled)
        if (
            matrix is None
            and store.node("X") is not None
            and not (self._options.features or self._options.target or like)
        ):
            return store  # The options are then for other files.
        self._named_arrays |= bool(matrix and matrix.names)
        return matrix

    def _import(self, sources: Sequence[str], request: Request) -> Store:
        folder = self._scratch or self.enter_context(tempfile.TemporaryDirectory(prefix="dpoly-"))
        url = self.enter_context(scratch_store(f"{folder}/imported.zarr"))
        if self._imported:  # The first file's schema has settled these options, and this file follows it.
            settled = (*SETTLED_BY_LIKE, *["features"] * bool(request.like and request.like.is_named))
            request = replace(request, options=request.options.without(*settled))
        target = Target(url, dtype=None if request.labelled else "float64")
        summary = import_files(sources, request, target, self._status, self._where)
        self._imported = True
        for key in ("imputed_values", "unseen_values", "skipped_rows"):
            if summary[key]:
                self.notes.setdefault(key, summary[key])
        return open_store(url)

    def check_options_used(self) -> None:
        options = self._options.without(*NAMING) if self._named_arrays else self._options
        unused = [*flags_given(options).values(), *["--scratch"] * bool(self._scratch)]
        if unused and not self._imported:
            raise DpolyError(f"{unused[0]} is for reading files, and the data is a store. Leave it out.")

    def __exit__(self, kind: Any, error: Any, trace: Any) -> Any:
        if self._imported and not self._scratch and "see the store" in str(error):
            error.add_note(
                "The files were imported to a temporary folder. Give --scratch a folder that workers share."
            )
        return super().__exit__(kind, error, trace)
