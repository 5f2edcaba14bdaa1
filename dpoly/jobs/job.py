"""A fit's options beyond the solver's settings, and the coding of targets that they lead to."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from typing import Any

import numpy as np

from dpoly.data.blocks import FLOAT64_CELLS, Coding, build_block
from dpoly.data.source import Piece, Source
from dpoly.data.survey import Survey
from dpoly.engine.protocol import Loader
from dpoly.errors import DpolyError, check_number
from dpoly.geco.moments import DENSE_WIDTH
from dpoly.geco.settings import Settings
from dpoly.losses import LOSSES, Huber, Loss


@dataclass(frozen=True)
class Job:
    """`task` and `loss` are chosen from the data where they are None."""

    settings: Settings = field(default_factory=Settings)
    task: str | None = None
    loss: str | None = None
    huber_delta: float = Huber.delta
    class_weight: str | Mapping[Any, float] | None = None
    dtype: str = "auto"
    device: str = "cpu"

    def __post_init__(self) -> None:
        check_number("huber_delta", self.huber_delta, numbers.Real, 1e-9, 1e9)
        if self.huber_delta != Huber.delta and self.loss != "huber":
            raise DpolyError("huber_delta belongs to the Huber loss. Set loss to 'huber'.")
        if self.dtype not in ("auto", "float32", "float64"):
            raise DpolyError(f"dtype must be 'auto', 'float32' or 'float64', not {self.dtype!r}.")
        if self.device not in ("cpu", "cuda"):
            raise DpolyError(f"device must be 'cpu' or 'cuda', not {self.device!r}.")
        if not (self.class_weight in (None, "balanced") or isinstance(self.class_weight, Mapping)):
            raise DpolyError(
                f"class_weight must be 'balanced' or a weight by label, not {self.class_weight!r}."
            )

    @classmethod
    def of(cls, **options: Any) -> "Job":
        """From the solver's settings and the other options, side by side."""
        settings = {f.name: options.pop(f.name) for f in fields(Settings) if f.name in options}
        return cls(Settings(**settings), **options)

    def parameters(self) -> dict[str, Any]:
        """The inverse of `of`, for JSON: class weights become pairs."""
        options = asdict(self)
        if isinstance(self.class_weight, Mapping):
            options["class_weight"] = [list(pair) for pair in self.class_weight.items()]
        return {**options.pop("settings"), **options}

    def settled(self, survey: Survey) -> "Job":
        """The job with a task and a loss."""
        only_for = [task for task, losses in LOSSES.items() if self.loss in losses]
        task = self.task or (
            only_for[0] if len(only_for) == 1 else "classify" if self.class_weight else survey.guess_task()
        )
        if self.loss is not None and self.loss not in LOSSES[task]:
            raise DpolyError(f"To {task}, loss must be one of {', '.join(LOSSES[task])}, not {self.loss!r}.")
        if task == "regress" and self.class_weight is not None:
            raise DpolyError("Class weights are for classification. Leave them out to regress.")
        if task == "regress" and survey.mean is None:
            raise DpolyError("y holds text, so it cannot be regressed on. Classify instead.")
        return replace(self, task=task, loss=self.loss or next(iter(LOSSES[task])))

    def loss_function(self) -> Loss:
        return Huber(self.huber_delta) if self.loss == "huber" else LOSSES[str(self.task)][str(self.loss)]()

    def coding(self, source: Source, survey: Survey) -> Coding:
        width = source.X.shape[1]
        small = (
            source.rows * (width if width <= DENSE_WIDTH else source.X.cells) <= FLOAT64_CELLS
            and width <= 2**14
        )
        dtype = np.dtype(self.dtype if self.dtype != "auto" else np.float64 if small else np.float32)
        seed = self.settings.seed
        common = Coding(
            dtype,
            seed,
            weight_scale=survey.weight / survey.rows,
            group_folds=survey.group_folds(seed),
            device=self.device,
        )
        if self.task == "classify":
            classes = survey.classes()
            return replace(
                common, classes=classes, class_weight=self._class_weights(classes.tolist(), survey)
            )
        assert survey.mean is not None and survey.scatter is not None
        if not self.settings.whiten:
            return replace(common, y_mean=np.zeros_like(survey.mean), y_scale=np.ones_like(survey.mean))
        deviation = np.sqrt(survey.scatter / survey.weight)
        varies = deviation > 1e-14 * np.abs(survey.mean)
        return replace(common, y_mean=survey.mean, y_scale=np.where(varies, deviation, 1.0))

    def _class_weights(self, classes: list[Any], survey: Survey) -> Any:
        if self.class_weight is None or survey.labels is None:
            return None
        if isinstance(self.class_weight, str):
            return np.array([survey.weight / len(classes) / survey.labels[label] for label in classes])
        given = {str(label): weight for label, weight in self.class_weight.items()}
        weights = [self.class_weight.get(label, given.get(str(label))) for label in classes]
        if sum(weight is not None for weight in weights) < len(given) and None in weights:
            raise DpolyError(
                f"The class weights name {list(self.class_weight)}, and the classes are {classes}."
            )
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
