"""The first part of a warm start, which runs before any blocks are loaded.

It inherits the earlier model's settings, joins the model's columns to those of the new data, and measures how
well the model fits the new rows. It then decides whether to continue from the earlier weights or to search
afresh, and appends any synthetic rows that stand in for the earlier training rows (see
`dpoly.prepass.rehearsal`).
"""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from dpoly.columns.base import Column, Hints
from dpoly.columns.categorical import Categorical
from dpoly.columns.text import match_names
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.geco.settings import Settings
from dpoly.jobs.apply import score_piece
from dpoly.losses.coding import class_codes
from dpoly.models.model import Model
from dpoly.models.novelty import Novelty
from dpoly.models.schema import Schema
from dpoly.models.transfer import without_forecasts
from dpoly.prepass.columns import sample_of
from dpoly.prepass.constraints import with_constraints
from dpoly.prepass.encoding import Earlier
from dpoly.prepass.rehearsal import Rehearsal, drawn_errors, rehearsal
from dpoly.prepass.sample import Sample
from dpoly.prepass.survey import Survey, survey
from dpoly.sources.arrays import InMemory
from dpoly.sources.joined import converted, counted_values, followed
from dpoly.sources.rows import labels
from dpoly.sources.source import Source

# A warm start searches again for the penalties and layers once the number of rows exceeds this multiple of
# the number on which they were last chosen.
STALE_GROWTH = 2
# A warm start also searches again if the earlier model has lost more than this fraction of its advantage over
# a constant (in R² or AUC), averaged over the earlier and the new rows.
STALE_LOSS = 0.3
# A warm start also searches again if the earlier model's loss has grown by more than this fraction (1.0 means
# doubled). This catches a nearly perfect model, whose loss can multiply while its R² or AUC barely falls.
STALE_EXCESS = 1.0
# When a drop in R² or AUC is divided by the model's earlier advantage over a constant, that advantage counts
# as at least this fraction of a perfect model's. Noise in a weak model's score then does not look like a
# large drop.
LEAST_EXPLAINED = 0.25
# The earlier model is scored on about this many of the new rows.
MISFIT_ROWS = 3000
# Drift in the columns is measured on about this many of the new rows.
DRIFT_ROWS = 20_000
# A warm start reports at most this many columns as having drifted.
LISTED_COLUMNS = 12
# These settings apply to a single run, so a warm start does not inherit them from the earlier model.
_NOT_INHERITED = ("device", "max_seconds", "shares")
# This maps a setting to the setting that it depends on. A warm start does not inherit the first if the user
# changes the second. For example, `huber_delta` is dropped when `loss` changes.
_DEPENDS_ON = {
    **dict.fromkeys(("huber_delta", "tweedie_power", "quantile"), "loss"),
    **dict.fromkeys(("loss", "class_weight"), "task"),
    **dict.fromkeys(("cube_alpha", "tensor_step"), "depth"),
    **dict.fromkeys(("tau", "delta"), "tensor_step"),
}
_LOSS_SETTINGS = ("task", "loss", "huber_delta", "tweedie_power", "quantile")


def inherited_settings(model: Model, given: dict[str, Any], has_validation: bool) -> Settings:
    """Return the settings of a warm start: those of the earlier `model`, overridden by the `given` ones."""
    _check_kind(model)
    given = given if "quantile" not in given else {"loss": "quantile", **given}
    kept = {
        name: value
        for name, value in Settings.given_by(model.parameters).items()
        if name not in _NOT_INHERITED
    }
    # The dependencies are applied twice, because dropping one setting can drop another that depends on it.
    for name, other in [*_DEPENDS_ON.items()] * 2:
        if other not in kept or given.get(other, kept[other]) != kept[other]:
            kept.pop(name, None)
    kept |= {"time": None} if has_validation else {}
    return Settings(**kept | given)


