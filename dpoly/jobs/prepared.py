"""A fit that is ready to load its rows: how each block of rows is built, and how much memory a worker needs."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dpoly.blocks.block import FOLDS
from dpoly.engine.local import LocalBackend
from dpoly.engine.protocol import Backend, Loader
from dpoly.errors import DpolyError
from dpoly.geco.plan import (
    COMPILER_BYTES,
    DEALT_COPIES,
    DENSE_WIDTH,
    FIRST_SAMPLE_ROWS,
    FLOAT64_CELLS,
    HAT_LEVELS,
    RIVAL_FEATURE_ROWS,
    RIVAL_ROWS,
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
from dpoly.losses.base import Loss
from dpoly.losses.coding import TargetCoding
from dpoly.losses.offset import WithOffset
from dpoly.prepass.amounts import heavy_tailed_targets
from dpoly.prepass.columns import sample_of
from dpoly.prepass.encoding import Earlier, Encoded
from dpoly.prepass.survey import Survey
from dpoly.sources.blocks import Coding
from dpoly.sources.loaders import loader_of
from dpoly.sources.pieces import Pieces
from dpoly.sources.source import Source
from dpoly.sources.timeline import Latest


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
