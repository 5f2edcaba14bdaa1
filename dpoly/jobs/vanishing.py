"""Fit VCA: generators of all rows, or of each class with a linear classifier on their absolute values."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dpoly.blocks.block import TRAINING
from dpoly.data.blocks import Coding
from dpoly.data.loaders import loader_of
from dpoly.data.source import Source
from dpoly.data.survey import survey
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.geco.moments import summarize
from dpoly.losses.coding import ClassCoding
from dpoly.models.model import Model
from dpoly.vca.classifier import Classifier
from dpoly.vca.degrees import fit_bases, fit_frame
from dpoly.vca.derived import KEPT_BYTES
from dpoly.vca.settings import TOL, Settings


def fit_vca(
    backend: Backend,
    source: Source,
    settings: Settings,
    task: str | None,
    status: Callable[[str, str], None] = lambda topic, detail: None,
) -> tuple[Model, dict[str, Any]]:
    """The model, and what the fit took. `task` is "classify", "transform", or None to go by y."""
    start, width = time.perf_counter(), source.X.shape[1]
    settings.check_size(width, [source.rows])
    source = replace(source, y=None) if task == "transform" else source
    pieces = source.pieces(backend)
    found = survey(backend, pieces)
    task = task or ("classify" if source.y is not None and found.guess_task() == "classify" else "transform")
    if task == "transform" and settings.alpha != "auto":
        raise DpolyError("alpha is the penalty of a classifier. Leave it out.")
    if settings.standardize is None:
        settings = replace(settings, standardize=task == "classify")
    classes = found.classes() if task == "classify" else None
    n_sets = 1 if classes is None else len(classes)
    settings.check_size(width, [-(-found.rows // n_sets)] * n_sets)
    coding = Coding(
        np.dtype(float),
        settings.seed,
        None if classes is None else ClassCoding(classes),
        weight_scale=found.weight / found.rows,
        group_folds=found.group_folds(settings.seed),
    )
    pieces = pieces.only("X", "weight", "group") if classes is None else pieces

    loader = loader_of(source, pieces, coding, memo=0)
    loader = replace(loader, cache=loader.cache + 2 * KEPT_BYTES * (classes is not None) / len(pieces))
    with backend.hold([loader], settings.workspace(width, n_sets)) as engine:
        frame = fit_frame(engine, settings)
        if classes is None:
            status("finding generators", "")
            tol = TOL if settings.tol == "auto" else float(settings.tol)
            function, result = fit_bases(engine, frame, 1, settings, tol, TRAINING), dict[str, Any](tol=tol)
        else:
            function, result = Classifier(engine, summarize(engine), frame, len(classes), settings).fit(
                status
            )
    result = {"rows": found.rows, "generators": function.n_generators, **result}
    loss = None if classes is None else "logistic"
    model = Model(
        function, source.schema, task, loss, classes, classes is not None, settings.parameters(), result
    )
    return model, {"rounds": engine.rounds, "fit_seconds": time.perf_counter() - start}
