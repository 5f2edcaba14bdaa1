"""The decisions that a fit makes before it loads its rows.

`prepare` chooses the task, the loss, the coding of the targets and the encoding of the features. It returns
them as a `Prepared`.
"""

import numbers
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dpoly.blocks.device import missing_gpu
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError, check_number
from dpoly.geco.plan import VALIDATION_ROWS
from dpoly.geco.settings import Settings
from dpoly.jobs.prepared import Prepared
from dpoly.losses import LOSSES, default_loss, make_loss
from dpoly.losses.base import Loss
from dpoly.losses.coding import AmountCoding, ClassCoding
from dpoly.models.encoding import Encoding
from dpoly.models.schema import Schema
from dpoly.prepass.amounts import (
    has_floor,
    less_offsets,
    target_bounds,
    warn_of_gross_targets,
    without_outliers,
)
from dpoly.prepass.constraints import with_constraints
from dpoly.prepass.encoding import Earlier, encode
from dpoly.prepass.latest import latest_rows
from dpoly.prepass.offsets import check_loss_is_given, warn_of_an_exposure, with_offset
from dpoly.prepass.sample import Sample
from dpoly.prepass.survey import Survey, check_numbers, check_range, survey
from dpoly.prepass.task import guessed_task
from dpoly.sources.joined import converted
from dpoly.sources.pieces import Pieces
from dpoly.sources.source import Source
from dpoly.sources.timeline import time_column
from dpoly.store.rounded import RoundedInZarr

NO_SHARES = (
    "shares is for stochastic descent, and this fit has none, since it has no product layers and takes exact passes. "
    "Leave shares out."
)


def prepare(
    backend: Backend,
    source: Source,
    settings: Settings,
    validation: Source | None = None,
    saved: Encoding | None = None,
    has_gaps: bool = False,
    earlier: Earlier | None = None,
) -> Prepared:
    """Make the decisions of a fit that come before loading, and refuse data or settings that cannot work.

    A pass over the targets settles the task and the loss. `encode` then chooses the encoding of the features.

    `saved` is the encoding from a checkpoint that is being resumed. `has_gaps` says that an attempt to load
    the features found signs of missing values. `earlier` describes the model of a warm start.
    """
    if settings.device == "cuda":
        backend.require(missing_gpu)
        source = replace(source, for_gpu=True)
    settings = _with_time(settings, source.schema, validation is not None)
    real_rows = earlier.real_rows if earlier else None
    has_weights = earlier.has_weights if earlier else source.weight is not None
    if settings.offset is not None:
        source, settings = with_offset(source, settings)
        if earlier and earlier.model.schema.offset_place is None:
            raise DpolyError("The earlier model has no offset, so a warm start can have none. Fit afresh.")
    settings = with_constraints(settings, source.schema)
    pieces = source.pieces(backend)
    found = survey(backend, pieces)
    settings = _with_task(
        replace(settings, task=earlier.model.task) if earlier else settings, found, source.schema
    )
    loss = make_loss(str(settings.task), str(settings.loss), settings.parameters())
    if settings.task != "classify" and found.mean is None:
        pieces.only("y").check(backend, partial(check_numbers, source.schema.targets))
    _check_targets(backend, loss, source.schema, pieces)
    targets, bounds = loss.coding(found, standardize=settings.whiten), None
    # A regression's link function is the identity if its inverse leaves a negative test value unchanged.
    has_identity_link = isinstance(targets, AmountCoding) and loss.inverse_link(np.array([-2.0])) == -2
    has_offsets = bool(has_identity_link) and settings.offset is not None

    def unexplained(source: Source, found: Survey) -> Survey:
        """Return the survey of the targets minus any offsets, which is the part that the model must predict."""
        return survey(backend, less_offsets(source).pieces(backend)) if has_offsets else found

    residual = unexplained(source, found)
    # Rows whose targets are extreme outliers get the weight 0, and the targets are then surveyed again.
    if (
        has_identity_link
        and not loss.quantiles
        and (bounds := target_bounds(residual, loss.resists_outliers)) is not None
    ):
        if not loss.resists_outliers:
            warn_of_gross_targets(residual, bounds)
        source = without_outliers(source, bounds)
        pieces = source.pieces(backend)
        found = survey(backend, pieces)
        residual = unexplained(source, found)
    rows = found.rows
    encoded = encode(backend, source, pieces, rows, settings, saved, has_gaps, earlier)
    if loss.has_log_link and encoded.sample is not None:
        warn_of_an_exposure(encoded.source.schema, encoded.sample)
    latest = None
    if settings.time is not None and encoded.sample is not None:
        # The new rows of a warm start may all have the same time. The split by time is therefore optional in
        # a warm start, which falls back on random validation rows.
        real, is_optional = real_rows or source.rows, earlier is not None
        latest = latest_rows(backend, encoded.source, encoded.sample, settings.time, real, is_optional)
    if (
        found.rows < VALIDATION_ROWS
        and settings.alpha == "auto"
        and not (validation or source.group or real_rows)
    ):
        # In a tiny table, identical rows are merged and the rows are ordered by their content. A row of
        # weight 3 then falls into the same validation fold, and gives the same model, as three copies of that
        # row.
        sample: Sample = encoded.sample.without_repeats()  # type: ignore[union-attr]
        encoded = replace(encoded, source=sample.source(encoded.source.schema), sample=sample)
        found = survey(backend, encoded.source.pieces(backend))
        residual = unexplained(encoded.source, found)
    targets = loss.coding(residual, standardize=settings.whiten)
    # Predictions are clipped at 0 for each target that appears never to be negative.
    if has_identity_link and has_floor(found).any():
        targets = replace(targets, floor=np.where(has_floor(found), 0, np.finfo(np.float32).min))  # type: ignore[arg-type]
    if settings.class_weight is not None:
        if targets.classes is None:
            raise DpolyError(
                "Class weights are for classification with one label a row. Leave them out here."
            )
        targets = ClassCoding(
            targets.classes, _class_weights(settings.class_weight, targets.classes.tolist(), found)
        )
    if validation is not None:
        validation = converted(validation, encoded.source.schema)
        survey(backend, held := validation.pieces(backend))
        _check_targets(backend, loss, source.schema, held)
        validation = validation if bounds is None else without_outliers(validation, bounds)
    prepared = Prepared(
        backend=backend,
        settings=settings,
        loss=loss,
        targets=targets,
        survey=found,
        rows=rows,
        encoded=encoded,
        validation=validation,
        given_pieces=pieces if encoded.source.X is source.X else None,
        stored_in_bytes=isinstance(source.X, RoundedInZarr),
        latest=latest,
        real_rows=real_rows,
        has_weights=has_weights,
        earlier=earlier,
    )
    if settings.shares != "auto" and prepared.shares(prepared.shape()) is None:
        raise DpolyError(NO_SHARES)
    return prepared


