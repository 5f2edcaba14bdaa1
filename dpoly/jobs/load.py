"""Load a prepared fit: build its blocks of rows on the workers, plan its stages, and whiten its features.

The solver works on whitened features and coded targets. `Loaded` also converts the solver's networks back
into a model of the user's columns and targets.
"""

import math
import warnings
from contextlib import ExitStack
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, cast

import numpy as np

from dpoly.blocks.block import FOLDS, HELD_OUT, Rows
from dpoly.engine.protocol import Dealer
from dpoly.engine.sample import of_columns, with_sample
from dpoly.errors import DpolyError, UnexpectedGap
from dpoly.geco.constraints import Constraints, groups_of
from dpoly.geco.frequent import Frequent, frequent_columns
from dpoly.geco.kernels.network import Point
from dpoly.geco.loop import reported_alpha
from dpoly.geco.moments import fit_curve_whitening, fit_whitening, summarize
from dpoly.geco.plan import FIRST_SAMPLE_ROWS, FREQUENT_FEATURES, Plan, Residency, Shape
from dpoly.geco.planner import plan
from dpoly.geco.problem import Problem
from dpoly.geco.self_terms import SelfTerms
from dpoly.geco.settings import SOLVERS, Settings
from dpoly.geco.state import State
from dpoly.geco.steps.precision import harmed_columns
from dpoly.geco.steps.straighten import straightened
from dpoly.geco.validation import splits
from dpoly.jobs.log import Log
from dpoly.jobs.prepare import NO_SHARES
from dpoly.jobs.prepared import Prepared
from dpoly.layers.mixing import Mixed
from dpoly.linalg.krylov import Floats
from dpoly.linalg.whitening import Whitening
from dpoly.losses.coding import TargetCoding
from dpoly.models.curves import Curves
from dpoly.models.model import Model
from dpoly.models.network import Network
from dpoly.models.polynomial import Polynomial
from dpoly.prepass.copies import has_copies
from dpoly.prepass.markers import may_have_sentinels


@dataclass(frozen=True)
class Loaded:
    """A fit whose rows are loaded, with its plan and the optimisation problem that the solver works on.

    `deviation` is each feature's standard deviation. `checksum` is a hash of the rows, by which a checkpoint
    recognises its data.
    """

    prepared: Prepared
    shape: Shape
    residency: Residency
    plan: Plan
    problem: Problem
    deviation: Floats
    checksum: int

    @property
    def settings(self) -> Settings:
        return self.prepared.settings

    @property
    def targets(self) -> TargetCoding:
        return self.prepared.targets

    def until(self, deadline: float) -> "Loaded":
        """Return a copy whose solver stops at `deadline`, a time on the monotonic clock."""
        return replace(self, problem=replace(self.problem, deadline=deadline))

    def may_refit(self, asked: bool | None) -> bool:
        """Return whether a second fit may be run just to obtain a validation score.

        If `asked` is None, it may be run when the driver holds all rows, because it then needs no work from
        the workers.
        """
        return self.plan.driver_share == 1 if asked is None else asked

    def constrained(self, network: Network) -> Network:
        """Convert a network from whitened to centred features, and make it satisfy any constraints exactly."""
        network, center = self.problem.to_x(network), self.problem.whitening.mean
        if constraints := self.problem.constraints:
            network = constraints.enforced(network.normalized(), center)
            network = straightened(network, constraints, center) if self.settings.allowed_groups else network
        return network

    def point(self, network: Network) -> Point:
        """Return the network in the form that kernels evaluate, with any constraints enforced as in the final model."""
        if not self.problem.constraints:
            return self.problem.point(network)
        on_x = self.constrained(network)
        return self.problem.point_on_x(replace(on_x, layer=on_x.layer.astype(self.problem.summary.dtype)))

    def function(self, network: Network, mixed: Mixed | None) -> Polynomial:
        """Convert a solver's network and any product layers into a function of the features, in the targets' units."""
        problem, targets = self.problem, self.targets
        network = self.constrained(network).scaled(targets.scale).normalized()
        intercept = problem.loss.canonical_intercept(network.intercept + targets.offset)
        function = Polynomial(problem.whitening.mean, replace(network, intercept=intercept), self.deviation)
        return mixed.added_to(function, targets.scale, targets.offset) if mixed else function

    def model(self, state: State, mixed: Mixed | None = None) -> Model:
        """Return the state's best network, with any product layers, as a model of the user's columns and targets."""
        problem, targets, source, trial = self.problem, self.targets, self.prepared.source, state.chosen
        function, penalty = self.function(trial.network, mixed), trial.penalty.finite()
        network, earlier = function.network, self.prepared.earlier
        rows = problem.summary.rows + self.prepared.rows - self.prepared.survey.rows
        result = {
            "rows": earlier.new_rows if earlier and earlier.real_rows else rows,
            "curves": self.prepared.coding.encoding.curves is not None,
            "layers": function.n_layers,
            "mix": mixed and {"network": mixed.weight, "layers": mixed.layers_weight},
            "shares": self.prepared.shares(self.shape),
            "neurons": network.n_units,
            "alpha": reported_alpha(state) if penalty["linear"] is not None else None,
            "linear_alpha": penalty["linear"],
            "cube_alpha": penalty["cubes"],
            "frequency_power": penalty["frequency_power"] if self.shape.counts else None,
            "dtype": self.prepared.coding.storage.name,
            "objective": trial.progress.objective,
            "gap": state.gap,
            "steps": state.step,
            "stop_reason": state.stop_reason,
        }
        flat = source.y is not None and len(source.y.shape) == 1 or targets.classes is not None
        encoding, sample, summary = (
            self.prepared.coding.encoding,
            self.prepared.encoded.sample,
            problem.summary,
        )
        ranges = np.nan_to_num(
            [sample.low, sample.high] if sample else [summary.low, summary.high], posinf=0, neginf=0
        )
        if encoding.curves is None:
            # Squares grow so fast that one extreme input would give an absurd prediction. The model therefore
            # clips each numeric feature of a table to its training range, widened by that range's length on
            # each side.
            bounded = self.prepared.encoded.is_table and (network.n_units or mixed) and ranges.size
            limits = np.array([2 * ranges[0] - ranges[1], 2 * ranges[1] - ranges[0]]) if bounded else None
            encoding = replace(
                encoding, fills=summary.mean if encoding.fills is None else encoding.fills, limits=limits
            )
        return Model(
            function,
            encoding,
            str(self.settings.task),
            self.settings.loss,
            targets.classes,
            flat and self.settings.task != "multilabel" and len(self.prepared.loss.quantiles) < 2,
            self.settings.parameters(),
            result,
            ranges,
            targets.floor,
            lineage=self._lineage(earlier.all_rows if earlier else rows, mixed),
        )

    def _lineage(self, rows: int, mixed: Mixed | None) -> dict[str, Any]:
        """Return the facts about this fit that the model stores for use by a later warm start."""
        earlier, targets = self.prepared.earlier, self.targets
        lineage: dict[str, Any] = {
            "rows": rows,
            "searched_rows": earlier.searched_rows if earlier else rows,
        }
        if earlier and earlier.resumes:
            lineage["validation"] = earlier.model.last_validation
        if (class_weight := getattr(targets, "class_weight", None)) is not None:
            lineage["class_weight"] = class_weight
        return lineage | (mixed.lineage(targets.scale, targets.offset) if mixed else {})


