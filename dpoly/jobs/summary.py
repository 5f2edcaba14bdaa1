"""The summary that `dpoly train` prints after a fit: its decisions, and whether another loss would do better."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dpoly.engine.local import LocalBackend
from dpoly.errors import DpolyError
from dpoly.geco.plan import RIVAL_MARGIN
from dpoly.jobs.fit import Fit, fit
from dpoly.jobs.prepared import Prepared
from dpoly.models.model import Model

# The summary names at most this many columns of each kind, and counts the rest.
LISTED_COLUMNS = 12


def column_kinds(model: Model) -> dict[str, str] | None:
    return {column.name: str(column) for column in model.schema.columns or ()} or None


def _constraints(parameters: Mapping[str, Any]) -> dict[str, str]:
    """Return the columns under each kind of constraint that the fit was given."""
    signs, groups = parameters["monotonic_cst"] or (), parameters["interaction_cst"]
    listed = {
        "increasing": [name for name, sign in signs if sign > 0],
        "decreasing": [name for name, sign in signs if sign < 0],
        "bands": [name for name, _ in parameters["bands"] or ()],
        "pairs": [] if groups is None else [" × ".join(map(str, group)) for group in groups] or ["none"],
    }
    return {kind: ", ".join(map(str, names)) for kind, names in listed.items() if names}


def summary_lines(result: Fit, printed: dict[str, Any]) -> dict[str, Any]:
    """Return the short, human-readable summary of a fit. `printed` is the full result, which --json prints."""
    model, found, by_kind = result.model, result.run.validation, dict[str, list[str]]()
    for column in model.schema.columns or ():
        detail = str(column).removeprefix(column.kind).lstrip(", ")
        by_kind.setdefault(column.kind, []).append(f"{column.name} ({detail})" if detail else column.name)
    time = model.parameters["time"] if result.prepared.latest else None
    targets = ", ".join(model.schema.targets or ["y"])
    classes = "" if model.classes is None else f" into {len(model.classes):,} classes"
    score = found and found["score"] is not None and f"{found['metric']} {found['score']:.4g}"
    if found and score and found.get("baseline") is not None:
        score += f", where a constant has {found['baseline']:.4g}"
    return {
        "model": printed["model"],
        "task": f"{model.task} {targets}{classes}, with the {model.loss} loss, on {printed['rows']:,} rows",
        "columns": {
            kind: ", ".join(names[:LISTED_COLUMNS])
            + f" and {len(names) - LISTED_COLUMNS:,} more" * (len(names) > LISTED_COLUMNS)
            for kind, names in by_kind.items()
        }
        or f"{model.schema.width:,} numbers",
        "network": f"{printed['neurons']} neurons, {'with' if model.curves else 'without'} curves"
        + f", and {printed['layers']} product layers" * bool(printed["layers"]),
        "constraints": _constraints(model.parameters) or None,
        "trends": printed.get("trends"),
        "drift": printed.get("drift") or None,
        "validation": (score and score + f", on the latest rows by {time}" * (time is not None)) or "none",
        "advice": printed["better_loss"]
        and f"--loss {printed['better_loss']} validates better on these targets.",
        "seconds": round(printed["fit_seconds"], 1),
        **{key: printed.get(key) for key in ("resumed_at_step", "skipped_rows", "report")},
    }


def better_loss(prepared: Prepared, r2: float | None) -> str | None:
    """Return "poisson" if the Poisson loss would validate clearly better than the fit's R² of `r2`, or else None.

    It is tried only for targets that are never negative, by a fit in this process on the driver's sample.
    """
    settings, survey, sample = prepared.settings, prepared.survey, prepared.encoded.sample
    is_skewed = survey.ends is not None and prepared.targets.floor is not None and survey.ends.min() >= 0
    if r2 is None or sample is None or not is_skewed or settings.max_seconds or prepared.validation:
        return None
    # An offset is added to the raw prediction. The Poisson loss's log link would change its meaning, so that
    # loss is not tried.
    if settings.offset is not None:
        return None
    other = replace(
        settings,
        loss="poisson",
        curves=prepared.coding.encoding.curves is not None,
        device="cpu",
        layers=0,
        shares="auto",
    )
    with warnings.catch_warnings(action="ignore"), suppress(DpolyError):
        found = fit(LocalBackend(), sample.source(prepared.source.schema), other).run.validation
        if found and found.get("r2") is not None and 1 - found["r2"] < (1 - r2) * (1 - RIVAL_MARGIN):
            return "poisson"
    return None
