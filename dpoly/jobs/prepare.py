"""What is settled before any feature is read: the task, the loss, and how each block is built."""

import numbers
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dpoly.blocks.block import FOLDS
from dpoly.blocks.device import missing_gpu
from dpoly.data.blocks import Coding
from dpoly.data.knots import feature_means, place_knots
from dpoly.data.loaders import loader_of
from dpoly.data.pieces import Pieces
from dpoly.data.rounded import RoundedInZarr
from dpoly.data.source import Source
from dpoly.data.survey import Survey, check_numbers, check_range, survey
from dpoly.encoding.alignment import alignment
from dpoly.engine.protocol import Backend, Loader
from dpoly.errors import DpolyError, check_number
from dpoly.geco.plan import (
    DENSE_WIDTH,
    DRIVER_BYTES,
    FIRST_SAMPLE_ROWS,
    FLOAT64_CELLS,
    Residency,
    Shape,
    gains_by_bytes,
    has_counts,
    is_wide_and_sparse,
    knot_count,
    workspace,
)
from dpoly.geco.settings import Settings
from dpoly.geco.solvers import SOLVERS
from dpoly.losses import LOSSES, default_loss, make_loss
from dpoly.losses.base import Loss
from dpoly.losses.coding import ClassCoding, TargetCoding
from dpoly.models.curves import Curves
from dpoly.models.model import Model
from dpoly.models.schema import Schema

MAX_CURVE_COLUMNS = 4096


@dataclass(frozen=True)
class Prepared:
    """`settings` has its task and its loss. `validation` is the pieces of the user's validation set."""

    settings: Settings
    loss: Loss
    targets: TargetCoding
    coding: Coding
    survey: Survey
    source: Source
    pieces: Pieces
    validation: tuple[Source, Pieces] | None
    non_zeros: float | None = None  # With curves, this is the mean count for a row.

    @property
    def width(self) -> int:
        """The features of a block."""
        return self.source.X.shape[1] if self.coding.curves is None else self.coding.curves.width

    def loaders(self) -> list[Loader]:
        held = replace(self.coding, held_out=True)
        parts = [
            (self.source, self.pieces, self.coding),
            *([(*self.validation, held)] if self.validation else []),
        ]
        # A solver that does not move its neurons remembers their values for each row.
        memo = self.targets.n_outputs + (
            1 if SOLVERS[self.settings.solver].revises else self.settings.n_neurons + 1
        )
        return [loader_of(*part, memo, self.non_zeros) for part in parts]

    @property
    def weight_bytes(self) -> int:
        """The size of one weight on the driver, and of one sum over rows."""
        return self.coding.dtype.itemsize if self.coding.compact else 8

    def unrounded(self) -> "Prepared":
        return replace(self, coding=replace(self.coding, rounded=False))

    def workspace(self) -> int:
        return workspace(self.settings, self.targets.n_outputs, self.width, self.weight_bytes)

    def residency(self) -> Residency:
        return Residency(on_gpu=self.settings.device == "cuda")

    def shape(self) -> Shape:
        """As far as the targets tell it. Only the blocks know how groups fell into folds."""
        found, width, curves = self.survey, self.width, self.coding.curves
        counts = _counts(self.source, self.settings)
        groups = found.rows if found.groups is None else len(found.groups)
        largest_class = (
            max((found.labels or {}).values()) / found.weight if self.targets.classes is not None else 0
        )
        return Shape(
            found.rows,
            width,
            (self.non_zeros or 1.0)
            if curves
            else width
            if width <= DENSE_WIDTH and not counts
            else self.source.X.cells,
            self.targets.n_outputs,
            self.coding.dtype.itemsize,
            min(groups, FOLDS) if groups > 1 else 0,
            self.validation[0].rows if self.validation else 0,
            float(np.clip(2 * (1 - largest_class), 1 / found.rows, 1)),
            self.loss.flat_at_good_rows,
            len(curves.inputs) if curves else 0,
            counts,
            self.coding.rounded,
        )


