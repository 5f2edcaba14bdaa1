"""Opening a command's data: a store as it is, and files by importing them to a temporary one."""

import itertools
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from dpoly.columns.base import FIT_HINTS
from dpoly.engine.connect import Where, connect
from dpoly.engine.local import LocalBackend
from dpoly.errors import DpolyError, Misjudged
from dpoly.files import absolute, without_secrets
from dpoly.ingest.labels import BOOLEANS
from dpoly.ingest.segments import SMALLEST_BYTES, all_can, cannot_read
from dpoly.ingest.tables import read_tables
from dpoly.ingest.write import Target, write_stream
from dpoly.jobs.log import announced
from dpoly.models.model import Model, load_model
from dpoly.models.schema import Schema
from dpoly.monitor.run import Run
from dpoly.readers.formats import SETTLED_BY_LIKE, check_options, flags_given, locate, read_files
from dpoly.readers.stream import Options, Request
from dpoly.readers.table import Tables
from dpoly.readers.zarr_groups import NAMING, as_matrix
from dpoly.sources.joined import joined
from dpoly.sources.source import Source
from dpoly.store.drafts import scratch_store
from dpoly.store.opening import Store, is_store, is_unfinished, open_store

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
        run.data_options = request.options.given()
        with announced(request.cluster or LocalBackend(), run):
            run.result = _write_with_restarts(name, request, target, status, run)
    return run.result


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
            found = read_files(name, request)
            stream = read_tables(request, found) if isinstance(found, Tables) else found
            counts = [section.rows for section in stream.sections]
            total = 0 if None in counts else sum(filter(None, counts))
            return write_stream(stream, request, target, partial(progress, total, (time.monotonic(), 0.0)))
        except Misjudged as error:
            if error.subject in request.doubts:
                raise
            request = replace(request, doubts=request.doubts | {error.subject})


def open_like(location: str) -> Model | Schema:
    return open_store(location).source(need_y=False).schema if is_store(location) else load_model(location)


def schema_of(like: Model | Schema | None) -> Schema | None:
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
        self._imported = False
        self._used: tuple[str, ...] = ()  # These options have been applied to stores.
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
        return stored or self._import(
            [location], Request([], options, schema_of(like), labelled, like is not None)
        )

    def open_for_fit(
        self, locations: Sequence[str], like: Model | Schema | None, extends: bool = False
    ) -> Source:
        """Stores and files as one data set. Files that follow a store are read as that was.

        If the data `extends` what it is `like`, it keeps its own categories and any further columns.
        """
        sources: list[Source] = []
        found = [(location, self._in_place(location, like, labelled=True)) for location in locations]
        for are_files, run in itertools.groupby(found, lambda pair: pair[1] is None):
            if not are_files:
                sources += [store.source() for _, store in run if store]
                continue
            known = like or (joined(sources).schema if sources else None)
            options = self._options.without(*FIT_HINTS) if known and not like else self._options
            files = [location for location, _ in run]
            sources.append(
                self._import(files, Request([], options, schema_of(known), extends=extends)).source()
            )
        if extends:
            return joined(sources)
        if like is not None:
            return joined(sources, like.schema if isinstance(like, Model) else like)
        return self._with_choices(joined(sources))

    def open_for_validation(self, location: str, like: Schema, sheets: Sequence[str]) -> Source:
        """It has `sheets` of its own, since those of training may be in the same workbook."""
        if sheets and is_store(location):
            raise DpolyError(
                f"--validation-sheet is for a workbook, and {location} is a store. Leave it out."
            )
        if self._options.sheet and not self._imported:
            raise DpolyError(
                "--sheet is for the training data. For the validation data, give --validation-sheet."
            )
        self._options = replace(self._options, sheet=tuple(sheets))
        try:
            return self.open_for_fit([location], like)
        except DpolyError as error:
            if "--sheet" in str(error):
                error.args = (str(error).replace("--sheet", "--validation-sheet"),)
            raise

    def _with_choices(self, source: Source) -> Source:
        """The source with the options that a fit applies, which therefore hold for stores too."""
        if not any(column.is_coded for column in source.schema.columns or ()):
            return source
        self._used += FIT_HINTS
        choices = {name: value for name in FIT_HINTS if (value := getattr(self._options, name))}
        return replace(source, schema=replace(source.schema, reading=source.schema.reading | choices))

    def _in_place(self, location: str, like: Model | Schema | None, labelled: bool) -> Store | None:
        """The store at a location, or None for what must be imported."""
        if not (is_store(location) or is_unfinished(location)):
            return None
        if (store := open_store(location)).format is not None:
            return store
        matrix = as_matrix(store, self._options, schema_of(like), labelled)
        if (
            matrix is None
            and store.node("X") is not None
            and not (self._options.features or self._options.target or like)
        ):
            return store  # The options are then for other files.
        self._used += tuple(NAMING) if matrix and matrix.names else ()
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
        if request.for_model and summary["unseen_values"]:
            warnings.warn(
                f"{summary['unseen_values']['indices']:,} entries have an index that training never saw.",
                stacklevel=1,
            )
        for key in ("unseen_values", "skipped_rows"):
            if summary[key]:
                self.notes.setdefault(key, summary[key])
        return open_store(url)

    def check_options_used(self) -> None:
        options = self._options.without(*self._used)
        unused = [*flags_given(options).values(), *["--scratch"] * bool(self._scratch)]
        if unused and not self._imported:
            raise DpolyError(f"{unused[0]} is for reading files, and the data is a store. Leave it out.")

    def __exit__(self, kind: Any, error: Any, trace: Any) -> Any:
        if self._imported and not self._scratch and "see the store" in str(error):
            error.add_note(
                "The files were imported to a temporary folder. Give --scratch a folder that workers share."
            )
        return super().__exit__(kind, error, trace)