class Loading(ExitStack):
    """A context manager that owns a fit's loaded blocks. Loading again or closing it releases the current blocks."""

    def __init__(self, log: Log, deadline: float) -> None:
        super().__init__()
        self._log, self._deadline = log, deadline

    def load(self, prepared: Prepared, may_refit: bool | None, in_full: bool = False) -> Loaded:
        """Release any current blocks, then load the rows of `prepared`, plan the fit and whiten the features.

        The rows are loaded again if rounding to int8 proves harmful or duplicate rows are found. `may_refit`
        is passed to `Loaded.may_refit`. After the deadline, steps that a constant model does not need are
        skipped, unless `in_full`.
        """
        deadline = math.inf if in_full else self._deadline
        self.close()
        data, settings, source = self._hold(prepared), prepared.settings, prepared.source
        summary = data.problem.summary
        if (
            prepared.encoded.may_hide_gaps
            and not source.sparse
            and may_have_sentinels(summary.low, summary.high)
        ):
            raise UnexpectedGap("The data may have gaps.")
        damage = summary.damage
        if damage and (harmed := harmed_columns(damage, lambda i: source.schema.labels()[i])):
            if settings.dtype == "auto":
                data = self._hold_instead(data, replace(prepared, may_round=False))
            else:
                warnings.warn(f"{harmed} Leave dtype out, or set it to float32.", stacklevel=1)
        own_split = source.group is None and prepared.validation is None and prepared.latest is None
        will_split = data.may_refit(may_refit) or any(stage.folds for stage in data.plan.stages)
        if own_split and will_split and monotonic() < deadline and _has_copies(data):
            # Duplicate rows must be in the same validation fold. Folds are assigned when the blocks are
            # built, so the blocks are rebuilt with folds that are a hash of each row's features.
            data = self._hold_instead(data, replace(data.prepared, fold_by_content=True))
        self._log.run.activity = "whitening"
        self._log.add(self._log.record("loaded"))
        data = _whitened(data, deadline)
        if data.plan.frequent_share and data.problem.whitening.counts:
            data = self._with_frequent_sample(data)
        self._log.add(self._log.record("whitened"))
        return data

    def _with_frequent_sample(self, data: Loaded) -> Loaded:
        """Return the data with an added sample of its rows that holds only the most frequent sparse features."""
        problem, share = data.problem, data.plan.frequent_share
        columns, selections = frequent_columns(problem, FREQUENT_FEATURES), [Rows(fraction=share)]
        if held := problem.summary.held_out_rows:
            selections.append(Rows((HELD_OUT,), min(share * problem.summary.rows / FOLDS / held, 1.0)))
        sample = self.enter_context(of_columns(cast(Dealer, problem.engine), selections, columns))
        return replace(data, problem=replace(problem, frequent=Frequent(sample, columns, share)))

    def unrounded(self, data: Loaded) -> Loaded:
        """Reload the rows in float32 instead of int8, keeping the fit's plan and its whitening."""
        exact = self._hold_instead(data, replace(data.prepared, may_round=False))
        problem = replace(data.problem, engine=exact.problem.engine, summary=exact.problem.summary)
        return replace(data, prepared=exact.prepared, problem=problem)

    def _hold_instead(self, data: Loaded, prepared: Prepared) -> Loaded:
        """Replace the current blocks by those of `prepared`, keeping the checksum from the first load."""
        self.close()
        return replace(self._hold(prepared), checksum=data.checksum)

    def _hold(self, prepared: Prepared) -> Loaded:
        """Build the blocks, summarise them and plan the fit. The features are centred, but not yet whitened."""
        residency = prepared.residency
        engine = self.enter_context(prepared.backend.hold(prepared.loaders, prepared.workspace()))
        summary = summarize(engine, sparse=prepared.coding.encoding.curves is not None or prepared.counts)
        summary = replace(
            summary, validating_folds=prepared.coding.validating_folds, by_time=prepared.latest is not None
        )
        is_uneven = summary.validating_folds < FOLDS and not summary.held_out_rows
        first_fold = summary.count(splits(summary)[0][1]) if is_uneven and splits(summary) else 0
        shape = prepared.shape(
            validating_share=first_fold / summary.rows,
            cells_per_row=summary.cells_per_row,
            rows=summary.rows,
            held_out_rows=summary.held_out_rows,
            folds=len(splits(summary)),
            effective_share=summary.effective_share,
        )
        if prepared.settings.shares != "auto" and prepared.shares(shape) is None:
            raise DpolyError(NO_SHARES)
        planned = plan(shape, prepared.settings, residency)
        if planned.driver_share:
            engine = self.enter_context(with_sample(engine, planned.driver_share, summary.layout))
        self._log.follow(engine)
        ones = np.ones(shape.width)
        centred = Whitening(summary.mean, ones, ones, None)
        problem = Problem(engine, summary, centred, prepared.solver_loss, deadline=self._deadline)
        return Loaded(prepared, shape, residency, planned, problem, 0 * ones, summary.checksum)