def retraining(backend: Backend, source: Source, settings: Settings, model: Model) -> tuple[Source, Earlier]:
    """Return the data that a warm start trains on, and an `Earlier` that says how it uses the earlier `model`.

    The data has the model's columns followed by any new columns, and the rows of `source` followed by any
    synthetic rows.
    """
    _check_kind(model)
    with source.unchanged():
        source, added = _with_all_columns(backend, source, model.schema)
        found = survey(backend, source.pieces(backend))
        same_targets = _check_targets(model, source, found, settings)
        old = converted(source, model.schema)
        sample = sample_of(backend, old, found.rows) if model.profile or not same_targets else None
    if added:
        listed = ", ".join(map(repr, added[:5])) + f" and {len(added) - 5:,} more" * (len(added) > 5)
        warnings.warn(
            f"The warm start takes up the new column{'s' * (len(added) > 1)} {listed}.", stacklevel=1
        )
    excess, lost = _degradation(model, sample) if sample else (math.inf, 0.0)
    moved = (
        _drifted_columns(model, sample, is_failing=lost > STALE_LOSS) if sample and model.profile else None
    )
    made_up = rehearsal(model, sample, found.rows, max(excess, 0), settings.seed) if sample else None
    rows = found.rows + (round(made_up.weight.sum()) if made_up else 0)
    lost, searched_rows = (
        min(lost * found.rows / rows, 1.0),
        (model.lineage or {}).get("searched_rows", model.known_rows),
    )
    has_worsened = lost > STALE_LOSS or STALE_EXCESS < excess * found.rows / rows < math.inf
    is_stale = has_worsened or rows > STALE_GROWTH * searched_rows
    would_search = settings.alpha == "auto" and settings.max_seconds is None
    resumes = not added and _has_same_network(model, settings, found) and not (is_stale and would_search)
    earlier = Earlier(
        model=without_forecasts(model),
        resumes=resumes,
        all_rows=rows,
        new_rows=found.rows,
        real_rows=source.rows if made_up else None,
        has_weights=source.weight is not None,
        has_all_classes=same_targets,
        searched_rows=searched_rows if resumes else rows,
        lost=lost,
        may_leak=made_up is not None and excess < 0,
        moved=moved,
        made_up_errors=drawn_errors(model, made_up.X, np.random.default_rng(settings.seed))
        if made_up and model.spread
        else None,
    )
    if made_up and sample:
        source = followed(source, _as_source(made_up, model.schema, source, sample, found))
    return source, earlier


def _check_kind(model: Model) -> None:
    if model.kind == "vanishing":
        raise DpolyError("A warm start needs a polynomial network, and this is a VCA model.")


def _with_all_columns(backend: Backend, source: Source, known: Schema) -> tuple[Source, list[str]]:
    """Return the source converted to the earlier model's columns followed by any new ones, and the new ones' names.

    `known` is the model's schema. Its columns are extended by any new categories. A column that was empty in
    the earlier fit and has values in `source` counts as new.
    """
    given = source.schema
    by_name = known.is_named and given.is_named
    if not by_name and (known.is_plain or len(known.all_columns) != len(given.all_columns)):
        return converted(source, known), []
    names = [[column.name for column in each.all_columns] for each in (known, given)]
    places = match_names(*names) if by_name else range(len(names[0]))
    columns: list[Column] = []
    added = []
    for column, place in zip(known.all_columns, places, strict=True):
        own = column if place is None else given.all_columns[place]
        if isinstance(column, Categorical) and not own.is_coded:
            own = Categorical(own.name).following(counted_values(backend, source, [place or 0])[0], Hints())
        if getattr(column, "empty", False) and place is not None and _has_values(backend, source, place):
            added.append(column.name)
        elif getattr(column, "empty", False):
            own = column
        columns.append(column.extended(own))
    columns += (others := [each for place, each in enumerate(given.all_columns) if place not in places])
    reading = known.reading | {
        key: given.reading[key] for key in ("layout",) if by_name and key in given.reading
    }
    added += [column.name for column in others if column.width]
    return converted(source, replace(known, reading=reading).with_columns(columns)), added


def _has_values(backend: Backend, source: Source, place: int) -> bool:
    """Return whether the source's column at position `place` is numeric and has any value that is not missing."""
    column = source.schema.all_columns[place]
    return (
        column.width == 1 and not column.is_coded and bool(counted_values(backend, source, [place])[0].types)
    )


def _check_targets(model: Model, source: Source, found: Survey, settings: Settings) -> bool:
    """Refuse targets that do not suit the earlier model, and return whether the rows contain all of its classes.

    For a model without classes the result is True.
    """
    assert source.y is not None
    count = 1 if model.classes is not None else model.n_targets
    if settings.task not in (None, model.task) or math.prod(source.y.shape[1:]) != count:
        raise DpolyError(
            f"A warm start needs the task and the targets of the earlier fit, whose task was {model.task!r}, with "
            f"{count} target{'s' * (count > 1)}."
        )
    if model.classes is None:
        found.moments()
        return True
    own = np.array(list(found.labels)) if found.labels else found.classes()
    if (own.dtype.kind == "U") != (model.classes.dtype.kind == "U"):
        raise DpolyError(
            f"The labels are {own.tolist()[:5]}, and the earlier model's are {model.classes.tolist()[:5]}."
        )
    return bool(np.isin(model.classes, own).all())


