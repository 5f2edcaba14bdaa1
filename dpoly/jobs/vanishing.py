"""Fit Vanishing Component Analysis (VCA), which finds polynomials (generators) that are nearly zero on the data.

A transform finds the generators of all rows. A classifier finds those of each class, and fits a linear model
to their absolute values.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dpoly.blocks.block import TRAINING
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.geco.moments import summarize
from dpoly.losses.coding import ClassCoding
from dpoly.models.encoding import Encoding
from dpoly.models.model import Model
from dpoly.prepass.columns import fitted_columns
from dpoly.prepass.survey import survey
from dpoly.prepass.task import guessed_task
from dpoly.sources.blocks import Coding
from dpoly.sources.loaders import loader_of
from dpoly.sources.source import Source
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
    """Fit a VCA model, and return it with the number of rounds and seconds that the fit took.

    `task` is "classify", "transform", or None to classify if the targets look like class labels.
    """
    start = time.perf_counter()
    settings.check_size(source.schema.n_numbers or 1, [source.rows])
    source = replace(source, y=None) if task == "transform" else source
    pieces = source.pieces(backend)
    found = survey(backend, pieces)
    task = task or (
        "classify"
        if source.y is not None and guessed_task(found, source.schema) == "classify"
        else "transform"
    )
    if task == "transform" and settings.alpha != "auto":
        raise DpolyError("alpha is the penalty of a classifier. Leave it out.")
    if settings.standardize is None:
        settings = replace(settings, standardize=task == "classify")
    classes = found.classes() if task == "classify" else None
    source, sample = fitted_columns(
        backend, source, pieces, found.rows, seek_sentinels=False, seek_codes=False
    )
    encoding, width = Encoding(source.schema, None, sample.means), source.schema.n_features
    n_sets = 1 if classes is None else len(classes)
    settings.check_size(width, [-(-found.rows // n_sets)] * n_sets)
    coding = Coding(
        encoding,
        np.dtype(float),
        settings.seed,
        None if classes is None else ClassCoding(classes),
        weight_scale=found.weight / found.rows,
        group_folds=found.group_folds(settings.seed),
    )
    source = replace(source, y=None) if classes is None else source
    loader = loader_of(
        backend, source, coding, memo=0, cells=source.X.cells if source.schema.is_plain else width
    )
    loader = replace(loader, cache=loader.cache + 2 * KEPT_BYTES * (classes is not None) / len(loader.items))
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
    model = Model(function, encoding, task, loss, classes, classes is not None, settings.parameters(), result)
    return model, {"rounds": engine.rounds, "fit_seconds": time.perf_counter() - start}
