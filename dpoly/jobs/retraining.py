"""What a warm start makes of an earlier model before it loads any block: its settings, its columns and its rows."""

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

# The penalties and the layers are chosen again once the rows are this many times as many as at their last search.
STALE_GROWTH = 2
# They are also chosen again if the model has lost this share of what it explained, on all rows together.
STALE_LOSS = 0.3
# A model that explained nearly all may be far worse and yet lose little of it, so its loss must not grow by this share.
STALE_EXCESS = 1.0
# What a model explains counts as at least this share of the possible, so that noise in a weak score is no loss.
LEAST_EXPLAINED = 0.25
MISFIT_ROWS = 3000  # About this many rows show how well the earlier model holds.
DRIFT_ROWS = 20_000  # About this many rows show which columns have moved.
LISTED_COLUMNS = 12  # At most this many columns are named as having moved.
# These settings belong to one run, and are not taken from an earlier model.
_OF_ONE_RUN = ("device", "max_seconds", "shares")
# Each of these settings is not taken either where another value is given for the setting that it depends on.
_DEPENDS_ON = {
    **dict.fromkeys(("huber_delta", "tweedie_power", "quantile"), "loss"),
    **dict.fromkeys(("loss", "class_weight"), "task"),
    **dict.fromkeys(("cube_alpha", "tensor_step"), "depth"),
    **dict.fromkeys(("tau", "delta"), "tensor_step"),
}
_LOSS_SETTINGS = ("task", "loss", "huber_delta", "tweedie_power", "quantile")


def inherited_settings(model: Model, given: dict[str, Any], has_validation: bool) -> Settings:
    """The model's settings, with the `given` ones in their place."""
    _check_kind(model)
    given = given if "quantile" not in given else {"loss": "quantile", **given}
    kept = {
        name: value for name, value in Settings.given_by(model.parameters).items() if name not in _OF_ONE_RUN
    }
    for name, other in [*_DEPENDS_ON.items()] * 2:
        if other not in kept or given.get(other, kept[other]) != kept[other]:
            kept.pop(name, None)
    kept |= {"time": None} if has_validation else {}
    return Settings(**kept | given)


def retraining(backend: Backend, source: Source, settings: Settings, model: Model) -> tuple[Source, Earlier]:
    """The source with the model's columns and then any new ones, and with its rows and then any made-up ones."""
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
    excess, lost = _misfit(model, sample) if sample else (math.inf, 0.0)
    moved = _moved_columns(model, sample, is_failing=lost > STALE_LOSS) if sample and model.profile else None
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
        without_forecasts(model),
        resumes,
        rows,
        found.rows,
        source.rows if made_up else None,
        source.weight is not None,
        same_targets,
        searched_rows if resumes else rows,
        lost,
        made_up is not None and excess < 0,
        moved,
        drawn_errors(model, made_up.X, np.random.default_rng(settings.seed))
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
    """The source with the known columns, each with any new values, and then with its other columns, which are named
    too."""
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
    """Whether a column that had only gaps now has numbers."""
    column = source.schema.all_columns[place]
    return (
        column.width == 1 and not column.is_coded and bool(counted_values(backend, source, [place])[0].types)
    )


def _check_targets(model: Model, source: Source, found: Survey, settings: Settings) -> bool:
    """Whether the rows have all of the model's classes. Refuses targets of another kind."""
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
    """Whether the fit can go on from the model's weights."""
    before, now = model.parameters, settings.parameters()
    same_loss = all(now[name] in (before.get(name), None) or name not in before for name in _LOSS_SETTINGS)
    # The model has its constraints under the columns' own names.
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
    # A fit that ran out of time before it had a network has no alpha.
    has_network = model.result["alpha"] is not None and settings.curves in ("auto", model.curves is not None)
    return bool(same_loss and same_quantiles and same_classes and same_layers and has_network)


def _moved_columns(model: Model, sample: Sample, is_failing: bool) -> dict[str, float]:
    """If the model `is_failing` on the new rows, these columns may hold a mistake, and a warning names them."""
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
def _misfit(model: Model, sample: Sample) -> tuple[float, float]:
    """The share by which the model's loss on the sample exceeds its validation loss, beyond what chance explains, and
    the share of what it explained in validation that it does not explain there. The first is negative for a lower loss.
    """
    rows, before = sample.thinned(MISFIT_ROWS).arrays, model.last_validation or {}
    try:
        now = score_piece(0.0, None, (model, None), 0, rows["X"], rows["y"], rows["weight"])[0].summary()
    except DpolyError:  # The new targets are for another loss.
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
    """The made-up rows with the source's columns. Those that the model lacks have gaps."""
    assert source.y is not None
    y = labels(made_up.y) if len(source.y.shape) == 1 else np.reshape(made_up.y, (-1, *source.y.shape[1:]))
    group = source.group and InMemory(sample.arrays["group"][made_up.origins])
    weight = made_up.weight * found.weight / found.rows
    return converted(
        Source(known, InMemory(made_up.X), InMemory(y), InMemory(weight), group), source.schema, may_lack=True
    )