def _whitened(data: Loaded, deadline: float) -> Loaded:
    """Return the data with its whitening fitted, and with the solver's constraints and `SelfTerms` where it needs them.

    Without curves, whitening is skipped once the deadline has passed.
    """
    engine, summary, settings = data.problem.engine, data.problem.summary, data.settings
    if (curves := data.prepared.coding.encoding.curves) is not None:
        whitening = fit_curve_whitening(
            engine, summary, curves, data.problem.loss, data.shape.counts, apart=settings.restricts_units
        )
        constraints = _constraints(data, curves) if settings.restricts_units else None
        data = replace(data, problem=replace(data.problem, whitening=whitening, constraints=constraints))
    elif monotonic() < deadline:
        whitening, deviation = fit_whitening(
            engine, summary, settings.whiten, settings.seed, data.shape.counts
        )
        data = replace(data, problem=replace(data.problem, whitening=whitening), deviation=deviation)
    if (counts := data.problem.whitening.counts) and SOLVERS[settings.method].revises:
        self_terms = SelfTerms(counts.square_slopes.astype(data.problem.precision))
        data = replace(data, problem=replace(data.problem, self_terms=self_terms))
    return data


def _constraints(data: Loaded, curves: Curves) -> Constraints:
    """Translate the user's monotone columns and allowed interactions into constraints on the curves' features."""
    settings, summary, loss = data.settings, data.problem.summary, data.problem.loss
    owners = [column.name for column in data.prepared.source.schema.input_columns]
    signs = settings.signs
    for name in (name for group in settings.allowed_groups or () for name in group if name not in owners):
        raise DpolyError(f"The paired column {name!r} is an identifier, which a model does not use.")
    # The loss's curvature is evaluated where the prediction equals the target. A loss with a kink has its
    # greatest curvature there, so the value is clipped to at most 1 before it is used.
    curvature = loss.curvature(loss.constant(summary.target_mean)[:, None], summary.target_mean[:, None])
    return Constraints(
        curves,
        groups_of(owners, settings.allowed_groups, list(signs)),
        {owners.index(name): sign for name, sign in signs.items()},
        curves.shares(summary.mean),
        float(np.clip(curvature.item(), 1e-4, 1)),
    )


def _has_copies(data: Loaded) -> bool:
    """Return whether a sample of the rows has more duplicates than chance explains."""
    summary = data.problem.summary
    fraction = min(FIRST_SAMPLE_ROWS / summary.rows, 1.0)
    return has_copies(data.problem.engine, fraction, summary.mean, summary.unit)
