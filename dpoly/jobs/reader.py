"""Open a command's input data. A zarr store is read in place, and other files are imported to a temporary store.

An argument called `like` is a model or a schema whose columns the data must be read to match.
"""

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
from dpoly.ingest.segments import SMALLEST_BYTES, all_workers_pass, cannot_read
from dpoly.ingest.tables import read_tables
from dpoly.ingest.write import Destination, write_stream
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
    sources: Sequence[str], request: Request, target: Destination, status: Status, where: Where | None = None
) -> dict[str, Any]:
    """Import files into the store `target`, and return a summary of the import.

    The import runs on a cluster if `where` names a running one, the files are large enough to gain from it,
    and its workers can read them. Otherwise it runs in this process.
    """
    status("reading the files", "")
    name, files = locate(sources, request.options)
    request = replace(request, files=files)
    check_options(name, request)
    is_large = any(file.is_folder for file in files) or sum(file.size or 0 for file in files) > SMALLEST_BYTES
    with ExitStack() as stack:
        if where is not None and where.remote and is_large:
            status("connecting to the cluster", "")
            cluster = stack.enter_context(connect(where, lambda news: status(news, "")))
            request = replace(
                request, cluster=cluster if all_workers_pass(cluster, cannot_read, files[0]) else None
            )
        data, store = without_secrets(sources[0]), without_secrets(absolute(target.store))
        run = Run("import", data.rstrip("/").rpartition("/")[2], data, store, activity="importing")
        run.data_options = request.options.given()
        with announced(request.cluster or LocalBackend(), run):
            run.result = _write_with_restarts(name, request, target, status, run)
    return run.result


def _write_with_restarts(
    name: str, request: Request, target: Destination, status: Status, run: Run
) -> dict[str, Any]:
    """Run the import, and restart it whenever later rows disprove a guess that was made from the first rows."""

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
            if error.subject in request.wrong_guesses:
                raise
            request = replace(request, wrong_guesses=request.wrong_guesses | {error.subject})


def open_like(location: str) -> Model | Schema:
    """Return the schema of the store at `location`, or else the model that is saved there."""
    return open_store(location).source(need_y=False).schema if is_store(location) else load_model(location)


def schema_of(like: Model | Schema | None) -> Schema | None:
    """Return the schema with which to read data that must match `like`.

    For a model, the schema's label values are taken from the model's classes. Labels are then read correctly
    even if the model was trained on arrays rather than files.
    """
    if not isinstance(like, Model):
        return like
    kind = "f" if like.classes is None else like.classes.dtype.kind
    labels = BOOLEANS if kind == "b" else tuple(like.classes.tolist()) if kind == "U" else None  # type: ignore[union-attr]
    return replace(like.schema, reading={**like.schema.reading, "labels": labels})


class Reader(ExitStack):
    """A context manager that opens a command's data, and deletes its temporary stores when it is closed.

    `notes` collects counts of unseen values and skipped rows, which the command adds to its result.
    """

    def __init__(
        self, options: Options, scratch: str | None, status: Status, where: Where | None = None
    ) -> None:
        super().__init__()
        self._options, self._scratch, self._status, self._where = options, scratch, status, where
        self._imported = False
        # The names of the reading options that were applied to a store, which `check_options_used` accepts.
        self._used: tuple[str, ...] = ()
        self.notes: dict[str, Any] = {}

    def open(
        self,
        location: str,
        like: Model | Schema | None = None,
        labelled: bool = True,
        id_column: str | None = None,
    ) -> Store:
        """Return the store at `location`, or a temporary store into which the files there have been imported."""
        options = replace(self._options, id=id_column or self._options.id)
        stored = self._in_place(location, like, labelled)
        return stored or self._import(
            [location], Request([], options, schema_of(like), labelled, like is not None)
        )

    def open_for_fit(
        self, locations: Sequence[str], like: Model | Schema | None, extends: bool = False
    ) -> Source:
        """Open stores and files as one training data set. Files listed after a store are read with that store's schema.

        With `extends`, as in a warm start, the data keeps any categories and columns that `like` does not
        have.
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
        return self._with_fit_hints(joined(sources))

    def open_for_validation(self, location: str, like: Schema, sheets: Sequence[str]) -> Source:
        """Open a validation set with the training data's schema `like`.

        `sheets` replaces the training data's choice of worksheets, because both sets may be in the same
        workbook.
        """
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

    def _with_fit_hints(self, source: Source) -> Source:
        """Return the source with the user's options for categorical columns (`FIT_HINTS`) added to its schema.

        Those options take effect during the fit rather than the import, so they also apply to an existing
        store.
        """
        if not any(column.is_coded for column in source.schema.columns or ()):
            return source
        self._used += FIT_HINTS
        choices = {name: value for name in FIT_HINTS if (value := getattr(self._options, name))}
        return replace(source, schema=replace(source.schema, reading=source.schema.reading | choices))

    def _in_place(self, location: str, like: Model | Schema | None, labelled: bool) -> Store | None:
        """Return the store at `location` if it can be read in place, or None if the data there must be imported."""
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
            # This store has an array X and is read as it is. Any reading options are meant for the command's
            # other input files.
            return store
        self._used += tuple(NAMING) if matrix and matrix.names else ()
        return matrix

    def _import(self, sources: Sequence[str], request: Request) -> Store:
        """Import files into a temporary store, which lasts until this reader is closed."""
        folder = self._scratch or self.enter_context(tempfile.TemporaryDirectory(prefix="dpoly-"))
        url = self.enter_context(scratch_store(f"{folder}/imported.zarr"))
        # A later import follows the schema of the first, so the options that decided that schema are dropped.
        if self._imported:
            settled = (*SETTLED_BY_LIKE, *["features"] * bool(request.like and request.like.is_named))
            request = replace(request, options=request.options.without(*settled))
        target = Destination(url, dtype=None if request.labelled else "float64")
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
        """Refuse options for reading files if every input was a store, since they would be silently ignored."""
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
