"""The decisions that a fit makes before it loads its rows.

`prepare` chooses the task, the loss, the coding of the targets and the encoding of the features. Its result,
`Prepared`, derives from those how each block of rows is built and how much memory a worker needs.
"""

import math
import numbers
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from dpoly.blocks.block import FOLDS
from dpoly.blocks.device import missing_gpu
from dpoly.engine.local import LocalBackend
from dpoly.engine.protocol import Backend, Loader
from dpoly.errors import DpolyError, check_number
from dpoly.geco.plan import (
    COMPILER_BYTES,
    DEALT_COPIES,
    DENSE_WIDTH,
    FIRST_SAMPLE_ROWS,
    FLOAT64_CELLS,
    HAT_LEVELS,
    RIVAL_FEATURE_ROWS,
    RIVAL_ROWS,
    VALIDATION_ROWS,
    Residency,
    Shape,
    gains_by_bytes,
    is_wide_and_sparse,
    share_count,
    workspace,
)
from dpoly.geco.planner import plan
from dpoly.geco.settings import SOLVERS, Settings
from dpoly.layers import plan as layer_plans
from dpoly.losses import LOSSES, default_loss, make_loss
from dpoly.losses.base import Loss
from dpoly.losses.coding import AmountCoding, ClassCoding, TargetCoding
from dpoly.losses.offset import WithOffset
from dpoly.models.encoding import Encoding
from dpoly.models.schema import Schema
from dpoly.prepass.amounts import (
    has_floor,
    heavy_tailed_targets,
    less_offsets,
    target_bounds,
    warn_of_gross_targets,
    without_outliers,
)
from dpoly.prepass.columns import sample_of
from dpoly.prepass.constraints import with_constraints
from dpoly.prepass.encoding import Earlier, Encoded, encode
from dpoly.prepass.latest import latest_rows
from dpoly.prepass.offsets import check_loss_is_given, warn_of_an_exposure, with_offset
from dpoly.prepass.sample import Sample
from dpoly.prepass.survey import Survey, check_numbers, check_range, survey
from dpoly.prepass.task import guessed_task
from dpoly.sources.blocks import Coding
from dpoly.sources.joined import converted
from dpoly.sources.loaders import loader_of
from dpoly.sources.pieces import Pieces
from dpoly.sources.source import Source
from dpoly.sources.timeline import Latest, time_column
from dpoly.store.rounded import RoundedInZarr

NO_SHARES = (
    "shares is for stochastic descent, and this fit has none, since it has no product layers and takes exact passes. "
    "Leave shares out."
)