def prepare(
    backend: Backend,
    source: Source,
    settings: Settings,
    validation: Source | None = None,
    warm: Model | None = None,
) -> Prepared:
    """Survey the targets, and choose the task, the loss and the coding by them. A warm start keeps its knots."""
    if settings.device == "cuda":
        backend.require(missing_gpu)
        source = replace(source, for_gpu=True)
    pieces = source.pieces(backend)
    found = survey(backend, pieces)
    if source.schema.has_exposure and settings.loss is None and settings.task in (None, "regress"):
        settings = replace(settings, loss="poisson")
    if source.schema.has_exposure and settings.task not in (None, "regress"):
        raise DpolyError("An exposure makes the target a rate, which is no class. Use --weight, or regress.")
    task = settings.task or (
        "regress" if source.schema.has_exposure else _task(settings, found, source.schema)
    )
    settings = replace(settings, task=task, loss=settings.loss or default_loss(task))
    loss = make_loss(task, str(settings.loss), settings.parameters())
    if task != "classify" and found.mean is None:
        pieces.only("y").check(backend, partial(check_numbers, source.schema.targets))
    _check_targets(backend, loss, source.schema, pieces)
    targets = loss.coding(found, standardize=settings.whiten)
    if settings.class_weight is not None:
        if targets.classes is None:
            raise DpolyError(
                "Class weights are for classification with one label a row. Leave them out here."
            )
        targets = ClassCoding(
            targets.classes, _class_weights(settings.class_weight, targets.classes.tolist(), found)
        )
    curves, non_zeros = (
        _curves(backend, source, pieces, found.rows, warm, _counts(source, settings))
        if settings.curves
        else (None, None)
    )
    if settings.impute:
        source = replace(source, schema=_with_fills(backend, source.schema, pieces))
    size = (non_zeros or 1.0, curves.width) if curves else (source.X.cells, source.X.shape[1])
    coding = Coding(
        _dtype(settings, source),
        settings.seed,
        targets,
        weight_scale=found.weight / found.rows,
        group_folds=found.group_folds(settings.seed),
        device=settings.device,
        curves=curves,
        fills=source.schema.fills if settings.impute else None,
        compact=settings.device == "cpu" and is_wide_and_sparse(*size),
        rounded=_takes_bytes(settings, source),
    )
    held_out = None
    if validation is not None:
        if alignment(source.schema, validation.schema) is not None:
            raise DpolyError(
                "The validation store has other columns, or another order, than the training store. "
                "Import it with --like."
            )
        held_out = validation, validation.pieces(backend)
        survey(backend, held_out[1])
        _check_targets(backend, loss, source.schema, held_out[1])
    return Prepared(settings, loss, targets, coding, found, source, pieces, held_out, non_zeros)


def _counts(source: Source, settings: Settings) -> bool:
    many_values = source.schema.many_values if source.sparse else 0
    return settings.whiten and has_counts(source.X.cells, source.X.shape[1], many_values, settings.curves)


def _check_targets(backend: Backend, loss: Loss, schema: Schema, pieces: Pieces) -> None:
    if loss.check_targets(np.zeros(0)) is not None:
        pieces.only("y", "weight").check(backend, partial(check_range, loss, schema.targets))


def _curves(
    backend: Backend, source: Source, pieces: Pieces, rows: int, warm: Model | None, counts: bool
) -> tuple[Curves, float]:
    """The curves, and the non-zeros that a row expands to."""
    count = source.schema.input_count
    if count > MAX_CURVE_COLUMNS:
        raise DpolyError(
            f"Curves are for tables of up to {MAX_CURVE_COLUMNS:,} columns, and this has {count:,}. Fit without them."
        )
    inputs = len(source.schema.inputs())
    if warm and warm.curves and warm.schema.inputs() == source.schema.inputs():
        return warm.curves, 2 * inputs
    sample = max(DRIVER_BYTES / 16 / max(inputs, 32), FIRST_SAMPLE_ROWS)
    fraction, knots = min(sample / rows, 1.0), knot_count(rows, inputs)
    return place_knots(backend, pieces, source.schema.outline(), fraction, knots, counts)


def _with_fills(backend: Backend, schema: Schema, pieces: Pieces) -> Schema:
    """Fills that an import has set stay, since the rows hold them already."""
    if not np.isnan(schema.fills).any():
        return schema
    return schema.filled(
        np.where(np.isnan(schema.fills), feature_means(backend, pieces, schema.outline()), schema.fills)
    )


def _task(settings: Settings, found: Survey, schema: Schema) -> str:
    """Several labels are never guessed, unless only they can explain a loss for classes on several targets."""
    several = found.mean is not None and len(found.mean) > 1
    tasks = [
        task for task in ("multilabel" if several else "classify", "regress") if settings.loss in LOSSES[task]
    ]
    has_classes = settings.class_weight or schema.reading.get("categorical_target")
    return tasks[0] if len(tasks) == 1 else "classify" if has_classes else found.guess_task()


def _takes_bytes(settings: Settings, source: Source) -> bool:
    """Under "auto" this is a first choice, which the fit gives up if the rounding proves harmful."""
    if settings.dtype == "int8" and source.sparse:
        raise DpolyError(
            "int8 is for dense features, and these are sparse, which is smaller. Leave dtype out."
        )
    if settings.dtype != "auto":
        return settings.dtype == "int8"
    exact = (
        settings.certify is True
        or settings.tol != "auto"
        or settings.solver != "refined"
        or not settings.whiten
    )
    if exact or source.sparse or settings.curves or settings.device != "cpu":
        return False
    return isinstance(source.X, RoundedInZarr) or gains_by_bytes(*source.X.shape)


def _dtype(settings: Settings, source: Source) -> np.dtype[Any]:
    """That of the arithmetic."""
    width = source.X.shape[1]
    small = (
        source.rows * (width if width <= DENSE_WIDTH else source.X.cells) <= FLOAT64_CELLS and width <= 2**14
    )
    # Levels and counts lose nothing that matters in float32.
    if settings.curves or _counts(source, settings):
        small = source.rows <= FIRST_SAMPLE_ROWS
    if _takes_bytes(settings, source):
        return np.dtype(np.float32)
    return np.dtype(settings.dtype if settings.dtype != "auto" else np.float64 if small else np.float32)


def _class_weights(class_weight: Any, classes: list[Any], survey: Survey) -> Any:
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