def _has_same_network(model: Model, settings: Settings, found: Survey) -> bool:
    """Return whether the settings and the classes allow the fit to continue from the earlier model's weights."""
    before, now = model.parameters, settings.parameters()
    same_loss = all(now[name] in (before.get(name), None) or name not in before for name in _LOSS_SETTINGS)
    # The model stores its constraints by column name, so the new constraints are resolved to names before
    # they are compared.
    resolved = with_constraints(settings, model.schema).parameters()
    same_loss &= all(
        resolved[name] == before.get(name) for name in ("monotonic_cst", "interaction_cst", "bands")
    )
    same_loss &= now["impute"] == before.get("impute", now["impute"])
    same_loss &= settings.offset is None or model.schema.offset_place is not None
    same_classes = (
        model.classes is None or (class_codes(model.classes, np.array(list(found.labels or ()))) >= 0).all()
    )
    has_stacks = model.lineage is not None or not model.function.n_layers
    same_layers = settings.layers == 0 or has_stacks and settings.layers in ("auto", model.function.n_layers)
    same_quantiles = len(model.quantiles) < 2 or now["quantile"] is not None
    # The earlier model's alpha is None if its fit ran out of time before it trained a network.
    has_network = model.result["alpha"] is not None and settings.curves in ("auto", model.curves is not None)
    return bool(same_loss and same_quantiles and same_classes and same_layers and has_network)


def _drifted_columns(model: Model, sample: Sample, is_failing: bool) -> dict[str, float]:
    """Return the population stability index of each column that has drifted since the earlier fit.

    `is_failing` says that the model predicts the new rows badly. A warning then names the drifted columns,
    because they may hold a mistake such as a changed unit.
    """
    columns = Novelty.of(model, sample.thinned(DRIFT_ROWS).arrays["X"], binned=True).columns(model)
    moved = {each["column"]: each["psi"] for each in columns[:LISTED_COLUMNS] if each["moved"]}
    if moved and is_failing:
        warnings.warn(
            f"The earlier model does not hold on the new rows, whose values have moved in {', '.join(map(repr, moved))}"
            ". The warm start learns them as they are, so check that no unit or spelling has changed.",
            stacklevel=1,
        )
    return moved


@np.errstate(all="ignore")
def _degradation(model: Model, sample: Sample) -> tuple[float, float]:
    """Return two measures, `(excess, lost)`, of how much worse the model does on the new rows than in validation.

    `excess` is the relative increase in its loss beyond sampling noise. It is negative if the loss has
    fallen, and infinite if the losses cannot be compared. `lost` is the fraction of its advantage over a
    constant, in R² or AUC, that has disappeared.
    """
    rows, before = sample.thinned(MISFIT_ROWS).arrays, model.last_validation or {}
    try:
        now = score_piece(0.0, None, (model, None), 0, rows["X"], rows["y"], rows["weight"])[0].summary()
    # The earlier model's loss does not accept the new targets, so the model counts as having failed.
    except DpolyError:
        return math.inf, 1.0
    score, of_constant = ("r2", 0.0) if model.task == "regress" else ("auc", 0.5)
    lost = 0.0
    if before.get(score) is not None and now[score] is not None:
        explained = max(before[score] - of_constant, LEAST_EXPLAINED * (1 - of_constant))
        lost = float(np.nan_to_num(max(before[score] - now[score], 0) / explained, nan=1.0))
    name = next(
        (name for name in ("log_loss", "deviance", "pinball", "rmse") if before.get(name) and now.get(name)),
        None,
    )
    if name is None or now.get("unknown_labels") or not math.isfinite(now[name]):
        return math.inf, lost
    ratio = (now[name] / before[name]) ** (2 if name == "rmse" else 1)
    chance = 2 * math.sqrt(2 / now["rows"] + 2 / before["rows"])
    return math.copysign(max(abs(ratio - 1) - chance, 0.0), ratio - 1), lost


def _as_source(made_up: Rehearsal, known: Schema, source: Source, sample: Sample, found: Survey) -> Source:
    """Return the synthetic rows as a source with the columns of `source`.

    Columns that the earlier model does not have are filled with missing values.
    """
    assert source.y is not None
    y = labels(made_up.y) if len(source.y.shape) == 1 else np.reshape(made_up.y, (-1, *source.y.shape[1:]))
    group = source.group and InMemory(sample.arrays["group"][made_up.origins])
    weight = made_up.weight * found.weight / found.rows
    return converted(
        Source(known, InMemory(made_up.X), InMemory(y), InMemory(weight), group), source.schema, may_lack=True
    )