@dataclass(frozen=True)
class Prepared:
    """Everything that is known about a fit before its blocks of rows are loaded.

    `settings` has the task and the loss filled in. `survey` holds statistics of the targets, weights and
    groups. `validation` is the user's validation set, if any, converted to the columns of the training data.
    """

    backend: Backend
    settings: Settings
    loss: Loss
    targets: TargetCoding
    survey: Survey
    # The number of training rows with a positive weight. It can exceed `survey.rows`, because the identical
    # rows of a tiny table are merged into one before the final survey.
    rows: int
    encoded: Encoded
    validation: Source | None
    # The source's division into ranges of rows, kept for reuse. It is None if it must be computed again.
    given_pieces: Pieces | None = None
    # Whether the store already holds the features rounded to one byte each.
    stored_in_bytes: bool = False
    # With a time column, this selects the latest rows, which are the validation rows.
    latest: Latest | None = None
    # In a warm start, the number of real rows at the start of the source. The rows after them are synthetic,
    # with targets predicted by the earlier model. It is None if there are no synthetic rows.
    real_rows: int | None = None
    # Whether the user gave row weights.
    has_weights: bool = False
    earlier: Earlier | None = None
    # Whether the features may be rounded to int8. The fit turns this off if rounding proves harmful.
    may_round: bool = True
    # Whether a row's validation fold is a hash of its features, so that duplicate rows share a fold.
    fold_by_content: bool = False

    @property
    def source(self) -> Source:
        return self.encoded.source

    @cached_property
    def cells(self) -> float:
        """The mean number of feature values that a block stores for one row."""
        return self.encoded.hat_cells if self.uses_hats else self.encoded.cells

    @cached_property
    def uses_hats(self) -> bool:
        """Whether blocks store the piecewise-linear basis functions ("hats") of the curves in their compact form.

        That form needs compiled float32 loops on the CPU. With the default dtype it is used only when there
        are enough rows to repay the time that those loops take to load.
        """
        curves, settings = self.encoded.encoding.curves, self.settings
        if curves is None or curves.width > HAT_LEVELS or any(each.tags for each in curves.inputs):
            return False
        is_float32 = (
            self.source.rows > FIRST_SAMPLE_ROWS if settings.dtype == "auto" else settings.dtype == "float32"
        )
        is_float32 &= settings.dtype != "auto" or not settings.is_penalised_glm
        return is_float32 and settings.device == "cpu"

    @cached_property
    def counts(self) -> bool:
        """Whether the solver treats many of the features as sparse counts, such as those of words or categories."""
        return self.settings.whiten and self.encoded.has_counts

    @cached_property
    def coding(self) -> Coding:
        """The rules that turn raw rows into a block's features, targets, weights and validation folds."""
        settings, found, encoding = self.settings, self.survey, self.encoded.encoding
        compact = settings.device == "cpu" and is_wide_and_sparse(self.cells, encoding.width)
        return Coding(
            encoding,
            self._dtype(),
            settings.seed,
            self.targets,
            weight_scale=found.weight / found.rows,
            group_folds=found.group_folds(settings.seed),
            fold_by_content=self.fold_by_content,
            ranked_targets=heavy_tailed_targets(found) if self.targets.classes is None else None,
            latest=self.latest,
            # Synthetic rows are kept out of validation, unless the real rows lack a class and no time column
            # chooses the validation rows.
            real_rows=self.real_rows
            if not self.earlier or self.earlier.has_all_classes or self.latest
            else None,
            device=settings.device,
            compact=compact and not self.uses_hats,
            hats=self.uses_hats,
            rounded=self.may_round and self._takes_bytes(),
        )

    @cached_property
    def solver_loss(self) -> Loss:
        """The loss that the solver minimises. If the data has an offset column, it adds that to the raw prediction."""
        if self.source.schema.offset_place is None or self.encoded.sample is None:
            return self.loss
        rows = self.encoded.sample.arrays
        return WithOffset.of(self.loss, *self.coding.coded_targets(rows["X"], rows["y"], rows["weight"]))

    @cached_property
    def loaders(self) -> list[Loader]:
        """The loader that builds the training blocks, followed by one for the validation set if there is one."""
        # `memo` is the number of values that the solver caches for each row. A solver that never revises its
        # earlier neurons caches the value of every neuron.
        memo = self.targets.n_outputs + (
            1 if SOLVERS[self.settings.method].revises else self.settings.neurons + 1
        )
        parts = [
            (self.source, self.coding, self.given_pieces),
            (self.validation, replace(self.coding, held_out=True), None),
        ]
        return [
            loader_of(self.backend, source, coding, memo, self.cells, pieces)
            for source, coding, pieces in parts
            if source
        ]

    def with_encoding(self, encoded: Encoded) -> "Prepared":
        return replace(self, encoded=encoded)

    def on_sample(self) -> "Prepared":
        """Return the same fit, set up to run in this process on a sample of the training and validation rows."""
        assert self.encoded.sample is not None
        schema, held, sample = self.source.schema, self.validation, self.encoded.sample
        sample = (
            sample
            if len(sample.arrays["weight"]) >= self.rows
            else sample.thinned(max(RIVAL_ROWS, RIVAL_FEATURE_ROWS * schema.n_features))
        )
        return replace(
            self,
            backend=LocalBackend(),
            settings=replace(self.settings, device="cpu", certify=False, layers=0, shares="auto"),
            real_rows=self.real_rows and int(np.sum(sample.arrays["position"] < self.real_rows)),
            encoded=replace(self.encoded, source=sample.source(schema)),
            validation=held and sample_of(self.backend, held, held.rows).source(schema),
            given_pieces=None,
            earlier=None,
        )

    @property
    def weight_bytes(self) -> int:
        """The size in bytes of one network weight on the driver, and of one entry of a sum over rows."""
        return self.coding.dtype.itemsize if self.coding.compact else 8

    def workspace(self) -> int:
        """Return the bytes of working memory that one worker thread needs in addition to its blocks.

        This covers the solver's arrays, the rows that the thread is sent for stochastic descent, and Numba.
        """
        shape, residency = self.shape(), self.residency
        own = workspace(self.settings, shape.n_outputs, shape.width, self.weight_bytes)
        layers, planned = self.layer_plan(shape), plan(shape, self.settings, residency)
        dealt = max(planned.share_bytes, layers.share_bytes if layers else 0)
        each = math.ceil(share_count(shape.rows, self.settings, residency) / max(residency.threads, 1))
        uses_compiled_loops = (
            self.cells < shape.width and self.coding.dtype == np.float32 or layers and not layers.resident
        )
        return int(own + DEALT_COPIES * each * dealt + COMPILER_BYTES * bool(uses_compiled_loops))

    def shares(self, shape: Shape) -> int | None:
        """Return the number of shares in the fit's stochastic descent, or None if the fit plans no such descent.

        A share is a subset of the rows on which one task takes steps, in parallel with the other tasks.
        """
        if layers := self.layer_plan(shape):
            return layers.shares
        sweeps = plan(shape, self.settings, self.residency).share_bytes > 0
        return share_count(shape.rows, self.settings, self.residency) if sweeps else None

    def layer_plan(self, shape: Shape) -> layer_plans.Plan | None:
        """Return the plan for training product layers, or None if the fit trains none.

        By default, a warm start that continues from the earlier model's weights keeps that model's number of
        layers.
        """
        settings = self.settings
        if self.earlier and self.earlier.resumes and settings.layers == "auto":
            settings = replace(
                settings, layers=self.earlier.model.function.n_layers * (settings.device == "cpu")
            )
        return layer_plans.plan(shape, settings, self.residency)

    @cached_property
    def residency(self) -> Residency:
        """Whether the rows are held on a GPU, and how many threads the workers have in total."""
        threads = sum(worker.threads for worker in self.backend.workers().values())
        return Residency(self.settings.device == "cuda", threads)

    def shape(self, **known: Any) -> Shape:
        """Return the dimensions of the problem, from which the fit is planned.

        They are estimated from the survey of the targets. `known` overrides fields of `Shape` with values
        measured on the loaded blocks, such as the number of usable validation folds.
        """
        found, width, curves = self.survey, self.coding.encoding.width, self.coding.encoding.curves
        groups = found.rows if found.groups is None else len(found.groups)
        largest_class = (
            max((found.labels or {}).values()) / found.weight if self.targets.classes is not None else 0
        )
        shape = Shape(
            found.rows,
            width,
            cells_per_row=self.cells if curves or self.counts or width > DENSE_WIDTH else width,
            n_outputs=self.targets.n_outputs,
            itemsize=self.coding.dtype.itemsize,
            folds=min(groups, FOLDS) if groups > 1 else 0,
            held_out_rows=self.validation.rows if self.validation else 0,
            informative_share=float(np.clip(2 * (1 - largest_class), 1 / found.rows, 1)),
            flat_loss=self.loss.flat_at_good_rows,
            curve_inputs=len(curves.inputs) if curves else 0,
            counts=self.counts,
            rounded=self.coding.rounded,
            grouped=self.source.group is not None or self.fold_by_content or self.latest is not None,
        )
        layers = self.layer_plan(shape := replace(shape, **known))
        return replace(shape, before_stack=layers is not None and layers.anneals)

    def _takes_bytes(self) -> bool:
        """Return whether the features should be rounded to int8, which takes one byte a value.

        With dtype "auto" the choice is provisional: the fit reloads the rows unrounded if rounding proves
        harmful.
        """
        settings, width = self.settings, self.encoded.encoding.width
        if settings.dtype == "int8" and self.cells < width:
            raise DpolyError(
                "int8 is for dense features, and these are sparse, which is smaller. Leave dtype out."
            )
        if settings.dtype != "auto":
            return settings.dtype == "int8"
        exact = (
            settings.certify is True
            or settings.tol != "auto"
            or settings.method != "refined"
            or not settings.whiten
        )
        if exact or self.cells < width or settings.device != "cpu":
            return False
        return self.stored_in_bytes or gains_by_bytes(self.source.rows, width)

    def _dtype(self) -> np.dtype[Any]:
        """Return the dtype in which the fit computes. By default it is float64 for small data, and otherwise
        float32.
        """
        rows, width, asked = self.source.rows, self.encoded.encoding.width, self.settings.dtype
        small = rows * (width if width <= DENSE_WIDTH else self.cells) <= FLOAT64_CELLS and width <= 2**14
        # Curve features and sparse counts lose no useful precision in float32, so with those only data of few
        # rows counts as small.
        small = rows <= FIRST_SAMPLE_ROWS if self.encoded.encoding.curves or self.counts else small
        small |= self.settings.is_penalised_glm
        if self._takes_bytes():
            return np.dtype(np.float32)
        return np.dtype(asked if asked != "auto" else np.float64 if small else np.float32)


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