def _with_time(settings: Settings, schema: Schema, has_validation: bool) -> Settings:
    """Return the settings with `time` set to the time column's name as the schema spells it.

    Without a `time` setting or a validation set, the time column is the one named when the data was imported,
    if any.
    """
    if settings.time is not None and has_validation:
        raise DpolyError(
            "The time column chooses the validation rows, and those are given too. Leave one of them out."
        )
    time = schema.reading.get("time") if settings.time is None and not has_validation else settings.time
    return (
        settings
        if time is None
        else replace(settings, time=schema.all_columns[time_column(schema, time)].name)
    )


def _with_task(settings: Settings, found: Survey, schema: Schema) -> Settings:
    """Return the settings with the task and the loss filled in, inferred from the targets where the user gave none.

    The task "multilabel" is inferred only when the user chose a classification loss for several target
    columns.
    """
    settings = settings if settings.quantile is None else replace(settings, loss="quantile")
    if schema.has_exposure:
        if settings.task not in (None, "regress"):
            raise DpolyError(
                "An exposure makes the target a rate, which is no class. Use --weight, or regress."
            )
        return replace(settings, task="regress", loss=settings.loss or "poisson")
    several = found.mean is not None and len(found.mean) > 1
    tasks = [
        task for task in ("multilabel" if several else "classify", "regress") if settings.loss in LOSSES[task]
    ]
    task = settings.task or (tasks[0] if len(tasks) == 1 else "classify" if settings.class_weight else None)
    task = task or guessed_task(found, schema, refuse_doubt=True)
    if task == "regress" and settings.loss is None and settings.offset is not None:
        check_loss_is_given(found)
    return replace(settings, task=task, loss=settings.loss or default_loss(task))


def _check_targets(backend: Backend, loss: Loss, schema: Schema, pieces: Pieces) -> None:
    """Refuse targets outside the range that the loss accepts. No rows are read if the loss accepts any value."""
    if loss.check_targets(np.zeros(0)) is not None:
        pieces.only("y", "weight").check(backend, partial(check_range, loss, schema.targets))


def _class_weights(class_weight: Any, classes: list[Any], survey: Survey) -> Any:
    """Return the weight of each class in the order of `classes`.

    `class_weight` is "balanced", which gives every class the same total weight, or a mapping from label to
    weight. A class that the mapping omits has the weight 1.
    """
    assert survey.labels is not None
    if isinstance(class_weight, str):
        return np.array([survey.weight / len(classes) / survey.labels[label] for label in classes])
    given = {str(label): weight for label, weight in class_weight.items()}
    weights = [class_weight.get(label, given.get(str(label))) for label in classes]
    if sum(weight is not None for weight in weights) < len(given) and None in weights:
        raise DpolyError(f"The class weights name {list(class_weight)}, and the classes are {classes}.")
    for weight in weights:
        check_number("A class weight", weight, numbers.Real, 0, 1e12, (None,))
    if all(weight == 0 for weight in weights):
        raise DpolyError("All class weights are zero. At least one must be positive.")
    return np.array([1.0 if weight is None else weight for weight in weights], dtype=float)
