"""What is settled before any feature is read: the task, the loss, and how each block is built."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dpoly.blocks.block import FOLDS
from dpoly.blocks.device import missing_gpu
from dpoly.data.blocks import Coding, build_block
from dpoly.data.source import Piece, Source
from dpoly.data.survey import Survey, survey
from dpoly.encoding.alignment import alignment
from dpoly.engine.protocol import Backend, Loader
from dpoly.errors import DpolyError, check_number
from dpoly.geco.plan import DENSE_WIDTH, FLOAT64_CELLS, Residency, Shape, workspace
from dpoly.geco.settings import Settings
from dpoly.losses import LOSSES, default_loss, make_loss
from dpoly.losses.base import Loss
from dpoly.losses.coding import ClassCoding, TargetCoding


@dataclass(frozen=True)
class Prepared:
    """`settings` has its task and its loss. `validation` is the pieces of the user's validation set."""

    settings: Settings
    loss: Loss
    targets: TargetCoding
    coding: Coding
    survey: Survey
    source: Source
    pieces: list[Piece]
    validation: tuple[Source, list[Piece]] | None

    def loaders(self) -> list[Loader]:
        held_out = loaders(*self.validation, replace(self.coding, held_out=True)) if self.validation else []
        return loaders(self.source, self.pieces, self.coding) + held_out

    def workspace(self) -> int:
        return workspace(self.settings, self.targets.n_outputs, self.source.X.shape[1])

    def residency(self) -> Residency:
        return Residency(on_gpu=self.settings.device == "cuda")

    def shape(self) -> Shape:
        """As far as the targets tell it. Only the blocks know how groups fell into folds."""
        found, (_, width) = self.survey, self.source.X.shape
        groups = found.rows if found.groups is None else len(found.groups)
        largest_class = (
            max((found.labels or {}).values()) / found.weight if self.targets.classes is not None else 0
        )
        return Shape(
            found.rows,
            width,
            width if width <= DENSE_WIDTH else self.source.X.cells,
            self.targets.n_outputs,
            self.coding.dtype.itemsize,
            min(groups, FOLDS) if groups > 1 else 0,
            self.validation[0].rows if self.validation else 0,
            float(np.clip(2 * (1 - largest_class), 1 / found.rows, 1)),
            self.loss.flat_at_good_rows,
        )


def prepare(
    backend: Backend,
    source: Source,
    settings: Settings,
    validation: Source | None = None,
    fold_by_content: bool = False,
) -> Prepared:
    """Survey the targets, and choose the task, the loss and the coding by them."""
    if settings.device == "cuda":
        backend.require(missing_gpu)
        source = replace(source, for_gpu=True)
    pieces = source.pieces(backend)
    found = survey(backend, pieces)
    task = settings.task or _task(settings, found)
    settings = replace(settings, task=task, loss=settings.loss or default_loss(task))
    loss = make_loss(task, str(settings.loss), settings.parameters())
    targets = loss.coding(found, standardize=settings.whiten)
    if settings.class_weight is not None:
        if targets.classes is None:
            raise DpolyError("Class weights are for classification. Leave them out to regress.")
        targets = ClassCoding(
            targets.classes, _class_weights(settings.class_weight, targets.classes.tolist(), found)
        )
    coding = Coding(
        _dtype(settings, source),
        settings.seed,
        targets,
        weight_scale=found.weight / found.rows,
        group_folds=found.group_folds(settings.seed),
        fold_by_content=fold_by_content,
        device=settings.device,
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
    return Prepared(settings, loss, targets, coding, found, source, pieces, held_out)


def _task(settings: Settings, found: Survey) -> str:
    tasks = [task for task, losses in LOSSES.items() if settings.loss in losses]
    return tasks[0] if len(tasks) == 1 else "classify" if settings.class_weight else found.guess_task()


def _dtype(settings: Settings, source: Source) -> np.dtype[Any]:
    width = source.X.shape[1]
    small = (
        source.rows * (width if width <= DENSE_WIDTH else source.X.cells) <= FLOAT64_CELLS and width <= 2**14
    )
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


def loaders(source: Source, pieces: Sequence[Piece], coding: Coding) -> list[Loader]:
    """A loader for each piece, with its projected size."""
    itemsize, index = coding.dtype.itemsize, 4 * source.sparse
    # Beside the features, a row has targets, a weight and keys, and as much again in views and memos.
    row = source.X.cells * (itemsize + index) + 3 * (itemsize * (coding.n_outputs + 1) + 8)
    read = source.X.cells * (source.X.dtype.itemsize + index)
    return [
        Loader(
            partial(build_block, coding, piece.start, source.schema.names),
            (piece.X, piece.y, piece.weight, piece.group),
            nbytes=round(piece.rows * row),
            peak=round(piece.rows * (row + read) + 2 * source.X.chunk_rows * read),
        )
        for piece in pieces
    ]
